"""The `fvedge sync` commands, and the sync around other commands on a device without a running agent."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fvedge.cli.options import (
    HomeOption,
    JsonOption,
    KeyOption,
    PassphraseOption,
    get_command_actor,
    get_data_directory,
    read_passphrase,
)
from fvedge.runtime.errors import SyncError

if TYPE_CHECKING:
    from fvedge.service.sync import SyncStatus
    from fvedge.service.sync.agent import SyncAgent

app = typer.Typer()
sync_app = typer.Typer(help="Share the people and the events of several doors.", no_args_is_help=True)
app.add_typer(sync_app, name="sync")

_KEY_FILE_NAME = "sync.key"  # Importing it from the service would slow every gallery command.

SiteFileArgument = Annotated[Path, typer.Argument(metavar="SITE_FILE", help="The site's key and server settings.")]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="This device's name. Default: door.name, or the host name.")
]
ReplaceOption = Annotated[bool, typer.Option("--replace", help="Leave the site that this device belongs to.")]


@sync_app.command("init")
def initialize_site(
    path: SiteFileArgument,
    servers: Annotated[
        list[str], typer.Option("--server", metavar="HOST[:PORT]", help="A NATS server. Repeat it for a cluster.")
    ],
    username: Annotated[str | None, typer.Option("--username", metavar="NAME", help="The NATS user.")] = None,
    password_file: Annotated[
        Path | None, typer.Option("--password-file", metavar="FILE", help="File that contains that user's password.")
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option("--ca-file", metavar="FILE", help="Trusted certificates. Default: the system's.")
    ] = None,
    replica_count: Annotated[
        int | None,
        typer.Option("--replicas", min=1, max=5, metavar="N", help="Default: 3 with three or more servers, else 1."),
    ] = None,
    name: NameOption = None,
    may_replace: ReplaceOption = False,
    passphrase_file: PassphraseOption = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Create a site from this gallery, and write the file with which other devices join it."""
    from fvedge.runtime.gallery import acting_as
    from fvedge.service.sync.joining import JoiningDevice, create_site
    from fvedge.service.sync.site_file import SiteFile
    from fvedge.service.sync.site_key import Membership

    site_file = SiteFile(
        Membership().secret,
        replica_count or (3 if len(servers) >= 3 else 1),
        servers,
        username,
        password_file.read_text("utf-8-sig", "replace").rstrip("\r\n") if password_file else None,
        ca_file.read_text("utf-8-sig", "replace") if ca_file else None,
    )
    device = JoiningDevice(get_data_directory(home), key_file, name, may_replace)
    with acting_as(get_command_actor()):
        _print_warnings(create_site(device, site_file, path, read_passphrase(passphrase_file, is_new=True)))
    typer.echo(f"Created the site. Keep {path}, and run `fvedge sync join {path.name}` on each other device.")


@sync_app.command("join")
def join_device(
    path: SiteFileArgument,
    name: NameOption = None,
    trust_server: Annotated[
        bool, typer.Option("--trust-server", help="Join even if no running door confirms the server's records.")
    ] = False,
    may_replace: ReplaceOption = False,
    passphrase_file: PassphraseOption = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Join this device to a site, and merge its gallery with the site's."""
    from fvedge.runtime.gallery import acting_as
    from fvedge.service.sync.joining import JoiningDevice, join_site
    from fvedge.service.sync.site_file import SiteFile

    site_file = SiteFile.read_file(path, read_passphrase(passphrase_file))
    device = JoiningDevice(get_data_directory(home), key_file, name, may_replace)
    with acting_as(get_command_actor()):
        _print_warnings(join_site(device, site_file, trust_server=trust_server))
    typer.echo("Joined the site. `fvedge serve` keeps this device synchronized.")
    if name:
        typer.echo("If the service is running, restart it, so that access groups use the new door name.")


@sync_app.command("now")
def synchronize_gallery(home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Exchange all pending changes with the server, and exit."""
    from fvedge.service.sync.commands import synchronize_now

    with _open_agent(home, key_file) as agent:
        _print_warnings(synchronize_now(agent))
    typer.echo("The server has every change of this device, and this device every change on the server.")


@sync_app.command("run")
def start_agent(home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Keep synchronizing, on a machine that does not run `fvedge serve`."""
    from fvedge.service.config import load_config
    from fvedge.service.sync.commands import run_agent

    printed_lines: list[str] = []

    def print_changed_status(status: "SyncStatus") -> None:
        if (lines := status.get_warnings() or ["Connected."]) != printed_lines:
            printed_lines[:] = lines
            typer.echo("\n".join(lines), err=True)

    with suppress(KeyboardInterrupt):
        run_agent(home := get_data_directory(home), load_config(home), key_file, print_changed_status)


@sync_app.command("status")
def print_status(as_json: JsonOption = False, home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Synchronize, and list each door's last contact and lag."""
    from fvedge.service.sync.commands import synchronize_now

    with _open_agent(home, key_file) as agent:
        status = synchronize_now(agent)
    if as_json:
        typer.echo(json.dumps([asdict(door) for door in status.doors]))
    for door in () if as_json else status.doors:
        last_contact = f"{datetime.fromtimestamp(door.last_contact):%Y-%m-%d %H:%M:%S}"
        typer.echo(
            f"{door.name}: {'online' if door.is_online else 'offline'}, last contact {last_contact}, lag {door.lag}"
        )
    _print_warnings(status)


@sync_app.command("log")
def print_site_log(
    since: Annotated[
        datetime | None, typer.Option("--since", metavar="DATE", help="Only events from this local date or time on.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Print the events of all doors as CSV, newest first. The reader column names the door."""
    from fvedge.runtime.gallery import mark_undelivered_grants, write_csv
    from fvedge.service.config import load_config
    from fvedge.service.sync.commands import read_events

    home = get_data_directory(home)
    events = mark_undelivered_grants(
        read_events(home, load_config(home), key_file, since.timestamp() if since else None)
    )
    if as_json:
        sys.stdout.writelines(f"{json.dumps(event.to_json())}\n" for event in events)
    else:
        write_csv(events, sys.stdout)


@sync_app.command("forget")
def forget_retired_door(name: str, home: HomeOption = None, key_file: KeyOption = None) -> None:
    """Remove a retired door from the status. This does not revoke its site key."""
    from fvedge.service.sync.commands import forget_door

    with _open_agent(home, key_file) as agent:
        forget_door(agent, name)
    typer.echo(f"Removed {name} from the list of doors.")


@contextmanager
def synchronize_around_command(home: Path, key_file: Path | None) -> Iterator[None]:
    """Synchronize before and after a command, if the device is part of a site and no agent is running.

    Args:
        home: Data directory.
        key_file: Gallery key, if it is stored outside `home`.

    Raises:
        SyncError: The command has changed the gallery, and the server has not acknowledged the change.
    """
    if not _needs_command_sync(home):
        yield
        _warn_if_agent_is_offline(home)
        return
    from fvedge.service.sync.commands import synchronize_now

    with _open_agent(home, key_file) as agent:
        try:
            synchronize_now(agent)
        except SyncError as error:
            typer.echo(f"This gallery may be out of date. {error}", err=True)
        agent.detect_local_changes()
        try:
            yield
        finally:
            try:
                if agent.detect_local_changes():
                    synchronize_now(agent)
            except SyncError as error:
                raise SyncError(
                    f"The change is saved here, but has not reached the doors; run `fvedge sync now` later. {error}"
                ) from error


def _warn_if_agent_is_offline(home: Path) -> None:
    if (home / _KEY_FILE_NAME).exists():
        from fvedge.service.sync import read_connection_error

        if error := read_connection_error(home):
            typer.echo(
                f"This device is offline: a change reaches the other doors once it reconnects. {error}", err=True
            )


def _needs_command_sync(home: Path) -> bool:
    if not (home / _KEY_FILE_NAME).exists():
        return False
    from fvedge.service.config import load_config
    from fvedge.service.sync import is_agent_running

    return not is_agent_running(home) and load_config(home).sync is not None


@contextmanager
def _open_agent(home: Path | None, key_file: Path | None) -> Iterator["SyncAgent"]:
    from fvedge.service.config import load_config
    from fvedge.service.sync.commands import open_agent

    with open_agent(home := get_data_directory(home), load_config(home), key_file) as agent:
        yield agent


def _print_warnings(status: "SyncStatus") -> None:
    for warning in status.get_warnings():
        typer.echo(warning, err=True)
