"""Conversion of format 1 records to format 2.

In format 1 the name identifies a person in every gallery. The ids are therefore derived from it, so that galleries and
backups that share a person agree on the id although each is converted separately.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from typing import Any

from fvedge.runtime.gallery.format2 import decode_value, derive_id
from fvedge.runtime.gallery.history import History, Write
from fvedge.runtime.gallery.names import get_name_key, hash_text
from fvedge.runtime.gallery.records import PERSON_ID_BITS, Finger, Person, Record, Tombstone

_ATTRIBUTES = ("card", "valid_from", "valid_until", "suspended")
_MAX_ENUMERATED_REMOVAL_COUNT = 8


def convert_records(plaintexts: Iterable[bytes]) -> list[Record]:
    """Convert all decrypted record rows of a format 1 gallery. The result depends on nothing else.

    Args:
        plaintexts: The JSON of each row.

    Returns:
        The equivalent format 2 records, people first.
    """
    rows_by_kind = defaultdict(list)
    for plaintext in plaintexts:
        row = json.loads(plaintext.decode())
        rows_by_kind[row["kind"]].append(row)
    people = {get_name_key(row["name"]): _convert_person(row) for row in rows_by_kind["person"]}
    fingers = [
        Finger(row["id"], people[get_name_key(row["person"])].id, row["label"], row["enrolled"])
        for row in rows_by_kind["finger"]
    ]
    live_records: list[Record] = [*people.values(), *fingers]
    return live_records + _convert_removals(rows_by_kind["removal"], {record.id for record in live_records})


def _derive_person_id(name_hash: str, known_removal_ids: Iterable[int]) -> int:
    """Each enrollment of a name after a removal is another person, told apart by the removals that preceded it."""
    return derive_id("person", name_hash, sorted(known_removal_ids), bit_count=PERSON_ID_BITS)


def _convert_person(row: dict[str, Any]) -> Person:
    person_id = _derive_person_id(hash_text(get_name_key(row["name"])), row.get("outlives", ()))
    writes = [Write(derive_id("name", person_id, row["name"]), "name", row["name"])]
    for index, attribute in enumerate(_ATTRIBUTES):
        if attribute in row["stamps"] or row[attribute] not in (None, False):
            write_id = -1 - len(_ATTRIBUTES) * row["stamps"].get(attribute, 0) - index
            writes.append(Write(write_id, attribute, decode_value(attribute, row[attribute])))
    return Person.from_history(person_id, (), History(tuple(sorted(writes))))


def _convert_removals(rows: list[dict[str, Any]], live_ids: set[int]) -> list[Record]:
    tombstones: dict[int, Record] = {}
    removal_ids_by_name_hash = defaultdict(list)
    for row in rows:
        kind, target = row["subject"].split(" ", 1)
        if kind == "finger":
            tombstones[int(target)] = Tombstone(int(target))
        else:  # A name, or a name and a label: it may apply to a finger that another gallery enrolled.
            tombstones[row["id"]] = Tombstone(row["id"], name_hashes=(target,))
        if kind == "person":
            removal_ids_by_name_hash[target].append(row["id"])
    for name_hash, removal_ids in removal_ids_by_name_hash.items():
        count = len(removal_ids)  # A person who was enrolled without knowing all of these removals is removed.
        for size in range(count) if count <= _MAX_ENUMERATED_REMOVAL_COUNT else (0, 1, count - 1):
            for known_ids in combinations(removal_ids, size):
                person_id = _derive_person_id(name_hash, known_ids)
                tombstones[person_id] = Tombstone(person_id)
    return [tombstone for record_id, tombstone in tombstones.items() if record_id not in live_ids]
