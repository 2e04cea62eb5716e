"""Gallery mutations, each of which also writes its log event. Call them inside `Store.write_transaction`."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fvedge.runtime.errors import ConflictError, EnrollmentRejectedError, InvalidInputError, SimilarNameError
from fvedge.runtime.gallery.attributes import ATTRIBUTES, assign_attributes
from fvedge.runtime.gallery.event import Event, get_actor
from fvedge.runtime.gallery.format2 import derive_id
from fvedge.runtime.gallery.history import History, generate_id
from fvedge.runtime.gallery.merge_rules import merge_records
from fvedge.runtime.gallery.names import clean_name, get_similarity_key, hash_external_id, hash_text
from fvedge.runtime.gallery.record_index import RecordIndex
from fvedge.runtime.gallery.records import (
    DEFAULT_LABEL_PREFIX,
    PERSON_ID_BITS,
    Finger,
    FingerSignature,
    Person,
    SiteRecord,
    Tombstone,
    get_record_ids,
)
from fvedge.runtime.gallery.store import Store

MAX_FINGERS_PER_PERSON = 20  # ten fingers, each enrolled in two sessions
DEFAULT_ACTOR = "api"
_MIN_MASKED_CARD = 10_000


def log_change(store: Store, event_type: str, record: Person | Finger | None = None, **fields: Any) -> None:
    """Log a change to `record`, with the current actor and any other `fields` of `Event`."""
    if isinstance(record, Finger):
        fields |= {"person": record.person, "person_id": record.person_id, "finger": record.label}
    elif record:
        fields |= {"person": record.name, "person_id": record.id}
    store.change_events.add_event(Event(event_type, actor=get_actor() or DEFAULT_ACTOR, **fields))


def check_similar_name(index: RecordIndex, name: str, person_id: int | None = None) -> None:
    """Raise `SimilarNameError` if a person other than `person_id` has a name similar to the normalized `name`."""
    if similar_people := [person for person in index.find_similar_people(name) if person.id != person_id]:
        raise SimilarNameError(
            f"The name {name} is similar to {similar_people[0].name}, who is already enrolled; use that name for the "
            "same person, or --allow-similar-name for a different person."
        )


def create_person(name: str) -> Person:
    """Return a new person record, which is not yet stored."""
    return Person.from_history(generate_id(PERSON_ID_BITS), (), History().assign({"name": clean_name(name)}))


def add_person(store: Store, name: str, attributes: Mapping[str, Any]) -> Person:
    """Store a new person with no finger. `update_person` documents the attributes and the exceptions."""
    blank_person = create_person(name)
    person = assign_attributes(blank_person, attributes)
    _check_unique_attributes(store.index, blank_person, person)
    store.put_record(person)
    log_change(store, "added", person)
    log_attribute_changes(store, blank_person, person)
    return person


def update_person(store: Store, person: Person, attributes: Mapping[str, Any], reason: str | None = None) -> Person:
    """Validate and store new attribute values.

    Args:
        store: The gallery.
        person: The current record.
        attributes: Any of `ATTRIBUTES`.
        reason: The cause to log.

    Returns:
        The updated record.

    Raises:
        InvalidInputError: An attribute is unknown or invalid.
        ConflictError: The card or the external id is assigned to another person.
    """
    updated = assign_attributes(person, attributes)
    _check_unique_attributes(store.index, person, updated)
    store.put_record(updated)
    log_attribute_changes(store, person, updated, reason)
    return updated


def log_attribute_changes(store: Store, current: Person, updated: Person, reason: str | None = None) -> None:
    """Log one event, with the old and the new value, for each attribute that differs between two records."""
    for attribute in ATTRIBUTES:
        if (old_value := getattr(current, attribute)) == (new_value := getattr(updated, attribute)):
            continue
        values = {"old_value": _format_value(attribute, old_value), "new_value": _format_value(attribute, new_value)}
        if attribute == "suspended":
            log_change(store, "suspended" if new_value else "resumed", updated, reason=reason, **values)
        else:
            detail = f"{attribute} {new_value}" if attribute.startswith("valid_") else attribute
            log_change(store, "updated", updated, reason=reason, detail=detail, **values)


def add_finger(
    store: Store,
    person: Person,
    label: str | None,
    frames: Sequence[bytes],
    templates: Sequence[bytes],
    previous_enrollment: Finger | None = None,
) -> Finger:
    """Store a finger.

    Args:
        store: The gallery.
        person: The owner's current record, or the result of `create_person`, which is stored too.
        label: A normalized label that no other finger of the person has. None assigns "finger N".
        frames: JPEG enrollment frames, if any.
        templates: Serialized templates of the active version.
        previous_enrollment: The record of the same finger, which the new one replaces.

    Returns:
        The new record.

    Raises:
        EnrollmentRejectedError: The person has `MAX_FINGERS_PER_PERSON` fingers. The transaction can continue.
    """
    index = store.index
    if not previous_enrollment and len(index.get_fingers(person.id)) >= MAX_FINGERS_PER_PERSON:
        raise EnrollmentRejectedError(
            f"{person.name} has the maximum of {MAX_FINGERS_PER_PERSON} fingers; remove one first."
        )
    store.put_record(person)
    default_labels = (f"{DEFAULT_LABEL_PREFIX}{number}" for number in range(1, MAX_FINGERS_PER_PERSON + 1))
    label = label or next(candidate for candidate in default_labels if not index.find_finger(person.id, candidate))
    revision, alias_ids = 0, []
    if previous_enrollment:
        revision, alias_ids = previous_enrollment.revision + 1, sorted(get_record_ids(previous_enrollment))
        log_change(store, "removed", previous_enrollment, reason="replaced")
    finger = Finger(generate_id(), person.id, label, time.time(), revision, tuple(alias_ids), person.name)
    store.put_record(finger)
    store.write_captures(finger.id, frames, templates)
    log_change(store, "enrolled", finger)
    return finger


def remove_record(
    store: Store, record: Person | Finger, signatures: Mapping[int, FingerSignature], reason: str | None = None
) -> None:
    """Replace a finger, or a person and all of their fingers, with tombstones.

    Args:
        store: The gallery.
        record: The current record.
        signatures: The signatures of the removed fingers, by finger id.
        reason: The cause to log.
    """
    name = record.person if isinstance(record, Finger) else record.name
    name_hashes = (hash_text(get_similarity_key(name)),)
    for finger in [record] if isinstance(record, Finger) else store.index.get_fingers(record.id):
        finger_signatures = (signatures[finger.id],) if finger.id in signatures else ()
        store.put_record(
            merge_records(
                finger, Tombstone(finger.id, (generate_id(),), name_hashes, finger.person_id, finger_signatures)
            )
        )
    if isinstance(record, Person):
        id_hashes = (hash_external_id(record.external_id),) if record.external_id else ()
        store.put_record(merge_records(record, Tombstone(record.id, (generate_id(),), name_hashes + id_hashes)))
    log_change(store, "removed", record, reason=reason)


def set_site_record(store: Store, key: str, value: Any) -> None:
    """Assign a JSON-serializable value, or None to delete it. Invalid input raises `InvalidInputError`."""
    key = clean_name(key, "A site record's key")
    try:
        text = json.dumps(value, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"The value of {key} must be JSON-serializable ({error}); convert it.") from error
    record = store.index.site_records.get(key) or SiteRecord(derive_id("site", key), key, History())
    if (old_texts := record.history.get_values().get("value", ["null"])) != [text]:
        store.put_record(SiteRecord(record.id, key, record.history.assign({"value": text})))
        log_change(store, "configured", detail=key, old_value=" | ".join(old_texts), new_value=text)


def _check_unique_attributes(index: RecordIndex, current: Person, updated: Person) -> None:
    for attribute, description in (("card", "Card"), ("external_id", "External id")):
        value = getattr(updated, attribute)
        if value != getattr(current, attribute) and (holders := index.find_people(attribute, value)):
            raise ConflictError(f"{description} {value} belongs to {holders[0].name}; unassign it, or use another.")


def _format_value(attribute: str, value: Any) -> str | None:
    if value is None:
        return None
    if attribute == "card":  # A card number is a credential, so at most its last two digits are logged.
        return f"***{value % 100:02}" if value >= _MIN_MASKED_CARD else "***"
    if attribute == "suspended":
        return json.dumps(value)
    return ", ".join(value) if attribute == "groups" else str(value)
