"""Gallery format 2: the JSON encodings of the header, the records and the events.

The tables, the associated data and the keys are those of format 1. Every string in this module is stored on disk.
"""

import base64
import hashlib
import json
from datetime import date
from typing import Any, NamedTuple

from fvedge.runtime.gallery import format1
from fvedge.runtime.gallery.event import Event
from fvedge.runtime.gallery.history import History, Write
from fvedge.runtime.gallery.records import (
    Finger,
    FingerSignature,
    Person,
    Record,
    SiteRecord,
    TemplateVersion,
    Tombstone,
)

FORMAT_VERSION = 2
GALLERY_SCHEMA = f"{format1.GALLERY_SCHEMA}; PRAGMA user_version = {FORMAT_VERSION}"

# In the order of the fields of `Event`. Format 1 has the first six.
_EVENT_KEYS = ("event", "person", "finger", "reason", "detail", "time", "person_id", "actor", "reader", "old", "new")


class Header(NamedTuple):
    """The encrypted part of the `header` row.

    Attributes:
        template_version: The version of the active templates.
        checksum: The XOR of the MACs of the record row ids.
        keep_images: Whether enrollment frames are stored.
        format_version: The encoding of the records.
        journal: The ids of the record rows that were most recently inserted or deleted, oldest first.
    """

    template_version: TemplateVersion
    checksum: int
    keep_images: bool = True
    format_version: int = FORMAT_VERSION
    journal: tuple[int, ...] = ()


def derive_id(*parts: object, bit_count: int = 63) -> int:
    """Return the id that every gallery computes from the same JSON-serializable `parts`."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "big") >> (64 - bit_count)


def encode_header(header: Header) -> bytes:
    """Serialize the header as JSON."""
    values = {
        "model": header.template_version.model_digest,
        "pipeline": header.template_version.preprocessing_version,
        "checksum": header.checksum,
        "keep_images": header.keep_images,
        "format": header.format_version,
        "journal": header.journal,
    }
    return json.dumps(values).encode()


def decode_header(data: bytes) -> Header:
    """Parse a header of format 1 or 2."""
    values = json.loads(data.decode())
    version = TemplateVersion(values["model"], values["pipeline"])
    journal = tuple(values.get("journal", ()))
    return Header(version, values["checksum"], values.get("keep_images", True), values.get("format", 1), journal)


def encode_record(record: Record) -> bytes:
    """Serialize a record as JSON. Equal records have equal encodings."""
    values: dict[str, Any]
    if isinstance(record, Person):
        values = {"kind": "person", "history": record.history}
    elif isinstance(record, Finger):
        values = {
            "kind": "finger",
            "person_id": record.person_id,
            "label": record.label,
            "enrolled_at": record.enrolled_at,
            "revision": record.revision,
        }
    elif isinstance(record, Tombstone):
        values = {
            "kind": "tombstone",
            "name_hashes": record.name_hashes,
            "person_id": record.person_id,
            "signatures": [(digest, base64.b64encode(bits).decode()) for digest, bits in record.signatures],
        }
    else:
        values = {"kind": "site", "key": record.key, "history": record.history}
    return json.dumps({"id": record.id, "aliases": record.alias_ids, **values}, default=date.isoformat).encode()


def decode_record(data: bytes) -> Record:
    """Return the record that `encode_record` serialized."""
    values = json.loads(data.decode())
    kind, record_id, alias_ids = values["kind"], values["id"], tuple(values["aliases"])
    if kind == "person":
        return Person.from_history(record_id, alias_ids, _decode_history(*values["history"]))
    if kind == "finger":
        return Finger(
            record_id, values["person_id"], values["label"], values["enrolled_at"], values["revision"], alias_ids
        )
    if kind == "tombstone":
        signatures = tuple(FingerSignature(digest, base64.b64decode(bits)) for digest, bits in values["signatures"])
        return Tombstone(record_id, alias_ids, tuple(values["name_hashes"]), values["person_id"], signatures)
    return SiteRecord(record_id, values["key"], _decode_history(*values["history"]))


def decode_value(attribute: str, value: Any) -> Any:
    """Convert the JSON value of a person's attribute to its Python type."""
    if attribute in ("valid_from", "valid_until"):
        return value and date.fromisoformat(value)
    return tuple(value) if attribute == "groups" else value


def _decode_history(writes: list[Any], superseded_ids: list[int]) -> History:
    decoded_writes = [Write(write_id, name, decode_value(name, value)) for write_id, name, value in writes]
    return History(tuple(decoded_writes), tuple(superseded_ids))


def encode_event(event: Event) -> bytes:
    """Serialize an event as JSON, with its time in Unix seconds. Fields that are None are omitted."""
    items = zip(_EVENT_KEYS, vars(event).values(), strict=True)
    return json.dumps({key: value for key, value in items if value is not None}).encode()


def decode_event(data: bytes) -> Event:
    """Parse an event of format 1 or 2."""
    return Event(*map(json.loads(data.decode()).get, _EVENT_KEYS))
