"""Access groups, and their storage as site records."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from fvedge.runtime.access.schedule import TimeRange, parse_time_range
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.gallery import GalleryStorage, Person, RecordIndex, SiteRecord, clean_name, get_label_key

GROUP_KEY_PREFIX = "group/"
GROUP_SEPARATOR_PATTERN = re.compile(r"[,;|\r\n]")
MAX_GROUP_NAME_LENGTH = 100
MAX_DOOR_COUNT = 1000
MAX_TIME_RANGE_COUNT = 50


@dataclass(frozen=True)
class AccessGroup:
    """The doors that a group's members may open, and when.

    Attributes:
        name: Unique, ignoring case.
        doors: Door names, or None for all doors.
        schedule: Time ranges in each door's time zone, or None for all times.
        includes_everybody: Whether every person is a member, without an assignment.
        needs_review: Whether the stored definition is conflicting or unreadable. The group then has no doors.
        revision: Increases with every change of the stored definition.
    """

    name: str
    doors: tuple[str, ...] | None = None
    schedule: tuple[TimeRange, ...] | None = None
    includes_everybody: bool = False
    needs_review: bool = False
    revision: int = field(default=0, compare=False)

    @property
    def key(self) -> str:
        """The case-insensitive lookup key of `name`."""
        return get_label_key(self.name)

    def has_member(self, person: Person) -> bool:
        """Return whether `person` is assigned to this group, or the group includes everybody."""
        return self.includes_everybody or self.key in map(get_label_key, person.groups)

    def to_json(self) -> dict[str, Any]:
        """Return the stored definition. Its keys are also the arguments of `AccessGroups.define_group`."""
        return {
            "name": self.name,
            "doors": None if self.doors is None else list(self.doors),
            "schedule": None if self.schedule is None else list(map(str, self.schedule)),
            "includes_everybody": self.includes_everybody,
        }


def read_groups(index: RecordIndex) -> dict[str, AccessGroup] | None:
    """Return the groups by `AccessGroup.key`, or None if no group has ever been defined. It needs no lock."""
    records = [record for key, record in index.site_records.copy().items() if key.startswith(GROUP_KEY_PREFIX)]
    return {group.key: group for group in map(_decode_group, records) if group} if records else None


def resolve_group_names(groups: Mapping[str, AccessGroup] | None, names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` as `groups` spells them, sorted. An undefined name raises `InvalidInputError`."""
    resolved_names = set()
    for name in names:
        if not (group := (groups or {}).get(get_label_key(clean_name(name, "A group name")))):
            raise InvalidInputError(f"No access group is named {name!r}; correct the name, or define the group first.")
        resolved_names.add(group.name)
    return tuple(sorted(resolved_names))


class AccessGroups:
    """The access groups of a gallery. Each change is logged with its actor, and the old and the new value.

    >>> gallery.groups.define_group("Cleaners", doors=["back"], schedule=["Mon-Fri 22:00-06:00"])
    >>> gallery.groups.add_member("Cleaners", "ada")

    Args:
        gallery: The gallery that stores them.
    """

    def __init__(self, gallery: GalleryStorage) -> None:
        self._gallery = gallery

    @property
    def is_enforced(self) -> bool:
        """Whether access requires a group. It stays true after the last group is deleted."""
        return self._read_groups() is not None

    def list_groups(self) -> list[AccessGroup]:
        """Return the groups, sorted by name."""
        return [group for _, group in sorted((self._read_groups() or {}).items())]

    def get_group(self, name: str) -> AccessGroup:
        """Return the group with this name, ignoring case, or raise `InvalidInputError`."""
        groups = self._read_groups() or {}
        return groups[get_label_key(resolve_group_names(groups, [name])[0])]

    def resolve_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return `names` as the groups spell them, sorted. An undefined name raises `InvalidInputError`."""
        return resolve_group_names(self._read_groups(), names)

    def list_people_without_group(self) -> list[Person]:
        """Return the people who are denied at every door because they are in no group."""
        if (groups := self._read_groups()) is None or any(group.includes_everybody for group in groups.values()):
            return []
        return [person for person in self._gallery if groups.keys().isdisjoint(map(get_label_key, person.groups))]

    def define_group(
        self,
        name: str,
        *,
        doors: Sequence[str] | None,
        schedule: Sequence[str] | None,
        includes_everybody: bool = False,
    ) -> AccessGroup:
        """Create a group, or replace its definition. From the first group on, access requires a group.

        Args:
            name: At most 100 characters, without a comma, a semicolon or a vertical bar.
            doors: Door names, or None for all doors.
            schedule: Time ranges such as "Mon-Fri 08:00-18:00", or None for all times.
            includes_everybody: Make every person a member, without an assignment.

        Returns:
            The group.

        Raises:
            InvalidInputError: An argument is invalid.
        """
        group = _create_group(name, doors, schedule, includes_everybody)
        self._gallery.set_site_record(GROUP_KEY_PREFIX + group.key, group.to_json())
        return self.get_group(name)

    def delete_group(self, name: str) -> None:
        """Delete a group and its assignments. An undefined name raises `InvalidInputError`."""
        with self._gallery.transaction():
            group = self.get_group(name)
            for person in filter(group.has_member, self._gallery):
                self._set_membership(group, person, is_member=False)
            self._gallery.set_site_record(GROUP_KEY_PREFIX + group.key, None)

    def add_member(self, name: str, who: str | Person) -> Person:
        """Assign the person `who` to the group `name`, and return the updated record."""
        with self._gallery.transaction():
            return self._set_membership(self.get_group(name), self._gallery.person(who), is_member=True)

    def remove_member(self, name: str, who: str | Person) -> Person:
        """End an assignment, and return the updated record. A group of everybody raises `InvalidInputError`."""
        with self._gallery.transaction():
            if (group := self.get_group(name)).includes_everybody:
                raise InvalidInputError(f"{group.name} includes everybody; redefine it, or suspend the person.")
            return self._set_membership(group, self._gallery.person(who), is_member=False)

    def _read_groups(self) -> dict[str, AccessGroup] | None:
        with self._gallery.store.read_transaction() as index:
            return read_groups(index)

    def _set_membership(self, group: AccessGroup, person: Person, *, is_member: bool) -> Person:
        other_names = [name for name in person.groups if get_label_key(name) != group.key]
        return self._gallery.update(person, groups=[*other_names, group.name] if is_member else other_names)


def _create_group(
    name: str, doors: Sequence[str] | None, schedule: Sequence[str] | None, includes_everybody: bool
) -> AccessGroup:
    name = clean_name(name, "A group name")
    if len(name) > MAX_GROUP_NAME_LENGTH or GROUP_SEPARATOR_PATTERN.search(name) or name.lower() == "none":
        raise InvalidInputError(
            f"A group name must have at most {MAX_GROUP_NAME_LENGTH} characters, contain no comma, semicolon or "
            f"vertical bar, and not be 'none', got {name!r}; choose another."
        )
    for parameter, items, max_count in (("doors", doors, MAX_DOOR_COUNT), ("schedule", schedule, MAX_TIME_RANGE_COUNT)):
        is_list = isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)
        if items is not None and not (is_list and 0 < len(items) <= max_count):
            raise InvalidInputError(f"{parameter} must be a list of 1 to {max_count} strings, or None; correct it.")
    if not isinstance(includes_everybody, bool):
        raise InvalidInputError(f"includes_everybody must be True or False, got {includes_everybody!r}; correct it.")
    return AccessGroup(
        name,
        None if doors is None else tuple(sorted({clean_name(door, "A door name") for door in doors})),
        None if schedule is None else tuple(dict.fromkeys(map(parse_time_range, schedule))),
        includes_everybody,
    )


@lru_cache(4096)
def _decode_group(record: SiteRecord) -> AccessGroup | None:
    """Return None for a deleted group. A definition with an unknown key, such as a later release's, is unreadable."""
    values, key = record.get_values(), record.key.removeprefix(GROUP_KEY_PREFIX)
    if values == [None]:
        return None
    groups = []
    for value in values:
        with suppress(TypeError, InvalidInputError):
            if (group := _create_group(**value)).key == key:
                groups.append(group)
    if len(groups) == len(values) == 1:
        return replace(groups[0], revision=record.history.revision)
    return AccessGroup(groups[0].name if groups else key, doors=(), needs_review=True, revision=record.history.revision)
