"""Creating a site, and joining a device to it."""

import asyncio
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fvedge.runtime import Gallery
from fvedge.runtime.errors import ConfigurationError, ConflictError, SyncError, require_extra
from fvedge.runtime.gallery import Event, Key
from fvedge.runtime.utils.files import write_atomically
from fvedge.service.config import CONFIG_FILE_NAME, load_config, parse_config
from fvedge.service.sync.agent import SyncAgent
from fvedge.service.sync.commands import get_door_name, synchronize_with_progress
from fvedge.service.sync.server import SiteServer
from fvedge.service.sync.site_file import SiteFile, check_new_site_file
from fvedge.service.sync.site_key import KEY_FILE_NAME, Membership
from fvedge.service.sync.status import SyncStatus

with require_extra("sync", "Sync"):
    import tomlkit

CA_FILE_NAME = "sync-ca.pem"
MAX_DIGEST_AGE_S = 3600  # for which the digest in a site file proves that the server's records are current
VERIFICATION_TIMEOUT_S = 15.0

_VERIFICATION_INTERVAL_S = 0.2


@dataclass(frozen=True)
class JoiningDevice:
    """The device that creates or joins a site.

    Attributes:
        home: Data directory. The gallery is created if there is none.
        key: Gallery key, if it is stored outside `home`.
        name: The value for `door.name`, or None to keep it.
        may_replace: Whether the device may leave another site.
    """

    home: Path
    key: Key | None = None
    name: str | None = None
    may_replace: bool = False


def create_site(device: JoiningDevice, site_file: SiteFile, path: Path, passphrase: str) -> SyncStatus:
    """Create a site's buckets, publish the device's gallery, and write the site file.

    Args:
        device: The first device.
        site_file: The new site key, and the servers' settings.
        path: The site file to create.
        passphrase: Encrypts it.

    Returns:
        The final status.

    Raises:
        InvalidInputError: `path` exists, or the passphrase is too short.
        FvedgeError: As for `join_site`.
    """
    check_new_site_file(path, passphrase)

    async def publish_gallery(pending: _PendingMembership) -> SyncStatus:
        async with pending.agent.connect_to_server() as server:
            site_file.write_file(path, passphrase)  # first, so that an interruption leaves a site that others can join
            pending.write_files()
            status = await synchronize_with_progress(pending.agent, server)
        replace(site_file, digest=pending.agent.site.digest, time=time.time()).write_file(path, passphrase)
        return status

    with _prepare_membership(device, site_file) as pending:
        return asyncio.run(publish_gallery(pending))


def join_site(device: JoiningDevice, site_file: SiteFile, *, trust_server: bool = False) -> SyncStatus:
    """Verify that the server's records are current, configure the device, and merge its gallery with them.

    Args:
        device: The device.
        site_file: The site's file.
        trust_server: Skip the verification, which needs a running door or a recent site file.

    Returns:
        The final status.

    Raises:
        SyncError: The server is unreachable, or the verification fails. The device is then unchanged.
        ConflictError: The device belongs to a site, and `may_replace` is false.
        ConfigurationError: A setting is invalid, or another user owns the data directory.
    """

    async def merge_gallery(pending: _PendingMembership) -> SyncStatus:
        async with pending.agent.connect_to_server() as server:
            if not trust_server:
                await _verify_records(pending.agent, server, site_file)
            pending.write_files()
            return await synchronize_with_progress(pending.agent, server)

    with _prepare_membership(device, site_file) as pending:
        return asyncio.run(merge_gallery(pending))


@dataclass(frozen=True)
class _PendingMembership:
    """An agent for a device whose files do not yet mention the site."""

    agent: SyncAgent
    home: Path
    gallery: Gallery
    membership: Membership
    files: dict[str, bytes]

    def write_files(self) -> None:
        """Write the files before the first record is imported, so that the device receives every later removal."""
        self.agent.events.skip_existing_events()
        for name, content in self.files.items():
            write_atomically(self.home / name, content, 0o600)
        self.membership.write_file(self.home, self.gallery)  # last, because a running service then reloads the rest
        self.gallery.log.record(Event("configured", detail="sync", new_value=self.membership.create_cipher().site_id))


@contextmanager
def _prepare_membership(device: JoiningDevice, site_file: SiteFile) -> Iterator[_PendingMembership]:
    home = device.home
    if home.exists() and home.stat().st_uid != os.geteuid():
        raise ConfigurationError(
            f"{home} belongs to {home.owner()}, who could not read the new files; run as that user."
        )
    if (home / KEY_FILE_NAME).exists() and not device.may_replace:
        raise ConflictError(f"{home} is already part of a site; run `fvedge sync now`, or pass --replace.")
    files = {CA_FILE_NAME: site_file.ca_certificates.encode()} if site_file.ca_certificates else {}
    files[CONFIG_FILE_NAME] = _update_config_text(device, site_file).encode()
    membership = Membership(site_file.secret, site_file.replica_count)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, CA_FILE_NAME).write_text(site_file.ca_certificates or "")
        parse_config(files[CONFIG_FILE_NAME], home / CONFIG_FILE_NAME)  # An error names the real file.
        config = parse_config(files[CONFIG_FILE_NAME], Path(directory, CONFIG_FILE_NAME))
        assert config.sync
        with (
            Gallery(home, key=device.key) as gallery,
            closing(SyncAgent(home, gallery, config.sync, membership, get_door_name(config))) as agent,
        ):
            yield _PendingMembership(agent, home, gallery, membership, files)


def _update_config_text(device: JoiningDevice, site_file: SiteFile) -> str:
    """Return the device's configuration file with a new `[sync]` section. Its comments are kept."""
    load_config(device.home)
    path = device.home / CONFIG_FILE_NAME
    document = tomlkit.parse(path.read_text("utf-8-sig") if path.exists() else "")
    if device.name is not None:
        document.setdefault("door", {})["name"] = device.name
    settings = {
        "servers": site_file.servers,
        "username": site_file.username,
        "password": site_file.password,
        "ca_file": site_file.ca_certificates and CA_FILE_NAME,
    }
    document["sync"] = {key: value for key, value in settings.items() if value is not None}
    return tomlkit.dumps(document)


async def _verify_records(agent: SyncAgent, server: SiteServer, site_file: SiteFile) -> None:
    """A new device has no tombstones, so it could not tell an old copy of the records from the current one."""
    if 0 <= time.time() - site_file.time < MAX_DIGEST_AGE_S and site_file.digest == agent.site.digest:
        return
    deadline, has_answer = time.monotonic() + VERIFICATION_TIMEOUT_S, False
    while True:
        own_digests = [agent.site.digest]
        digest = await server.request_digest()
        agent.receive_records()
        if digest in (*own_digests, agent.site.digest):
            return
        has_answer |= digest is not None
        if time.monotonic() > deadline:
            break
        await asyncio.sleep(_VERIFICATION_INTERVAL_S)
    if has_answer:
        raise SyncError("The server's records differ from those of a running door; check the server, and retry.")
    raise SyncError(
        "No running door confirmed that the server's records are current, so a removed person could be among them; "
        "start `fvedge serve` or `fvedge sync run` on a device of the site, or pass --trust-server."
    )
