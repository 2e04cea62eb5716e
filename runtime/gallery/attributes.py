"""Validation and assignment of a person's attributes."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Any

from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.gallery.names import clean_name
from fvedge.runtime.gallery.records import Person

ATTRIBUTES = ("name", "card", "valid_from", "valid_until", "suspended", "external_id", "groups")
MAX_CARD = 2**63 - 1
MAX_GROUP_COUNT = 100
MIN_YEAR = 1900  # An earlier year is a typing error, such as 0027 for 2027.


def assign_attributes(person: Person, attributes: Mapping[str, Any]) -> Person:
    """Validate attribute values, and apply them to a copy of a person.

    An unchanged value is not assigned, so it cannot override a concurrent change in another gallery. The exceptions
    are a suspension, which must outlast a concurrent resumption, and a value that resolves a conflict.

    Args:
        person: The current record.
        attributes: Any of `ATTRIBUTES`.

    Returns:
        The updated record.

    Raises:
        InvalidInputError: An attribute is unknown or invalid, or `valid_from` is after `valid_until`.
    """
    values = {attribute: normalize_attribute(attribute, value) for attribute, value in attributes.items()}
    assigned_values = {
        attribute: value
        for attribute, value in values.items()
        if value != getattr(person, attribute) or value is True or attribute in person.conflicts
    }
    updated = Person.from_history(person.id, person.alias_ids, person.history.assign(assigned_values))
    if assigned_values.keys() & {"valid_from", "valid_until"} and has_inverted_dates(updated):
        raise InvalidInputError(
            f"valid_until ({updated.valid_until}) is before valid_from ({updated.valid_from}); correct the dates."
        )
    return updated


def has_inverted_dates(person: Person) -> bool:
    """Return whether the last day of access precedes the first, which a merge of two valid changes can cause."""
    return bool(person.valid_from and person.valid_until and person.valid_from > person.valid_until)


def normalize_attribute(attribute: str, value: Any) -> Any:
    """Return the stored form of an attribute's value, or raise `InvalidInputError`."""
    if attribute == "name":
        return clean_name(value)
    if attribute == "external_id":
        return None if value is None else clean_name(value, "external_id")
    if attribute == "groups":
        if isinstance(value, list | tuple | set | frozenset) and len(value) <= MAX_GROUP_COUNT:
            return tuple(sorted({clean_name(group, "A group name") for group in value}))
        is_valid, expected = False, f"a list of at most {MAX_GROUP_COUNT} names"
    elif attribute == "card":
        is_valid = value is None or (type(value) is int and 0 <= value <= MAX_CARD)
        expected = "an integer in [0, 2**63) or None"
    elif attribute in ("valid_from", "valid_until"):
        is_date = isinstance(value, date) and not isinstance(value, datetime)
        is_valid = value is None or (is_date and value.year >= MIN_YEAR)
        expected = f"a datetime.date in {MIN_YEAR} or later, or None"
    elif attribute == "suspended":
        is_valid, expected = isinstance(value, bool), "True or False"
    else:
        raise InvalidInputError(f"Unknown attribute {attribute!r}; set any of {', '.join(ATTRIBUTES)}.")
    if not is_valid:
        raise InvalidInputError(f"{attribute} must be {expected}, got {value!r}; correct the value.")
    return value
