"""The in-memory index of a gallery's decrypted records."""

import re
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from fvedge.runtime.errors import AmbiguousNameError, UnknownPersonError
from fvedge.runtime.gallery.names import (
    clean_name,
    get_label_key,
    get_name_hashes,
    get_name_key,
    get_search_key,
    get_similarity_key,
    hash_external_id,
)
from fvedge.runtime.gallery.record_directory import RecordDirectory, create_finger_table, get_name_lookup_key
from fvedge.runtime.gallery.records import Finger, Person, Record, SiteRecord, Tombstone, get_record_ids
from fvedge.runtime.utils.arrays import Array


class _IdTable(dict[Hashable, tuple[int, ...]]):
    """Maps a key to record ids. Nearly every key has one, for which a tuple needs a quarter of a set's memory."""

    def add_id(self, key: Hashable, record_id: int) -> None:
        if key is not None:
            self[key] = (*self.get(key, ()), record_id)

    def remove_id(self, key: Hashable, record_id: int) -> None:
        if remaining_ids := tuple(other_id for other_id in self.pop(key, ()) if other_id != record_id):
            self[key] = remaining_ids


class RecordIndex:
    """Lookup tables over all records. `Store` maintains it, and its database lock protects it.

    With a directory, a lookup by id or by name loads the records that it needs, and any other query loads all of them.

    Args:
        directory: The rows that are not loaded yet, or None.
        load_records: Adds the pending records that have a key of `directory`, or with None all of them.

    Attributes:
        directory: None once every record is loaded.
        site_records: Site records, by key.
        changed_finger_ids: The fingers that were added or removed since the template cache last cleared this set.
    """

    def __init__(
        self, directory: RecordDirectory | None = None, load_records: Callable[[int | None], None] = lambda _: None
    ) -> None:
        self.directory = directory
        self._load_records = load_records
        self._records: dict[int, Record] = {}
        self._people: dict[int, Person] = {}
        self._fingers: dict[int, Finger] = {}
        self._tombstones: dict[int, Tombstone] = {}
        self.site_records: dict[str, SiteRecord] = {}
        self.changed_finger_ids: set[int] = set()
        self._ids_by_alias: dict[int, int] = {}
        self._finger_ids = _IdTable()  # by person id
        self._person_ids = _IdTable()  # by the keys of `_get_lookup_keys`
        self._removed_name_hashes: Counter[str] = Counter()
        self._sorted_people: list[tuple[str, str, int]] | None = None  # built by the first search

    @property
    def records(self) -> dict[int, Record]:
        """Every record, by id."""
        self._require_records(None)
        return self._records

    @property
    def people(self) -> dict[int, Person]:
        """People, by id."""
        self._require_records(None)
        return self._people

    @property
    def fingers(self) -> dict[int, Finger]:
        """Fingers, by id."""
        self._require_records(None)
        return self._fingers

    @property
    def tombstones(self) -> dict[int, Tombstone]:
        """Tombstones, by id."""
        self._require_records(None)
        return self._tombstones

    def count_people(self) -> int:
        """Return the number of people, without loading any."""
        return len(self._people) + (self.directory.count_pending_people() if self.directory else 0)

    def get_finger_table(self) -> Array:
        """Return the `FINGER_DTYPE` entry of every finger in the order of enrollment, without loading any."""
        table = create_finger_table(self._fingers.values())
        if self.directory:
            table = np.concatenate([self.directory.get_pending_fingers(), table])
        sorted_table: Array = table[np.lexsort((table["id"], table["enrolled_at"]))]
        return sorted_table

    def get_loaded_record(self, record_id: int) -> Record:
        """Return the record with this id, which must be loaded."""
        return self._records[record_id]

    def add_record(self, record: Record) -> None:
        """Index a record whose ids are not in use."""
        if isinstance(record, Person):
            self._people[record.id] = record
            for key in _get_lookup_keys(record):
                self._person_ids.add_id(key, record.id)
            if self._sorted_people is not None:
                insort(self._sorted_people, _get_sort_key(record))
            for finger_id in self._finger_ids.get(record.id, ()):
                finger = replace(self._fingers[finger_id], person=record.name)
                self._records[finger_id] = self._fingers[finger_id] = finger
        elif isinstance(record, Finger):
            self._require_records(record.person_id)
            if (owner := self._people.get(record.person_id)) and owner.name != record.person:
                record = replace(record, person=owner.name)
            self._fingers[record.id] = record
            self.changed_finger_ids.add(record.id)
            self._finger_ids.add_id(record.person_id, record.id)
        elif isinstance(record, Tombstone):
            self._tombstones[record.id] = record
            self._removed_name_hashes.update(record.name_hashes if record.person_id is None else ())
        else:
            self.site_records[record.key] = record
        self._records[record.id] = record
        for alias_id in record.alias_ids:
            self._ids_by_alias[alias_id] = record.id

    def remove_record(self, record_id: int) -> None:
        """Remove the record with this id from the index."""
        record = self._records.pop(record_id)
        for alias_id in record.alias_ids:
            del self._ids_by_alias[alias_id]
        if isinstance(record, Person):
            del self._people[record_id]
            for key in _get_lookup_keys(record):
                self._person_ids.remove_id(key, record_id)
            if self._sorted_people is not None:
                del self._sorted_people[bisect_left(self._sorted_people, _get_sort_key(record))]
        elif isinstance(record, Finger):
            del self._fingers[record_id]
            self.changed_finger_ids.add(record_id)
            self._finger_ids.remove_id(record.person_id, record_id)
        elif isinstance(record, Tombstone):
            del self._tombstones[record_id]
            self._removed_name_hashes.subtract(record.name_hashes if record.person_id is None else ())
        else:
            del self.site_records[record.key]

    def find_record(self, record_id: int) -> Record | None:
        """Return the record that has this id or alias, or None."""
        self._require_records(record_id)
        return self._records.get(self._ids_by_alias.get(record_id, record_id))

    def find_finger_by_id(self, finger_id: int) -> Finger | None:
        """Return the finger that has this id, not as an alias, or None."""
        self._require_records(finger_id)
        return self._fingers.get(finger_id)

    def get_owner(self, finger: Finger) -> Person:
        """Return the owner of an indexed finger."""
        return self._people[finger.person_id]

    def find_versions(self, record: Record) -> list[Record]:
        """Return the indexed records that share an id with `record`, which may belong to another gallery."""
        versions = (self.find_record(record_id) for record_id in get_record_ids(record))
        return list({version.id: version for version in versions if version}.values())

    def find_people(self, attribute: str, value: Any) -> list[Person]:
        """Return the people whose "card" or "external_id" equals `value`."""
        self._require_records(None)
        return [self._people[person_id] for person_id in self._person_ids.get((attribute, value), ())]

    def find_similar_people(self, name: str) -> list[Person]:
        """Return the people whose name has the same `get_similarity_key` as the normalized `name`."""
        if self.directory:
            self._require_records(get_name_lookup_key(name))
        return [self._people[person_id] for person_id in self._person_ids.get(get_similarity_key(name), ())]

    def find_person(self, who: str | Person) -> Person | None:
        """Return the current record of a person, given by name or by an earlier record, or None.

        Raises:
            InvalidInputError: The name is malformed.
            AmbiguousNameError: Several people have the name.
        """
        if isinstance(who, Person):
            return record if isinstance(record := self.find_record(who.id), Person) else None
        name = clean_name(who, allow_invisible=True)
        people = [
            person for person in self.find_similar_people(name) if get_name_key(person.name) == get_name_key(name)
        ]
        if len(people) > 1:
            ids = ", ".join(f"id:{person.id}" for person in people[:5])
            raise AmbiguousNameError(f"{len(people)} people are named {name}; select one by id ({ids}).")
        return people[0] if people else None

    def get_person(self, who: str | Person) -> Person:
        """Like `find_person`, but raise `UnknownPersonError` instead of returning None."""
        if person := self.find_person(who):
            return person
        if isinstance(who, Person):
            raise UnknownPersonError(f"{who.name} (id {who.id}) has been removed; see `fvedge gallery list`.")
        raise UnknownPersonError(f"No person named {who.strip()} is enrolled; see `fvedge gallery list`.")

    def search_people(self, query: str) -> list[Person]:
        """Return, sorted, the people whose name has every word of `query`, or whose card or external id equals it."""
        if self._sorted_people is None:
            self._sorted_people = sorted(map(_get_sort_key, self.people.values()))
        query, matches = query.strip(), self._sorted_people
        card = int(query) if re.fullmatch(r"[0-9]{1,19}", query) else None
        exact_ids = {person.id for person in self.find_people("card", card) + self.find_people("external_id", query)}
        for word in get_search_key(query).replace(",", " ").split():
            matches = [match for match in matches if word in match[0] or match[2] in exact_ids]
        return [self._people[person_id] for _, _, person_id in matches]

    def get_fingers(self, person_id: int) -> list[Finger]:
        """Return a person's fingers, sorted by label."""
        self._require_records(person_id)
        fingers = (self._fingers[finger_id] for finger_id in self._finger_ids.get(person_id, ()))
        return sorted(fingers, key=lambda finger: finger.label)

    def find_finger(self, person_id: int, label: str) -> Finger | None:
        """Return the person's finger with this label (ignoring case), or None."""
        key = get_label_key(label)
        return next((finger for finger in self.get_fingers(person_id) if get_label_key(finger.label) == key), None)

    def was_removed(self, name: str) -> bool:
        """Return whether a person whose name is similar to the normalized `name` has been removed."""
        self._require_records(None)
        return any(self._removed_name_hashes[name_hash] > 0 for name_hash in get_name_hashes(name))

    def was_external_id_removed(self, external_id: str | None) -> bool:
        """Return whether a person who had `external_id` has been removed."""
        self._require_records(None)
        return external_id is not None and self._removed_name_hashes[hash_external_id(external_id)] > 0

    def _require_records(self, key: int | None) -> None:
        if self.directory and (key is None or self.directory.find_pending_row_ids(key)):
            self._load_records(key)


def _get_lookup_keys(person: Person) -> list[Hashable]:
    attributes = (("card", person.card), ("external_id", person.external_id))
    return [get_similarity_key(person.name), *(item for item in attributes if item[1] is not None)]


def _get_sort_key(person: Person) -> tuple[str, str, int]:
    return get_search_key(person.name), person.name, person.id
