"""Queries and changes of a gallery's people."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Any

from fvedge.runtime.errors import ConflictError, InvalidInputError, UnknownPersonError
from fvedge.runtime.gallery import changes
from fvedge.runtime.gallery.event import acting_as
from fvedge.runtime.gallery.names import clean_name, get_name_key, get_similarity_key
from fvedge.runtime.gallery.records import Finger, Person
from fvedge.runtime.gallery.store import Store


class PersonRegistry:
    """The people of a gallery. It is a base class of `fvedge.runtime.Gallery`.

    An argument named `who` is a name, or a `Person`, which is resolved by its id. It raises `UnknownPersonError` if
    there is no such person, `AmbiguousNameError` if several have the name, and `InvalidInputError` if it is malformed.
    `len`, iteration and `in` apply to the people.

    Args:
        store: The gallery database.

    Attributes:
        store: Row-level access, for use within fvedge.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def __len__(self) -> int:
        with self.store.read_transaction() as index:
            return index.count_people()

    def __iter__(self) -> Iterator[Person]:
        return iter(self.people())

    def __contains__(self, who: str | Person) -> bool:
        with self.store.read_transaction() as index:
            if isinstance(who, Person):
                return index.find_person(who) is not None
            name = clean_name(who, allow_invisible=True)
            return any(get_name_key(person.name) == get_name_key(name) for person in index.find_similar_people(name))

    def acting_as(self, actor: str) -> AbstractContextManager[None]:
        """Name `actor`, such as "login:ada", in the events that this thread or task logs within a `with` block."""
        return acting_as(actor)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the changes of a `with` block together, or none if it raises. Call no `Recognizer` method in it."""
        with self.store.write_transaction():
            yield

    def people(self, search: str = "") -> list[Person]:
        """List the people.

        Args:
            search: Parts of the name in any order, ignoring case and accents; a card number; or an external id. The
                default matches everyone.

        Returns:
            The matching people, sorted by name.
        """
        with self.store.read_transaction() as index:
            return index.search_people(search)

    def list_people_with_fingers(self, search: str = "") -> list[tuple[Person, list[Finger]]]:
        """Return `people(search)`, each with the person's fingers, from one consistent snapshot."""
        with self.store.read_transaction() as index:
            return [(person, index.get_fingers(person.id)) for person in index.search_people(search)]

    def person(self, who: str | Person) -> Person:
        """Return the current record of the person `who`."""
        with self.store.read_transaction() as index:
            return index.get_person(who)

    def get_person(self, person_id: int) -> Person:
        """Return the person who has the id `person_id`, or raise `UnknownPersonError`."""
        with self.store.read_transaction() as index:
            if isinstance(person := index.find_record(person_id), Person):
                return person
        raise UnknownPersonError(f"No person has the id {person_id}; see `fvedge gallery list`.")

    def find_by_card(self, card: int) -> Person | None:
        """Return the person who has the card number `card`, or None.

        Raises:
            InvalidInputError: `card` is not an integer.
        """
        if not isinstance(card, Integral):
            raise InvalidInputError(f"card must be an integer, got a {type(card).__name__}.")
        return self._find_unique_person("card", card)

    def find_by_external_id(self, external_id: str) -> Person | None:
        """Return the only person who has `external_id`, or None."""
        return self._find_unique_person("external_id", clean_name(external_id, "external_id"))

    def find_similar_people(self, name: str) -> list[Person]:
        """Return the people whose name equals `name` apart from case, spacing, accents and invisible characters."""
        with self.store.read_transaction() as index:
            return index.find_similar_people(clean_name(name))

    def was_removed(self, name: str) -> bool:
        """Return whether a person with a name equal or similar to `name` has been removed."""
        with self.store.read_transaction() as index:
            return index.was_removed(clean_name(name))

    def fingers(self, who: str | Person | None = None) -> list[Finger]:
        """Return the fingers of the person `who`, sorted by label, or with None those of all people."""
        with self.store.read_transaction() as index:
            return list(index.fingers.values()) if who is None else index.get_fingers(index.get_person(who).id)

    def add_person(self, name: str, *, allow_similar_name: bool = False, **attributes: Any) -> Person:
        """Create a person with no finger.

        Args:
            name: The person's name.
            allow_similar_name: Proceed if another person has an equal or similar name.
            **attributes: As for `update`.

        Returns:
            The new record.

        Raises:
            SimilarNameError: Another person has an equal or similar name.
            InvalidInputError: An attribute is unknown or invalid.
            ConflictError: The card or the external id is assigned to another person.
        """
        with self.store.write_transaction() as index:
            if not allow_similar_name:
                changes.check_similar_name(index, clean_name(name))
            return changes.add_person(self.store, name, attributes)

    def update(
        self,
        who: str | Person,
        /,
        expected_revision: int | None = None,
        *,
        allow_similar_name: bool = False,
        **attributes: Any,
    ) -> Person:
        """Set a person's attributes.

        Args:
            who: The person.
            expected_revision: The `Person.revision` that the change is based on, or None to skip that check.
            allow_similar_name: Proceed if another person has a name equal or similar to the new one.
            **attributes: Any of `name`, `card` (int), `valid_from` and `valid_until` (date), `suspended` (bool),
                `external_id` (str) and `groups` (a list of names). None clears a card, a date or an external id.

        Returns:
            The updated record.

        Raises:
            InvalidInputError: An attribute is unknown or invalid.
            SimilarNameError: Another person has an equal or similar name.
            ConflictError: `expected_revision` is stale, or the card or external id is assigned to another person.
        """
        with self.store.write_transaction() as index:
            person = self._get_person_at_revision(who, expected_revision)
            if "name" in attributes and not allow_similar_name:
                name = clean_name(attributes["name"])
                if get_similarity_key(name) != get_similarity_key(person.name):
                    changes.check_similar_name(index, name)
            return changes.update_person(self.store, person, attributes)

    def rename(
        self, who: str | Person, name: str, *, expected_revision: int | None = None, allow_similar_name: bool = False
    ) -> Person:
        """Change a person's name. Equivalent to `update(who, name=name)`."""
        return self.update(who, expected_revision, allow_similar_name=allow_similar_name, name=name)

    def suspend(self, who: str | Person) -> None:
        """Deny a person access, and keep the fingers. Equivalent to `update(who, suspended=True)`."""
        self.update(who, suspended=True)

    def resume(self, who: str | Person) -> None:
        """End the suspensions that this gallery knows of. Equivalent to `update(who, suspended=False)`."""
        self.update(who, suspended=False)

    def get_site_records(self, prefix: str = "") -> dict[str, Any]:
        """Return the values whose key starts with `prefix`, by key. A key with conflicting values maps to None."""
        with self.store.read_transaction() as index:
            values = {key: record.get_values() for key, record in index.site_records.items() if key.startswith(prefix)}
        return {key: items[0] if len(items) == 1 else None for key, items in values.items() if items != [None]}

    def set_site_record(self, key: str, value: Any) -> None:
        """Store a JSON-serializable `value` that imports propagate, such as a group definition. None deletes it."""
        with self.store.write_transaction():
            changes.set_site_record(self.store, key, value)

    def _get_person_at_revision(self, who: str | Person, expected_revision: int | None) -> Person:
        person = self.person(who)
        if expected_revision not in (None, person.revision):
            raise ConflictError(
                f"{person.name} was changed meanwhile (revision {person.revision}, expected {expected_revision}); "
                "review the current values, and repeat the change."
            )
        return person

    def _find_unique_person(self, attribute: str, value: object) -> Person | None:
        with self.store.read_transaction() as index:
            people = index.find_people(attribute, value)
        return people[0] if len(people) == 1 else None
