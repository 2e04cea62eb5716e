import random
from datetime import date
from functools import reduce
from itertools import permutations

import pytest

from fvedge.runtime.gallery import Finger, Tombstone, changes, decode_record, encode_record, merge_records
from fvedge.runtime.gallery.attributes import assign_attributes

VALUES = {
    "name": ["ada", "Ada King"],
    "card": [None, 1, 2],
    "suspended": [False, True],
    "valid_until": [None, date(2030, 1, 1), date(2031, 1, 1)],
    "groups": [[], ["day"], ["day", "night"]],
}


def generate_person_versions(rng):
    versions = [changes.create_person("ada")] * 3
    for _ in range(20):
        index, attribute = rng.randrange(3), rng.choice(list(VALUES))
        versions[index] = assign_attributes(versions[index], {attribute: rng.choice(VALUES[attribute])})
        if rng.random() < 0.3:
            versions[index] = merge_records(versions[index], rng.choice(versions))
    return versions


def generate_finger_versions(rng):
    return [Finger(rng.randrange(2, 5), 9, rng.choice(["a", "a (2)"]), 0.0, rng.randrange(2), (1,)) for _ in range(3)]


@pytest.mark.parametrize("generate_versions", [generate_person_versions, generate_finger_versions])
def test_merge_is_independent_of_order_and_repetition(generate_versions):
    rng = random.Random(0)
    for _ in range(100):
        versions = generate_versions(rng)
        if rng.random() < 0.2:
            versions[0] = Tombstone(versions[0].id, versions[0].alias_ids)
        (merged,) = {reduce(merge_records, order) for order in permutations(versions)}
        assert reduce(merge_records, versions, merged) == merged == decode_record(encode_record(merged))
        assert isinstance(merged, Tombstone) == isinstance(versions[0], Tombstone)


@pytest.mark.parametrize(
    ("attribute", "first_value", "second_value", "expected_value"),
    [
        ("card", 1, 2, None),
        ("valid_from", date(2030, 1, 1), date(2031, 1, 1), date(2031, 1, 1)),
        ("valid_until", date(2030, 1, 1), None, date(2030, 1, 1)),
        ("groups", ["day", "lab"], ["day", "night"], ("day",)),
    ],
)
def test_concurrent_values_resolve_to_least_access(attribute, first_value, second_value, expected_value):
    person = assign_attributes(changes.create_person("ada"), {"valid_until": date(2040, 1, 1)})
    merged = merge_records(*(assign_attributes(person, {attribute: value}) for value in (first_value, second_value)))
    assert (getattr(merged, attribute), merged.conflicts) == (expected_value, (attribute,))
