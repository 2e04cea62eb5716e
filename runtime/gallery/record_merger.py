"""Applies records from another gallery to a store, with the rules of `merge_records`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from fvedge.runtime.gallery import changes
from fvedge.runtime.gallery.attributes import ATTRIBUTES, has_inverted_dates
from fvedge.runtime.gallery.merge_rules import merge_records
from fvedge.runtime.gallery.names import get_label_key
from fvedge.runtime.gallery.records import Finger, Person, Record, SiteRecord, Tombstone
from fvedge.runtime.gallery.store import Store


@dataclass
class ImportReport:
    """The changes that a merge made.

    Attributes:
        added: The imported fingers.
        updated: The previously known people whose attributes changed.
        removed: The people and fingers that the source's tombstones deleted.
        skipped: One message for each person, card or finger that was not imported, with the cause.
        conflicts: One message for each case that needs an operator's decision.
        duplicates: Each skipped finger that matches another person's finger, paired with that one.
    """

    added: list[Finger] = field(default_factory=list)
    updated: list[Person] = field(default_factory=list)
    removed: list[Person | Finger] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    duplicates: list[tuple[Finger, Finger]] = field(default_factory=list)


class RecordMerger:
    """Merges records in any order, except that a finger must follow its owner. Use it in a write transaction.

    Args:
        store: The gallery to change.
        reason: The cause to log with each change, such as "import".

    Attributes:
        report: The changes so far.
        reason: The cause that is logged.
    """

    def __init__(self, store: Store, reason: str) -> None:
        self.report = ImportReport()
        self._store = store
        self.reason = reason

    def merge_records(self, records: Iterable[Record]) -> None:
        """Merge records, except the fingers for which `needs_captures` is true. Then release duplicate cards."""
        previous_cards = {}
        for record in records:
            if self._store.index.records.get(record.id) == record:
                continue
            if isinstance(record, Person):
                previous_cards[record.id] = [getattr(old, "card", None) for old in self._find_versions(record)]
            if not (isinstance(record, Finger) and self.needs_captures(record)):
                self._apply_record(record)
        for person_id, cards in previous_cards.items():  # last, because two people may have swapped cards
            if isinstance(person := self._store.index.find_record(person_id), Person) and person.card not in cards:
                self._release_duplicate_card(person)

    def needs_captures(self, finger: Finger) -> bool:
        """Return whether `finger` would become an enrollment whose templates this gallery does not have."""
        merged = self._merge_with_stored(finger)
        return isinstance(merged, Finger) and merged.id not in self._store.index.fingers

    def merge_finger(self, finger: Finger, frames: Sequence[bytes], templates: Sequence[bytes]) -> None:
        """Merge a finger, with its JPEG frames and its serialized templates of the gallery's active version."""
        needs_captures = self.needs_captures(finger)
        self._apply_record(finger)
        if needs_captures:
            self._store.write_captures(finger.id, frames, templates)
            self.report.added.append(added_finger := self._store.index.fingers[finger.id])
            changes.log_change(self._store, "enrolled", added_finger, reason=self.reason)

    def report_conflict(self, person: Person | None, message: str) -> None:
        """Add a conflict to the report and to the log."""
        self.report.conflicts.append(f"{person.name}: {message}" if person else message)
        changes.log_change(self._store, "conflict", person, reason=self.reason, detail=message)

    def _find_versions(self, record: Record) -> list[Record]:
        return self._store.index.find_versions(record)

    def _merge_with_stored(self, record: Record) -> Record:
        merged = reduce(merge_records, self._find_versions(record), merge_records(record, record))
        if isinstance(merged, Finger) and (owner := self._store.index.find_record(merged.person_id)):
            if isinstance(owner, Tombstone):
                return merge_records(merged, Tombstone(merged.id))
            return replace(merged, person_id=owner.id)
        return merged

    def _apply_record(self, record: Record) -> None:
        store, versions, merged = self._store, self._find_versions(record), self._merge_with_stored(record)
        if versions == [merged]:
            return
        people = [version for version in versions if isinstance(version, Person)]
        fingers = [finger for person in people for finger in store.index.get_fingers(person.id)]
        store.put_record(merged)
        if isinstance(merged, Tombstone):
            for finger in fingers:
                store.put_record(self._merge_with_stored(finger))
            for version in versions:
                if isinstance(version, Person | Finger):
                    self.report.removed.append(version)
                    changes.log_change(store, "removed", version, reason=self.reason)
        elif isinstance(merged, Person):
            for finger in fingers:
                self._apply_record(finger)
            self._report_person(people, merged)
        elif isinstance(merged, Finger):
            self._make_labels_unique(merged.person_id)
        else:
            self._report_site_record(merged)

    def _make_labels_unique(self, person_id: int) -> None:
        """Of two fingers with one label, every gallery appends a suffix to the same one."""
        label_keys = set()
        for finger in sorted(self._store.index.get_fingers(person_id), key=lambda item: (item.enrolled_at, item.id)):
            label, number = finger.label, 1
            while get_label_key(label) in label_keys:
                label = f"{finger.label} ({(number := number + 1)})"
            label_keys.add(get_label_key(label))
            self._store.put_record(replace(finger, label=label))

    def _report_person(self, previous_versions: list[Person], person: Person) -> None:
        previous = previous_versions[0] if previous_versions else Person(person.name)
        if not previous_versions:
            changes.log_change(self._store, "added", person, reason=self.reason)
            if len(self._store.index.find_similar_people(person.name)) > 1:
                self.report_conflict(person, f"another person has this name; rename or remove id:{person.id}.")
        elif any(getattr(previous, attribute) != getattr(person, attribute) for attribute in ATTRIBUTES):
            self.report.updated.append(person)
        changes.log_attribute_changes(self._store, previous, person, self.reason)
        for attribute in person.conflicts:
            if attribute not in previous.conflicts:
                value = getattr(person, attribute)
                self.report_conflict(
                    person, f"two galleries set {attribute} differently; it is {value} until set again."
                )
        if has_inverted_dates(person) and not has_inverted_dates(previous):
            self.report_conflict(person, "valid_until is now before valid_from, which denies access; set the dates.")

    def _report_site_record(self, record: SiteRecord) -> None:
        new_value = " | ".join(record.history.get_values()["value"])
        changes.log_change(self._store, "configured", reason=self.reason, detail=record.key, new_value=new_value)
        if record.conflicts:
            self.report_conflict(None, f"Two galleries set {record.key} differently; set it again.")

    def _release_duplicate_card(self, person: Person) -> None:
        if holders := [other for other in self._store.index.find_people("card", person.card) if other.id != person.id]:
            changes.update_person(self._store, person, {"card": None}, self.reason)
            self.report_conflict(person, f"the card belongs to {holders[0].name}, and was unassigned; assign another.")
