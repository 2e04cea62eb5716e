"""Application of a staff list to a gallery: every row is matched and validated before any is written."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fvedge.runtime.access.groups import read_groups, resolve_group_names
from fvedge.runtime.access.staff_list import StaffList
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.gallery import (
    GalleryStorage,
    Person,
    RecordIndex,
    Store,
    assign_attributes,
    changes,
    get_name_key,
    get_similarity_key,
)

_MAX_REPORTED_ERROR_COUNT = 20
_UNIQUE_ATTRIBUTES = ("card", "external_id")
_REASON = "staff_list"


@dataclass(frozen=True)
class PersonChange:
    """The change that one row makes.

    Attributes:
        line_number: The row's first line in the file.
        name: The name in the row.
        person: The record before the import, or None for a new person.
        attributes: The values that change, by attribute.
    """

    line_number: int
    name: str
    person: Person | None
    attributes: dict[str, Any]

    def __str__(self) -> str:
        descriptions = [
            f"{attribute.replace('_', ' ')} "
            + (f"{_format_value(getattr(self.person, attribute))} -> " if self.person else "")
            + _format_value(value)
            for attribute, value in self.attributes.items()
        ]
        if self.person and self.person.suspended:
            descriptions.append("stays suspended")
        details = f" ({'; '.join(descriptions)})" if descriptions else ""
        return f"Line {self.line_number}: {'update' if self.person else 'add'} {self.name}{details}"


@dataclass
class StaffImportReport:
    """What an import changes.

    Attributes:
        added: The new people.
        updated: The people whose attributes change.
        unchanged_count: The number of rows that change nothing.
        skipped: One message for each row that names a removed person.
        unlisted_count: The number of people who are in the gallery, but not in the list. They keep their access.
    """

    added: list[PersonChange] = field(default_factory=list)
    updated: list[PersonChange] = field(default_factory=list)
    unchanged_count: int = 0
    skipped: list[str] = field(default_factory=list)
    unlisted_count: int = 0


def import_staff_list(
    gallery: GalleryStorage,
    staff_list: StaffList,
    *,
    dry_run: bool = False,
    allow_similar_names: bool = False,
    check_card: Callable[[int], None] | None = None,
) -> StaffImportReport:
    """Add and update people in one transaction. It is idempotent, and undoes no removal or suspension.

    Args:
        gallery: The gallery.
        staff_list: The result of `parse_staff_list`.
        dry_run: Validate and report, but change nothing.
        allow_similar_names: Treat a row as another person if its name is merely similar to a person's, or is equal
            with another external id.
        check_card: Raises `InvalidInputError` for a card number that the outputs cannot transmit.

    Returns:
        The changes.

    Raises:
        InvalidInputError: A row is invalid. The message names the lines, and the gallery is unchanged.
    """
    with (
        gallery.store.open_second_connection() as store,
        store.read_transaction() if dry_run else store.write_transaction() as index,
    ):
        report = _ImportPlanner(index, staff_list, allow_similar_names, check_card).plan_changes()
        if not dry_run:
            _apply_changes(store, report)
    return report


class _ImportPlanner:
    """Matches the rows to people, and validates the state that the gallery would have after the import."""

    def __init__(
        self,
        index: RecordIndex,
        staff_list: StaffList,
        allow_similar_names: bool,
        check_card: Callable[[int], None] | None,
    ) -> None:
        self._index = index
        self._groups = read_groups(index)
        self._rows = staff_list.rows
        self._errors = dict(staff_list.errors)
        self._allow_similar_names = allow_similar_names
        self._check_card = check_card
        self._listed_external_ids = {row.get("external_id") for row in self._rows.values()} - {None}
        self._name_counts = Counter(get_similarity_key(row["name"]) for row in self._rows.values())
        self._line_numbers: dict[tuple[str, object], int] = {}  # by unique value
        self._report = StaffImportReport(unlisted_count=len(index.people))

    def plan_changes(self) -> StaffImportReport:
        for line_number, row in self._rows.items():
            try:
                self._plan_row(line_number, dict(row))
            except InvalidInputError as error:
                self._errors[line_number] = str(error)
        self._check_unique_attributes()
        if self._errors:
            lines = [f"Line {line_number}: {message}" for line_number, message in sorted(self._errors.items())]
            summary = f"Nothing was imported, because {len(lines)} of the rows {'are' if lines[1:] else 'is'} invalid."
            raise InvalidInputError("\n".join([*lines[:_MAX_REPORTED_ERROR_COUNT], summary]))
        return self._report

    def _plan_row(self, line_number: int, row: dict[str, Any]) -> None:
        name = row["name"]
        person = self._match_person(row)
        if not person and (
            self._index.was_removed(name) or self._index.was_external_id_removed(row.get("external_id"))
        ):
            self._report.skipped.append(f"Line {line_number}: skip {name}, who was removed")
            return
        self._check_name(row, person)
        if "groups" in row:
            row["groups"] = resolve_group_names(self._groups, row["groups"])
        unique_values = {"person": person and person.id} | {key: row.get(key) for key in _UNIQUE_ATTRIBUTES}
        for key in unique_values.items():
            if key[1] is not None and (other := self._line_numbers.setdefault(key, line_number)) != line_number:
                raise InvalidInputError(f"line {other} has the same {key[0]}; correct or delete one of the rows.")
        current = person or Person(name)
        conflicts = current.conflicts
        attributes = {key: value for key, value in row.items() if value != getattr(current, key) or key in conflicts}
        if attributes:
            assign_attributes(person or changes.create_person(name), attributes)
        if self._check_card and attributes.get("card") is not None:
            self._check_card(attributes["card"])
        self._report.unlisted_count -= person is not None
        if person and not attributes:
            self._report.unchanged_count += 1
        else:
            change = PersonChange(line_number, name, person, attributes)
            (self._report.updated if person else self._report.added).append(change)

    def _match_person(self, row: Mapping[str, Any]) -> Person | None:
        """Match by the external id, else by the name. Among namesakes, the card must agree."""
        name, external_id = row["name"], row.get("external_id")
        if external_id and (people := self._index.find_people("external_id", external_id)):
            if len(people) > 1:
                raise InvalidInputError(f"{len(people)} people have the external id {external_id}; clear all but one.")
            return people[0]
        if self._index.was_external_id_removed(external_id):
            return None
        people = [
            person
            for person in self._index.find_similar_people(name)
            if get_name_key(person.name) == get_name_key(name) and not (external_id and person.external_id)
        ]
        has_namesakes = self._name_counts[get_similarity_key(name)] > 1
        if has_namesakes and not external_id:
            raise InvalidInputError(f"several rows have the name {name}; give each an external id, or delete one.")
        if people and (has_namesakes or len(people) > 1):
            people = [person for person in people if person.card is not None and person.card == row.get("card")]
            if not people:
                raise InvalidInputError(
                    f"{name} could be one of several people; give each an external id with `fvedge gallery set`."
                )
        return people[0] if people else None

    def _check_name(self, row: Mapping[str, Any], person: Person | None) -> None:
        name = row["name"]
        if self._allow_similar_names or (person and get_similarity_key(person.name) == get_similarity_key(name)):
            return
        for other in self._index.find_similar_people(name):
            # The list itself distinguishes a new person from another row's, but a rename suggests a shifted column.
            if person or other.external_id not in self._listed_external_ids:
                raise InvalidInputError(
                    f"{name} is similar to {other.name} (external id {_format_value(other.external_id)}); correct the "
                    "row, or allow similar names for a different person (--allow-similar-name)."
                )

    def _check_unique_attributes(self) -> None:
        """A value may move from one person to another, if the list gives the first another."""
        updates = {change.person.id: change.attributes for change in self._report.updated if change.person}
        for change in self._report.added + self._report.updated:
            for attribute in _UNIQUE_ATTRIBUTES:
                value = change.attributes.get(attribute)
                for holder in self._index.find_people(attribute, value):
                    if holder != change.person and updates.get(holder.id, {}).get(attribute, value) == value:
                        self._errors[change.line_number] = (
                            f"{attribute} {value} belongs to {holder.name}; unassign it, or use another."
                        )


def _apply_changes(store: Store, report: StaffImportReport) -> None:
    updates = {change.person.id: change.attributes for change in report.updated if change.person}
    for attribute in _UNIQUE_ATTRIBUTES:  # Release first, because two people may swap their cards.
        for change in report.updated:
            for holder in store.index.find_people(attribute, change.attributes.get(attribute)):
                changes.update_person(store, holder, {attribute: None}, _REASON)
    for person_id, attributes in updates.items():
        changes.update_person(store, store.index.people[person_id], attributes, _REASON)
    for change in report.added:
        changes.add_person(store, change.name, change.attributes)


def _format_value(value: object) -> str:
    text = ", ".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
    return text or "none"
