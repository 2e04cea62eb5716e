"""Access groups, and the import of staff lists. Every route requires an administrator."""

from collections import Counter
from contextlib import suppress

from fastapi import APIRouter
from pydantic import Base64Bytes, BaseModel, Field, StrictBool

from fvedge.runtime.access import AccessGroup, DateOrder, import_staff_list, parse_staff_list
from fvedge.runtime.errors import ConflictError, InvalidInputError
from fvedge.runtime.gallery import get_label_key
from fvedge.service.console.schemas import StrictRequest
from fvedge.service.console.state import AppStateDependency

router = APIRouter(tags=["access"])


class GroupDefinition(StrictRequest):
    """The doors that a group's members may open, and when."""

    name: str
    doors: list[str] | None = Field(description="Door names, or null for all doors.")
    schedule: list[str] | None = Field(description="Ranges such as `Mon-Fri 08:00-18:00`, or null for all times.")
    includes_everybody: StrictBool = False
    revision: int | None = Field(None, description="The revision that is replaced, or null for a new group.")


class GroupDetails(GroupDefinition):
    """An access group."""

    needs_review: bool = Field(description="The definition is conflicting or unreadable, and admits nobody.")
    member_count: int


class GroupList(BaseModel):
    """The access groups, and the settings of this door."""

    groups: list[GroupDetails]
    is_enforced: bool = Field(description="False until the first group is defined.")
    ungrouped_count: int = Field(description="The number of people who are denied because they are in no group.")
    door_name: str | None
    time_zone: str | None


class StaffListUpload(StrictRequest):
    """A staff list, and the options of `fvedge gallery import-people`."""

    content: Base64Bytes = Field(description="The CSV file in Base64.")
    dry_run: StrictBool = False
    date_order: DateOrder | None = None
    ignore_other_columns: StrictBool = False
    allow_similar_names: StrictBool = False


class StaffListResult(BaseModel):
    """What an import changes. Each string describes one row."""

    added: list[str]
    updated: list[str]
    skipped: list[str]
    unchanged_count: int
    unlisted_count: int = Field(description="The number of people who are not in the list, and keep their access.")


@router.get("/groups", operation_id="list_groups")
def list_groups(state: AppStateDependency) -> GroupList:
    """Return the access groups, sorted by name."""
    gallery, door_policy = state.service.gallery, state.service.recognizer.door_policy
    people = gallery.people()
    member_counts = Counter(get_label_key(name) for person in people for name in person.groups)

    def build_details(group: AccessGroup) -> GroupDetails:
        member_count = len(people) if group.includes_everybody else member_counts[group.key]
        return GroupDetails(
            **group.to_json(), revision=group.revision, needs_review=group.needs_review, member_count=member_count
        )

    return GroupList(
        groups=list(map(build_details, gallery.groups.list_groups())),
        is_enforced=gallery.groups.is_enforced,
        ungrouped_count=len(gallery.groups.list_people_without_group()),
        door_name=door_policy.name,
        time_zone=door_policy.time_zone.key if door_policy.time_zone else None,
    )


@router.put("/group", operation_id="define_group", status_code=204)
def define_group(body: GroupDefinition, state: AppStateDependency) -> None:
    """Create a group, or replace its definition. Responds with 409 if `revision` is not the current one."""
    gallery, revision = state.service.gallery, None
    with gallery.transaction():
        with suppress(InvalidInputError):
            revision = gallery.groups.get_group(body.name).revision
        if revision != body.revision:
            cause = "already exists" if body.revision is None else "was changed meanwhile"
            raise ConflictError(f"The group {body.name} {cause}; open it from the list, and repeat the change.")
        gallery.groups.define_group(**body.model_dump(exclude={"revision"}))


@router.delete("/group", operation_id="delete_group", status_code=204)
def delete_group(name: str, state: AppStateDependency) -> None:
    """Delete a group and its assignments. After the last group is deleted, nobody may enter."""
    state.service.gallery.groups.delete_group(name)


@router.post("/people/import", operation_id="import_people")
def import_people(body: StaffListUpload, state: AppStateDependency) -> StaffListResult:
    """Add and update people. If a row is invalid, it changes nothing, and responds with 400 and the line numbers."""
    report = import_staff_list(
        state.service.gallery,
        parse_staff_list(body.content, date_order=body.date_order, ignore_other_columns=body.ignore_other_columns),
        dry_run=body.dry_run,
        allow_similar_names=body.allow_similar_names,
        check_card=state.service.check_card,
    )
    return StaffListResult(
        added=list(map(str, report.added)),
        updated=list(map(str, report.updated)),
        skipped=report.skipped,
        unchanged_count=report.unchanged_count,
        unlisted_count=report.unlisted_count,
    )
