"""The `fvedge gallery` commands."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fvedge.cli.options import (
    BackendOption,
    HomeOption,
    JsonOption,
    KeyOption,
    PassphraseOption,
    get_command_actor,
    get_data_directory,
    read_passphrase,
)
from fvedge.cli.sync import synchronize_around_command
from fvedge.runtime.errors import InvalidInputError

if TYPE_CHECKING:
    from fvedge.runtime import Finger, Gallery, Person

app = typer.Typer()
gallery_app = typer.Typer(help="List, update, back up and restore the enrolled people.", no_args_is_help=True)
app.add_typer(gallery_app, name="gallery")

PersonArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="The person's name, or id:NUMBER if several people have that name.")
]
SimilarNameOption = Annotated[
    bool, typer.Option("--allow-similar-name", help="Proceed if another person has an equal or similar name.")
]


@gallery_app.command("list")
def list_people(
    search: Annotated[str, typer.Argument(help="Parts of a name, a card number or an external id.")] = "",
    as_json: JsonOption = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """List the enrolled people and their fingers."""
    from fvedge.runtime.gallery import get_name_key, is_uninitialized

    people = []
    if not is_uninitialized(home := get_data_directory(home)):
        with open_gallery(home, key_file) as gallery:
            people = gallery.list_people_with_fingers(search)
    if as_json:
        typer.echo(json.dumps([_serialize_person(person, fingers) for person, fingers in people], default=str))
    elif people:
        name_counts = Counter(get_name_key(person.name) for person, _ in people)
        for person, fingers in people:
            print(_format_person(person, fingers, show_id=name_counts[get_name_key(person.name)] > 1))
    else:
        typer.echo(f"No {'matching ' if search else ''}person is enrolled in {home}.", err=True)


@gallery_app.command("add")
def add_person(
    name: str, allow_similar_name: SimilarNameOption = False, home: HomeOption = None, key_file: KeyOption = None
) -> None:
    """Create a person who has no finger yet."""
    with open_gallery(home, key_file, create=True) as gallery:
        typer.echo(_format_person(gallery.add_person(name, allow_similar_name=allow_similar_name), [], show_id=True))


@gallery_app.command("rename")
def rename_person(
    name: PersonArgument,
    new_name: str,
    allow_similar_name: SimilarNameOption = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Change a person's name."""
    _update_person(home, key_file, name, {"name": new_name, "allow_similar_name": allow_similar_name})


@gallery_app.command("remove")
def remove_person(
    name: PersonArgument,
    finger: Annotated[str | None, typer.Option("--finger", metavar="LABEL", help="Remove only this finger.")] = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Delete a person or one finger, and overwrite the data on disk."""
    with open_gallery(home, key_file) as gallery:
        person = gallery.person(parse_person(gallery, name))
        gallery.remove(person, finger)
    typer.echo(f"Removed {person.name}{f': {finger}' if finger else ''}.")


@gallery_app.command("set")
def set_attributes(
    name: PersonArgument,
    card: Annotated[str | None, typer.Option("--card", metavar="NUMBER", help="The card number, or 'none'.")] = None,
    valid_from: Annotated[
        str | None, typer.Option("--from", metavar="DATE", help="The first day of access as YYYY-MM-DD, or 'none'.")
    ] = None,
    valid_until: Annotated[
        str | None, typer.Option("--until", metavar="DATE", help="The last day of access as YYYY-MM-DD, or 'none'.")
    ] = None,
    external_id: Annotated[
        str | None, typer.Option("--external-id", metavar="ID", help="The person's id in another system, or 'none'.")
    ] = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Set a person's card number, validity dates and external id."""
    from fvedge.service.config import check_configured_card

    attributes: dict[str, Any] = {}
    for attribute, option, option_value, parse, expected in (
        ("card", "--card", card, int, "an integer"),
        ("valid_from", "--from", valid_from, date.fromisoformat, "a date as YYYY-MM-DD"),
        ("valid_until", "--until", valid_until, date.fromisoformat, "a date as YYYY-MM-DD"),
        ("external_id", "--external-id", external_id, str, "text"),
    ):
        if option_value is None:
            continue
        try:
            attributes[attribute] = None if option_value.strip().lower() == "none" else parse(option_value.strip())
        except ValueError as error:
            raise InvalidInputError(
                f"{option} must be {expected} or 'none', got {option_value!r}; correct it."
            ) from error
    if not attributes:
        raise InvalidInputError("No attribute was specified; pass --card, --from, --until or --external-id.")
    if attributes.get("card") is not None:
        check_configured_card(get_data_directory(home), attributes["card"])
    _update_person(home, key_file, name, attributes)


@gallery_app.command("suspend")
def suspend_person(name: PersonArgument, home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Deny a person access, and keep the enrolled fingers."""
    _update_person(home, key_file, name, {"suspended": True})


@gallery_app.command("resume")
def resume_person(name: PersonArgument, home: HomeOption = None, key_file: KeyOption = None) -> None:
    """End a suspension."""
    _update_person(home, key_file, name, {"suspended": False})


@gallery_app.command("use-model")
def use_model(
    model: Annotated[str, typer.Argument(help="The output of `fvedge export`, or 'bundled'.")],
    force: Annotated[bool, typer.Option("--force", help="Proceed if the model fails to acquire some fingers.")] = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
    backend: BackendOption = None,
) -> None:
    """Rebuild every template with another model, and switch atomically. Running recognizers switch too."""
    from fvedge.runtime.inference import Model
    from fvedge.runtime.utils.progress import show_elapsed_time

    new_model = Model.load(None if model == "bundled" else model)
    with open_gallery(home, key_file, create=True) as gallery:
        with show_elapsed_time("Changing the model"):
            unusable_fingers = gallery.use_model(new_model, backend=backend, force=force)
        _print_unusable_fingers(unusable_fingers)
        typer.echo(f"{len(gallery.fingers())} fingers now use model {gallery.model_digest[:12]}.")


@gallery_app.command("keep-images")
def set_keep_images(
    keep_images: Annotated[bool, typer.Argument(metavar="yes|no")],
    force: Annotated[bool, typer.Option("--force", help="Confirm the erasure of the stored frames.")] = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Set whether enrollment frames are stored. Without them, a change of model requires enrolling again."""
    with open_gallery(home, key_file, create=True) as gallery:
        if gallery.keep_images and not (keep_images or force) and (finger_count := len(gallery.fingers())):
            raise InvalidInputError(f"This erases the frames of {finger_count} fingers; confirm it with --force.")
        gallery.set_keep_images(keep_images)
    typer.echo(f"The gallery stores {'frames and templates' if keep_images else 'templates only'}.")


@gallery_app.command("save-model")
def save_model(file: Path, home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Write the gallery's model to a new file."""
    with open_gallery(home, key_file) as gallery, file.open("xb") as output_file:
        output_file.write(gallery.read_model())


@gallery_app.command("backup")
def write_backup(
    file: Path,
    force: Annotated[bool, typer.Option("--force", help="Replace a backup of another gallery.")] = False,
    passphrase_file: PassphraseOption = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Write the gallery to one file, encrypted with a passphrase."""
    from fvedge.runtime.utils.progress import show_elapsed_time

    with open_gallery(home, key_file) as gallery:
        passphrase = read_passphrase(passphrase_file, is_new=True)
        with show_elapsed_time("Writing the backup"):
            gallery.backup(file, passphrase, force=force)
        typer.echo(f"Backed up {len(gallery)} people to {typer.format_filename(file)}.")


@gallery_app.command("restore")
def restore_backup(
    file: Path,
    replace: Annotated[bool, typer.Option("--replace", help="Discard the gallery's later enrollments.")] = False,
    passphrase_file: PassphraseOption = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Restore the gallery from a backup. The removals and suspensions that it knows of remain in effect."""
    from fvedge.runtime import Gallery
    from fvedge.runtime.utils.progress import show_elapsed_time

    passphrase = read_passphrase(passphrase_file)
    with (
        show_elapsed_time("Reading the backup"),
        Gallery.from_backup(file, passphrase) as source,  # Opened first, so that an invalid backup creates no gallery.
        open_gallery(home, key_file, create=True) as gallery,
    ):
        report = gallery.restore_from(source, replace=replace)
        person_count = len(gallery)
    for message in report.kept_revocations:
        typer.echo(message)
    _print_conflicts(report.conflicts)
    typer.echo(f"Restored {person_count} people.")
    if report.backup_time and not report.knows_later_changes:
        typer.echo(
            f"This gallery cannot know who was removed or suspended after "
            f"{datetime.fromtimestamp(report.backup_time):%Y-%m-%d %H:%M}, the backup's last event; repeat those "
            "changes, or import a later backup of another door.",
            err=True,
        )


@gallery_app.command("import")
def import_backup(
    file: Path,
    passphrase_file: PassphraseOption = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
    backend: BackendOption = None,
) -> None:
    """Merge the people and the removals of another gallery's backup. It is idempotent."""
    from fvedge.runtime import Finger, Gallery, Recognizer

    with (
        Gallery.from_backup(file, read_passphrase(passphrase_file)) as source,
        synchronize_around_command(get_data_directory(home), key_file),
        Recognizer(get_data_directory(home), key=key_file, backend=backend) as recognizer,
        recognizer.gallery.acting_as(get_command_actor()),
    ):
        report = recognizer.import_people(source)
    for record in report.removed:
        description = f"{record.person}: {record.label}" if isinstance(record, Finger) else record.name
        typer.echo(f"Removed {description}.")
    for message in report.skipped:
        typer.echo(f"Skipped {message}")
    _print_conflicts(report.conflicts)
    typer.echo(
        f"Added {len(report.added)} fingers, updated {len(report.updated)} people, removed {len(report.removed)}."
    )


@gallery_app.command("log")
def print_log(
    person: Annotated[str | None, typer.Option("--person", metavar="NAME", help="Only this person's events.")] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", min=1, max=10**9, metavar="N", help="Only the newest N events.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Print the event log as CSV, newest first."""
    from fvedge.runtime.gallery import mark_undelivered_grants, write_csv
    from fvedge.runtime.utils.progress import track_progress

    with open_gallery(home, key_file) as gallery:
        who = person and parse_person(gallery, person)
        events = track_progress(mark_undelivered_grants(gallery.log.events(limit, person=who)), "Exporting", "event")
        if as_json:
            sys.stdout.writelines(f"{json.dumps(event.to_json())}\n" for event in events)
        else:
            write_csv(events, sys.stdout)


@gallery_app.command("check")
def check_integrity(home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Verify the integrity of every frame, template and event, and rebuild corrupt templates."""
    with open_gallery(home, key_file) as gallery:
        _print_unusable_fingers(gallery.check())
        typer.echo(f"The gallery is intact: {len(gallery)} people, {len(gallery.fingers())} fingers.")


def parse_person(gallery: "Gallery", name: str) -> "str | Person":
    """Return the person that an argument of the form id:NUMBER selects. Any other argument is a name."""
    id_match = re.fullmatch(r"id:([0-9]{1,19})", name.strip())
    return gallery.get_person(int(id_match[1])) if id_match and name not in gallery else name


@contextmanager
def open_gallery(home: Path | None, key_file: Path | None, *, create: bool = False) -> Iterator["Gallery"]:
    """Open the gallery in the data directory, with the user of the command as the actor of its changes."""
    from fvedge.runtime import Gallery
    from fvedge.runtime.gallery import is_uninitialized

    home = get_data_directory(home)
    if is_uninitialized(home) and not create:
        raise InvalidInputError(f"There is no gallery in {home}; check --home, or enroll a finger first.")
    with (
        synchronize_around_command(home, key_file),
        Gallery(home, key=key_file, preload=False) as gallery,
        gallery.acting_as(get_command_actor()),
    ):
        yield gallery


def _update_person(home: Path | None, key_file: Path | None, name: str, attributes: dict[str, Any]) -> None:
    with open_gallery(home, key_file) as gallery:
        person = gallery.update(parse_person(gallery, name), **attributes)
        typer.echo(_format_person(person, gallery.fingers(person)))


def _serialize_person(person: "Person", fingers: list["Finger"]) -> dict[str, Any]:
    """Return one element of `gallery list --json`. The keys are a published format."""
    return {
        "name": person.name,
        "fingers": [finger.label for finger in fingers],
        "card": person.card,
        "valid_from": person.valid_from,
        "valid_until": person.valid_until,
        "suspended": person.suspended,
        "id": person.id,
        "external_id": person.external_id,
        "groups": person.groups,
    }


def _format_person(person: "Person", fingers: list["Finger"], *, show_id: bool = False) -> str:
    attributes = {
        "card": person.card,
        "from": person.valid_from,
        "until": person.valid_until,
        "external id": person.external_id,
        "groups": " + ".join(person.groups) or None,
    }
    annotations = [f"{attribute} {value}" for attribute, value in attributes.items() if value is not None]
    if person.suspended:
        annotations.append("suspended")
    if person.conflicts:
        annotations.append(f"conflicting {' and '.join(person.conflicts)}")
    if show_id:
        annotations.append(f"id:{person.id}")
    labels = ", ".join(finger.label for finger in fingers) or "no fingers"
    return f"{person.name}: {labels}" + (f" ({', '.join(annotations)})" if annotations else "")


def _print_conflicts(messages: list[str]) -> None:
    for message in messages:
        typer.echo(f"Conflict: {message}")


def _print_unusable_fingers(fingers: list["Finger"]) -> None:
    for finger in fingers:
        typer.echo(f"Enroll {finger.person}'s {finger.label} again: it has no stored frame that the model can use.")
