"""Blocking operations on a device that has joined a site."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from fvedge.runtime import Gallery
from fvedge.runtime.errors import ConfigurationError, InvalidInputError
from fvedge.runtime.gallery import Event, Key, is_uninitialized
from fvedge.runtime.utils.progress import create_progress_bar
from fvedge.service.config import Config, SyncConfig
from fvedge.service.sync.agent import SyncAgent
from fvedge.service.sync.events import read_site_events
from fvedge.service.sync.server import Bucket, SiteServer, connect_to_site
from fvedge.service.sync.site_key import Membership
from fvedge.service.sync.status import SyncStatus
from fvedge.service.sync.supervisor import hold_agent_lock, write_connection_error


class _Member(NamedTuple):
    gallery: Gallery
    config: SyncConfig
    membership: Membership


def get_door_name(config: Config) -> str:
    """Return `door.name`, or the host name if it is not set."""
    return config.door.name or socket.gethostname()


@contextmanager
def open_agent(home: Path, config: Config, key: Key | None) -> Iterator[SyncAgent]:
    """Open the gallery in `home`, and yield its agent.

    Args:
        home: Data directory.
        config: The configuration.
        key: Gallery key, if it is stored outside `home`.

    Raises:
        ConfigurationError: The device has not joined a site.
    """
    with _open_member(home, config, key) as member, closing(SyncAgent(home, *member, get_door_name(config))) as agent:
        yield agent


def run_agent(home: Path, config: Config, key: Key | None, report_status: Callable[[SyncStatus], None]) -> None:
    """Synchronize until the process is interrupted. `open_agent` documents the arguments."""

    def store_and_report_status(status: SyncStatus) -> None:
        write_connection_error(home, "" if status.is_connected else status.error or "")
        report_status(status)

    with open_agent(home, config, key) as agent, hold_agent_lock(home):
        asyncio.run(agent.run_forever(store_and_report_status))


def synchronize_now(agent: SyncAgent) -> SyncStatus:
    """Connect, and return once the server has acknowledged every local change. Raises `SyncError` otherwise."""

    async def connect_and_synchronize() -> SyncStatus:
        async with agent.connect_to_server() as server:
            return await synchronize_with_progress(agent, server)

    return asyncio.run(connect_and_synchronize())


async def synchronize_with_progress(agent: SyncAgent, server: SiteServer) -> SyncStatus:
    """Run `SyncAgent.synchronize_once` with a progress bar, and return the final status."""
    with create_progress_bar("Synchronizing", "record") as bar:

        def update_bar(remaining_count: int) -> None:
            bar.total = max(bar.total or 0, remaining_count)
            bar.update(bar.total - remaining_count - bar.n)

        await agent.synchronize_once(server, update_bar)
    return agent.get_status()


def read_events(home: Path, config: Config, key: Key | None, since: float | None) -> list[Event]:
    """Return the result of `read_site_events`. `open_agent` documents the other arguments."""

    async def connect_and_read(member: _Member) -> list[Event]:
        async with connect_to_site(member.config, member.membership) as server:
            return await read_site_events(server, since)

    with _open_member(home, config, key) as member:
        return asyncio.run(connect_and_read(member))


def forget_door(agent: SyncAgent, name: str) -> None:
    """Delete the heartbeats of the offline doors with this name, or raise `InvalidInputError` if there is none."""

    async def delete_heartbeats() -> None:
        async with agent.connect_to_server() as server:
            if not (doors := [door for door in agent.get_status().doors if door.name == name and not door.is_online]):
                raise InvalidInputError(f"No offline door is named {name}; see `fvedge sync status`.")
            for door in doors:
                await server.delete_key(Bucket.DOORS, door.id)

    asyncio.run(delete_heartbeats())


@contextmanager
def _open_member(home: Path, config: Config, key: Key | None) -> Iterator[_Member]:
    if not config.sync or is_uninitialized(home):
        raise ConfigurationError(f"{home} is not part of a site; run `fvedge sync init` or `fvedge sync join`.")
    with Gallery(home, key=key) as gallery:
        yield _Member(gallery, config.sync, Membership.read_file(home, gallery))
