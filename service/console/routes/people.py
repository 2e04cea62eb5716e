"""Enrolled people and their fingers. A name can contain any character, so it is a query parameter, not a path."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query

from fvedge.runtime import Gallery, Recognizer
from fvedge.runtime.errors import UnknownPersonError
from fvedge.runtime.gallery import Person, RecordIndex, clean_name, get_name_key
from fvedge.service.console.caller import Caller, CallerDependency
from fvedge.service.console.roles import Role
from fvedge.service.console.schemas import (
    FingerQuery,
    FingerResponse,
    NewPersonRequest,
    PeoplePage,
    PersonAttributes,
    PersonId,
    PersonQuery,
    PersonResponse,
    PersonUpdateRequest,
)
from fvedge.service.console.state import AppStateDependency
from fvedge.service.door import DoorController

router = APIRouter(tags=["people"])


def resolve_person(gallery: Gallery, person_id: int | None, name: str | None) -> Person:
    """Look up the person that a request addresses.

    Args:
        gallery: The gallery.
        person_id: The person's id, or None to use `name`.
        name: The person's name, or None to use `person_id`.

    Returns:
        The current record.

    Raises:
        HTTPException: Both or neither of `person_id` and `name` are given (422).
        UnknownPersonError: The person is not enrolled.
        AmbiguousNameError: Several people have the name.
    """
    if person_id is not None and name is None:
        return gallery.get_person(person_id)
    if name is not None and person_id is None:
        return gallery.person(name)
    raise HTTPException(422, "The request must have either a person's id or a name; correct it.")


def load_person_response(recognizer: Recognizer, person_id: int) -> PersonResponse:
    """Read a person and their fingers in one transaction.

    Args:
        recognizer: Has the gallery, and the door's access policy.
        person_id: The person's id.

    Returns:
        The person's API representation.

    Raises:
        UnknownPersonError: The person is not enrolled.
    """
    with recognizer.gallery.store.read_transaction() as index:
        return _build_person_response(recognizer, index, recognizer.gallery.get_person(person_id))


@router.get("/people", operation_id="list_people")
def list_people(
    state: AppStateDependency,
    search: Annotated[str, Query(max_length=200, description="Parts of a name in any order, or a card number.")] = "",
    name: Annotated[str | None, Query(description="A full name. Overrides `search`.")] = None,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=0, le=500)] = 50,
    similar_to: Annotated[
        str | None, Query(description="A full name, up to case, accents and punctuation. Overrides `search`.")
    ] = None,
) -> PeoplePage:
    """Return a page of people, sorted by name."""
    gallery = state.service.gallery
    if name is not None:
        name_key = get_name_key(clean_name(name))
        matches = [person for person in gallery.find_similar_people(name) if get_name_key(person.name) == name_key]
    else:
        matches = gallery.people(search) if similar_to is None else gallery.find_similar_people(similar_to)
    with gallery.store.read_transaction() as records:
        page = [
            _build_person_response(state.service.recognizer, records, person)
            for person in matches[offset : offset + limit]
        ]
    return PeoplePage(total=len(matches), people=page)


@router.post("/people", operation_id="add_person", status_code=201)
def add_person(body: NewPersonRequest, state: AppStateDependency, caller: CallerDependency) -> PersonResponse:
    """Add a person with no finger. Responds with 409 for a similar name, so a repeated request adds nobody."""
    attributes = _convert_attributes(state.service, body, caller)
    person = state.service.gallery.add_person(allow_similar_name=body.allow_similar_name, **attributes)
    return load_person_response(state.service.recognizer, person.id)


@router.get("/person", operation_id="read_person")
def get_person(state: AppStateDependency, name: str | None = None, id: PersonId | None = None) -> PersonResponse:
    """Return one person. Responds with 404 if they are not enrolled, or with 409 if several people have the name."""
    gallery = state.service.gallery
    return load_person_response(state.service.recognizer, resolve_person(gallery, id, name).id)


@router.patch("/person", operation_id="update_person")
def update_person(
    body: PersonUpdateRequest,
    state: AppStateDependency,
    caller: CallerDependency,
    name: str | None = None,
    id: PersonId | None = None,
) -> PersonResponse:
    """Set the name, the card number, the validity dates, the groups or the suspension.

    Responds with 409 if the card is already assigned, or if `revision` is stale and a value would change.
    """
    gallery = state.service.gallery
    attributes = _convert_attributes(state.service, body, caller)
    if "suspended" in attributes:
        caller.role.check_permission(Role.ADMINISTRATOR, "Suspending or restoring access")
    with gallery.transaction():
        person = resolve_person(gallery, id, name)
        is_applied = all(getattr(person, attribute) == value for attribute, value in attributes.items())
        revision = None if is_applied else body.revision  # the repetition of a successful request succeeds
        gallery.update(person, revision, allow_similar_name=body.allow_similar_name, **attributes)
    return load_person_response(state.service.recognizer, person.id)


@router.delete("/person", operation_id="remove_person", status_code=204)
def remove_person(query: Annotated[PersonQuery, Query()], state: AppStateDependency) -> None:
    """Delete a person and all of their fingers. With `id`, it also succeeds if the person is already deleted."""
    with suppress(*([] if query.id is None else [UnknownPersonError])):
        state.service.recognizer.remove(resolve_person(state.service.gallery, query.id, query.name))


@router.delete("/finger", operation_id="remove_finger", status_code=204)
def remove_finger(query: Annotated[FingerQuery, Query()], state: AppStateDependency) -> None:
    """Delete one finger of a person. With `finger_id`, it also succeeds if the finger is already deleted."""
    if (query.finger is None) == (query.finger_id is None):
        raise HTTPException(422, "The request must have either finger or finger_id; correct it.")
    gallery = state.service.gallery
    person = resolve_person(gallery, query.id, query.name)
    if query.finger is not None:
        state.service.recognizer.remove(person, query.finger)
    elif finger := next((finger for finger in gallery.fingers(person) if finger.id == query.finger_id), None):
        state.service.recognizer.remove(person, finger)


def _convert_attributes(service: DoorController, body: PersonAttributes, caller: Caller) -> dict[str, Any]:
    """Return the attributes that the request sets, once every output has accepted the card number."""
    attributes = body.model_dump(exclude_unset=True, exclude={"allow_similar_name", "revision"})
    if body.card:
        attributes["card"] = int(body.card)
        service.check_card(attributes["card"])
    if "groups" in attributes:
        caller.role.check_permission(Role.ADMINISTRATOR, "Assigning access groups")
        attributes["groups"] = service.gallery.groups.resolve_names(body.groups)
    return attributes


def _build_person_response(recognizer: Recognizer, index: RecordIndex, person: Person) -> PersonResponse:
    return PersonResponse(
        name=person.name,
        card=None if person.card is None else str(person.card),
        valid_from=person.valid_from,
        valid_until=person.valid_until,
        suspended=person.suspended,
        denial_reason=recognizer.door_policy.get_denial_reason(person, index),
        fingers=[
            FingerResponse(
                label=finger.label,
                enrollment_time=datetime.fromtimestamp(finger.enrolled_at).astimezone(),
                id=str(finger.id),
            )
            for finger in index.get_fingers(person.id)
        ],
        id=person.id,
        revision=person.revision,
        groups=list(person.groups),
        external_id=person.external_id,
    )
