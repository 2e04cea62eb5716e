"""The `fvedge groups` commands, and `fvedge gallery import-people`."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fvedge.cli.gallery import SimilarNameOption, gallery_app, open_gallery, parse_person
from fvedge.cli.options import HomeOption, JsonOption, KeyOption, get_data_directory
from fvedge.runtime.errors import InvalidInputError

if TYPE_CHECKING:
    from fvedge.runtime import Gallery
    from fvedge.runtime.access import AccessGroup

app = typer.Typer()
groups_app = typer.Typer(help="Define who may open which doors, and when.", no_args_is_help=True)
app.add_typer(groups_app, name="groups")

GroupArgument = Annotated[str, typer.Argument(metavar="GROUP")]
PeopleArgument = Annotated[list[str], typer.Argument(metavar="NAME...", help="People's names, or id:NUMBER.")]


@groups_app.command("define")
def define_group(
    name: GroupArgument,
    doors: Annotated[list[str] | None, typer.Option("--door", metavar="NAME", help="A door. Repeatable.")] = None,
    all_doors: Annotated[bool, typer.Option("--all-doors", help="Every door, including future ones.")] = False,
    schedule: Annotated[
        list[str] | None,
        typer.Option("--schedule", metavar="RANGE", help="Such as 'Mon-Fri 08:00-18:00'. Repeatable."),
    ] = None,
    always: Annotated[bool, typer.Option("--always", help="At all times.")] = False,
    everybody: Annotated[bool, typer.Option("--everybody", help="Make every person a member.")] = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Create a group, or replace its definition. From the first group on, access requires a group."""
    if bool(doors) == all_doors or bool(schedule) == always:
        raise InvalidInputError("Specify either --door or --all-doors, and either --schedule or --always.")
    with open_gallery(home, key_file) as gallery:
        group = gallery.groups.define_group(
            name, doors=doors or None, schedule=schedule or None, includes_everybody=everybody
        )
        typer.echo(_format_group(group))
        _print_people_without_group(gallery)


@groups_app.command("delete")
def delete_group(name: GroupArgument, home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Delete a group and its assignments. Access still requires a group after the last one is deleted."""
    with open_gallery(home, key_file) as gallery:
        gallery.groups.delete_group(name)
        typer.echo(f"Deleted the group {name}.")
        _print_people_without_group(gallery)


@groups_app.command("list")
def list_groups(as_json: JsonOption = False, home: HomeOption = None, key_file: KeyOption = None) -> None:
    """List the groups and their members."""
    with open_gallery(home, key_file) as gallery:
        people = gallery.people()
        members = {
            group: [person.name for person in people if group.has_member(person)]
            for group in gallery.groups.list_groups()
        }
        if as_json:
            items = [
                group.to_json() | {"needs_review": group.needs_review, "members": names}
                for group, names in members.items()
            ]
            typer.echo(json.dumps(items))
        else:
            for group, names in members.items():
                typer.echo("\n  ".join([_format_group(group), *([] if group.includes_everybody else names)]))
        if not gallery.groups.is_enforced:
            typer.echo("No access group is defined, so everybody may enter.", err=True)
        _print_people_without_group(gallery)


@groups_app.command("assign")
def assign_people(
    group: GroupArgument, names: PeopleArgument, home: HomeOption = None, key_file: KeyOption = None
) -> None:
    """Add people to a group."""
    _set_memberships(home, key_file, group, names, is_member=True)


@groups_app.command("unassign")
def unassign_people(
    group: GroupArgument, names: PeopleArgument, home: HomeOption = None, key_file: KeyOption = None
) -> None:
    """Remove people from a group."""
    _set_memberships(home, key_file, group, names, is_member=False)


@gallery_app.command("import-people")
def import_staff_file(
    file: Annotated[Path, typer.Argument(help="CSV: name, card, valid from, valid until, groups, external id.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the changes, and apply none.")] = False,
    date_order: Annotated[
        Literal["dmy", "mdy"] | None, typer.Option("--date-order", help="How to read dates such as 01/02/2027.")
    ] = None,
    ignore_other_columns: Annotated[
        bool, typer.Option("--ignore-other-columns", help="Proceed if the file has unknown columns.")
    ] = False,
    allow_similar_name: SimilarNameOption = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Add and update people from a staff list. It applies all rows or none, and is idempotent."""
    from fvedge.runtime import Gallery
    from fvedge.runtime.access import MAX_STAFF_LIST_BYTES, DateOrder, import_staff_list, parse_staff_list
    from fvedge.runtime.gallery import is_uninitialized
    from fvedge.service.card_formats import CARD_FORMATS
    from fvedge.service.config import load_config

    with file.open("rb") as input_file:
        staff_list = parse_staff_list(
            input_file.read(MAX_STAFF_LIST_BYTES + 1),
            date_order=DateOrder(date_order) if date_order else None,
            ignore_other_columns=ignore_other_columns,
        )
    osdp_config = load_config(home := get_data_directory(home)).osdp
    run_import = partial(
        import_staff_list,
        staff_list=staff_list,
        allow_similar_names=allow_similar_name,
        check_card=CARD_FORMATS[osdp_config.format].check_card if osdp_config else None,
    )
    if is_new := is_uninitialized(home):  # A dry run or an invalid list creates no gallery.
        with Gallery() as gallery:
            report = run_import(gallery, dry_run=True)
    if not (is_new and dry_run):
        with open_gallery(home, key_file, create=True) as gallery:
            report = run_import(gallery, dry_run=dry_run)
            if not dry_run:
                _print_people_without_group(gallery)
    for item in (*report.added, *report.updated, *report.skipped):
        typer.echo(item)
    typer.echo(
        f"{'Dry run' if dry_run else 'Imported'}: {len(report.added)} added, {len(report.updated)} updated, "
        f"{report.unchanged_count} unchanged, {len(report.skipped)} skipped."
    )
    if report.unlisted_count:
        typer.echo(f"People who are not in the list, and keep their access: {report.unlisted_count}.")


def _set_memberships(
    home: Path | None, key_file: Path | None, group: str, names: list[str], *, is_member: bool
) -> None:
    with open_gallery(home, key_file) as gallery, gallery.transaction():
        change_membership = gallery.groups.add_member if is_member else gallery.groups.remove_member
        people = [change_membership(group, parse_person(gallery, name)) for name in names]
    for person in people:
        typer.echo(f"{person.name}: {', '.join(person.groups) or 'no group'}")


def _format_group(group: "AccessGroup") -> str:
    if group.needs_review:
        return f"{group.name}: conflicting or unreadable, and admits nobody; define it again"
    doors = ", ".join(group.doors) if group.doors else "all doors"
    schedule = ", ".join(map(str, group.schedule)) if group.schedule else "always"
    return f"{group.name}: {doors}; {schedule}{'; everybody' if group.includes_everybody else ''}"


def _print_people_without_group(gallery: "Gallery") -> None:
    if person_count := len(gallery.groups.list_people_without_group()):
        typer.echo(f"People who are in no group, and are denied at every door: {person_count}.", err=True)
