"""The merge of two versions of a record, as a pure function that reads no clock."""

from dataclasses import replace
from typing import cast

from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.gallery.records import (
    DEFAULT_LABEL_PREFIX,
    Finger,
    Person,
    Record,
    SiteRecord,
    Tombstone,
    get_record_ids,
)


def merge_records(first: Record, second: Record) -> Record:
    """Combine two versions of one record. The operation is commutative, associative and idempotent.

    A tombstone replaces any version. A person's attributes merge independently, and of concurrent values the one that
    denies access applies. Of a finger's enrollments, the one with the higher revision remains, and at equal
    revisions one with a chosen label.

    Args:
        first: Any record.
        second: A record that shares an id with `first`, or that is known to describe the same person or finger.

    Returns:
        A record that has the ids of both.

    Raises:
        InvalidInputError: The records are of incompatible kinds.
    """
    ids = sorted({*get_record_ids(first), *get_record_ids(second)})
    if tombstones := [record for record in (first, second) if isinstance(record, Tombstone)]:
        return Tombstone(
            ids[0],
            tuple(ids[1:]),
            tuple(sorted({name_hash for tombstone in tombstones for name_hash in tombstone.name_hashes})),
            min((tombstone.person_id for tombstone in tombstones if tombstone.person_id is not None), default=None),
            tuple(sorted({signature for tombstone in tombstones for signature in tombstone.signatures})),
        )
    if isinstance(first, Person) and isinstance(second, Person):
        return Person.from_history(ids[0], tuple(ids[1:]), first.history.merge(second.history))
    if isinstance(first, Finger) and isinstance(second, Finger):
        latest = max(first, second, key=_get_finger_precedence)
        ids.remove(latest.id)
        return replace(latest, person_id=min(first.person_id, second.person_id), alias_ids=tuple(ids))
    if type(first) is not type(second):
        raise InvalidInputError(f"Record {first.id} is both a {type(first).__name__} and a {type(second).__name__}.")
    site_record = cast(SiteRecord, first)
    return replace(site_record, history=site_record.history.merge(cast(SiteRecord, second).history))


def _get_finger_precedence(finger: Finger) -> tuple[int, bool, int, int, str]:
    """Two versions of one enrollment differ only by a suffix that made the label unique, so the longer label wins."""
    has_chosen_label = not finger.label.startswith(DEFAULT_LABEL_PREFIX)
    return finger.revision, has_chosen_label, finger.id, len(finger.label), finger.label
