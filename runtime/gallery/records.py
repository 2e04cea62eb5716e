"""The records of a gallery. They are immutable, and each has a random id that is the same in every gallery.

`alias_ids` are further ids of the same record: a finger's earlier enrollments, and the ids under which other galleries
enrolled the same person or finger. Two records that share any id are versions of one record.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from typing import Any, NamedTuple, TypeAlias

from fvedge.runtime.decision import Reason
from fvedge.runtime.gallery.history import History

# An earlier system date means that the clock is unset, as on a board that boots without an RTC battery.
EARLIEST_DATE = date(2025, 1, 1)
DEFAULT_LABEL_PREFIX = "finger "  # followed by a number
PERSON_ID_BITS = 53  # exact as a JSON number in every language


class TemplateVersion(NamedTuple):
    """Identifies the extraction that produced a template. Only templates of one version are comparable.

    Attributes:
        model_digest: SHA-256 of the ONNX file, in hexadecimal.
        preprocessing_version: The `PREPROCESSING_VERSION` of the release that extracted the template.
    """

    model_digest: str
    preprocessing_version: int


def resolve_conflict(attribute: str, values: Sequence[Any]) -> Any:
    """Return the value of a person's `attribute` that grants no more access than any of the distinct `values`."""
    if len(values) == 1 or attribute in ("name", "external_id"):
        return values[0]
    if attribute == "card":
        return None
    if attribute == "groups":
        return tuple(sorted(set.intersection(*map(set, values))))
    select_value = min if attribute == "valid_until" else max
    return select_value(value for value in values if value is not None)


@dataclass(frozen=True, slots=True)
class Person:
    """A person, with or without enrolled fingers.

    Attributes:
        name: It can change, and need not be unique.
        card: Card number, unique within the gallery.
        valid_from: First day of access, in the door's time zone.
        valid_until: Last day of access, inclusive.
        suspended: Whether access is denied regardless of the dates.
        external_id: The person's id in another system, such as an employee number.
        groups: The names of the person's access groups, sorted.
        id: Identifies the person in every gallery. It is less than 2**53.
        alias_ids: Other ids of this person, from galleries that enrolled the person independently.
        history: The assignments from which the attributes are derived.
    """

    name: str
    card: int | None = None
    valid_from: date | None = None
    valid_until: date | None = None
    suspended: bool = False
    external_id: str | None = None
    groups: tuple[str, ...] = ()
    id: int = 0
    alias_ids: tuple[int, ...] = field(default=(), repr=False)
    history: History = field(default=History(), repr=False)

    @classmethod
    def from_history(cls, person_id: int, alias_ids: tuple[int, ...], history: History) -> "Person":
        """Derive a person's attributes from `history`, which must assign the name."""
        attributes = {name: resolve_conflict(name, values) for name, values in history.get_values().items()}
        return cls(**attributes, id=person_id, alias_ids=alias_ids, history=history)

    @property
    def revision(self) -> int:
        """A number that increases with every change of an attribute."""
        return self.history.revision

    @property
    def conflicts(self) -> tuple[str, ...]:
        """The attributes that two galleries set to different values concurrently. Setting one resolves it."""
        return tuple(sorted(attribute for attribute, values in self.history.get_values().items() if len(values) > 1))

    def get_denial_reason(self, time_zone: tzinfo | None = None) -> Reason | None:
        """Return why the suspension or the dates deny access today, or None. The default zone is the system's."""
        if self.suspended:
            return Reason.SUSPENDED
        if not (self.valid_from or self.valid_until):
            return None
        today = datetime.fromtimestamp(time.time(), time_zone).date()
        if today < EARLIEST_DATE:
            return Reason.CLOCK_UNSET
        if today < (self.valid_from or today):
            return Reason.NOT_YET_VALID
        return Reason.EXPIRED if today > (self.valid_until or today) else None


@dataclass(frozen=True, slots=True)
class Finger:
    """An enrolled finger.

    Attributes:
        id: Identifies one enrollment of the finger in every gallery.
        person_id: The owner's `Person.id`.
        label: Such as "right index". Unique among the owner's fingers, ignoring case.
        enrolled_at: Unix time of the enrollment, in seconds. It orders nothing.
        revision: The number of times that the finger was enrolled again.
        alias_ids: The ids of the enrollments that this one replaces.
        person: The owner's name when the record was read. It is not stored.
    """

    id: int
    person_id: int
    label: str
    enrolled_at: float
    revision: int = field(default=0, repr=False)
    alias_ids: tuple[int, ...] = field(default=(), repr=False)
    person: str = field(default="", compare=False)


class FingerSignature(NamedTuple):
    """A similarity hash by which a removed finger is recognized when another gallery enrolled it independently.

    Attributes:
        model_digest: SHA-256 of the model. Only signatures of one model are comparable.
        bits: The signs of the finger's mean embedding, packed.
    """

    model_digest: str
    bits: bytes


@dataclass(frozen=True, slots=True)
class Tombstone:
    """Takes the place of a removed person or finger, permanently. Enrolling either again creates a new id.

    Attributes:
        id: The least of the ids.
        alias_ids: The others. They are the ids of the removed record, and a random id for each act of removal, so
            that a gallery can tell a removal that it knows from a second, concurrent one.
        name_hashes: Hashes of the name and the external id of the person, or of the name of the finger's owner.
        person_id: For a finger, the id of its owner.
        signatures: For a finger, its signature.
    """

    id: int
    alias_ids: tuple[int, ...] = ()
    name_hashes: tuple[str, ...] = ()
    person_id: int | None = None
    signatures: tuple[FingerSignature, ...] = ()


@dataclass(frozen=True, slots=True)
class SiteRecord:
    """A JSON value that all galleries of a site share, such as the definition of an access group.

    Attributes:
        id: Derived from `key`.
        key: Such as "group/cleaners".
        history: The assignments to the attribute "value", as JSON text.
        alias_ids: Always empty.
    """

    id: int
    key: str
    history: History
    alias_ids: tuple[int, ...] = ()

    @property
    def conflicts(self) -> tuple[str, ...]:
        """("value",) if two galleries set different values concurrently, otherwise empty."""
        return ("value",) if len(self.get_values()) > 1 else ()

    def get_values(self) -> list[Any]:
        """Return the current value, or each of the concurrent ones. None means deleted."""
        return [json.loads(text) for text in self.history.get_values().get("value", ())]


Record: TypeAlias = Person | Finger | Tombstone | SiteRecord


def get_record_ids(record: Record) -> tuple[int, ...]:
    """Return a record's id, followed by its aliases."""
    return record.id, *record.alias_ids
