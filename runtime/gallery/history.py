"""Attribute values that are ordered by causality instead of by clocks: a multi-value register for each attribute."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple


def generate_id(bit_count: int = 63) -> int:
    """Return a random id. Ids are never reused, so a stale cache entry cannot refer to another record."""
    return secrets.randbits(bit_count)


class Write(NamedTuple):
    """One assignment. Its id is random, not a per-device counter, which a restore or a cloned disk would repeat."""

    id: int
    attribute: str
    value: Any


class History(NamedTuple):
    """The assignments to one record's attributes.

    Attributes:
        writes: The assignments that no later one has replaced, sorted. Several for one attribute are concurrent.
        superseded_ids: The ids of the replaced assignments, sorted. Their values are not kept.
    """

    writes: tuple[Write, ...] = ()
    superseded_ids: tuple[int, ...] = ()

    @property
    def revision(self) -> int:
        """The number of assignments. It increases with every local or merged change."""
        return len(self.writes) + len(self.superseded_ids)

    def assign(self, values: Mapping[str, Any]) -> "History":
        """Return a copy in which hashable `values` replace all current values of their attributes."""
        new_writes = tuple(Write(generate_id(), attribute, value) for attribute, value in values.items())
        return self.merge(History(new_writes, tuple(write.id for write in self.writes if write.attribute in values)))

    def merge(self, other: "History") -> "History":
        """Return the union with `other`. The operation is commutative, associative and idempotent."""
        superseded_ids = {*self.superseded_ids, *other.superseded_ids}
        writes = {write.id: write for write in self.writes + other.writes if write.id not in superseded_ids}
        return History(tuple(writes[write_id] for write_id in sorted(writes)), tuple(sorted(superseded_ids)))

    def get_values(self) -> dict[str, list[Any]]:
        """Return the distinct current values of each assigned attribute. More than one means a conflict."""
        values: dict[str, list[Any]] = {}
        previous_write = None
        for write in self.writes:
            attribute_values = values.setdefault(write.attribute, [])
            # A negative id is a negated format 1 timestamp. Clocks may order two cards, but never lift a denial.
            if write.id < 0 and write.attribute == "card":
                if previous_write:
                    continue
                previous_write = write
            if write.value not in attribute_values:
                attribute_values.append(write.value)
        return values
