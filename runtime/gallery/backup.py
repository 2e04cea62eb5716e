"""Backup files: a gallery database encrypted under a passphrase, followed by an authenticating trailer.

The trailer is the scrypt salt, the HMAC-SHA256 of the database bytes, a magic string and a version. The second
half of the salt is a MAC of the first under the gallery's key, by which a gallery recognizes its own backups.
"""

import hmac
import logging
import math
import os
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from fvedge.runtime.errors import ConflictError, DecryptionError, InvalidInputError, StorageError
from fvedge.runtime.gallery.database import Database
from fvedge.runtime.gallery.encryption import KEY_BYTES, stretch_passphrase
from fvedge.runtime.gallery.event import Event
from fvedge.runtime.gallery.event_log import EventLog
from fvedge.runtime.gallery.format1 import GALLERY_SCHEMA
from fvedge.runtime.gallery.snapshot import SnapshotWriter
from fvedge.runtime.gallery.store import Store
from fvedge.runtime.utils.files import generate_temporary_path, open_atomically

MIN_PASSPHRASE_LENGTH = 8
_MAGIC = b"fvedge backup "
_VERSION = b"01"
_SALT_BYTES = 16
_MAC_BYTES = 32
_TRAILER_BYTES = _SALT_BYTES + _MAC_BYTES + len(_MAGIC + _VERSION)
_BLOCK_BYTES = 1 << 20

_logger = logging.getLogger(__name__)


def write_backup(store: Store, log: EventLog, path: Path, passphrase: str, *, force: bool = False) -> None:
    """Write a backup file atomically, and log that. For a gallery on disk, it does not block other threads.

    Args:
        store: The gallery to copy.
        log: Its event log.
        path: The output file. An earlier backup of this gallery is replaced.
        passphrase: At least `MIN_PASSPHRASE_LENGTH` characters.
        force: Also replace a backup of another gallery.

    Raises:
        InvalidInputError: The passphrase is too short.
        ConflictError: `path` is not a backup, or is another gallery's and `force` is false.
    """
    if len(passphrase) < MIN_PASSPHRASE_LENGTH:
        raise InvalidInputError(f"passphrase is too short; use at least {MIN_PASSPHRASE_LENGTH} characters.")
    store.database.check_open()
    _check_replaceable(store, log, path, passphrase, force)
    salt = _extend_salt(store, os.urandom(_SALT_BYTES // 2))
    secret, mac_key = _derive_keys(passphrase, salt)
    with open_atomically(path, 0o600) as output_file, _create_scratch_database(path) as (database, scratch_file):
        writer = SnapshotWriter(database, secret)
        with store.database.open_second_connection() as source:
            writer.copy_gallery(source, store.cipher)
        writer.copy_events(log.events())
        byte_count = os.fstat(scratch_file.fileno()).st_size
        trailer = salt + _compute_file_mac(scratch_file, byte_count, mac_key) + _MAGIC + _VERSION
        _move_contents(scratch_file, output_file, byte_count)
        output_file.seek(byte_count)
        output_file.write(trailer)
        _check_replaceable(store, log, path, passphrase, force)  # Another device may have written it meanwhile.
    try:
        log.record(Event("backed_up"))
    except StorageError as error:
        _logger.warning("The backup is complete, but was not logged: %s", error)


def open_backup(path: Path, passphrase: str) -> Store:
    """Authenticate an entire backup file, then open it.

    Args:
        path: The backup file.
        passphrase: The passphrase that it was written with.

    Returns:
        A read-only store.

    Raises:
        InvalidInputError: The file is truncated, is not a backup, or has an unsupported version.
        DecryptionError: The passphrase is incorrect, or the file is corrupt.
    """
    trailer = _read_trailer(path)
    if not trailer:
        raise InvalidInputError(f"{path} is truncated or is not an fvedge backup; copy it again, or check the path.")
    if not trailer.endswith(_VERSION):
        raise InvalidInputError(f"{path} was written by a later release; upgrade fvedge.")
    secret, mac_key = _derive_keys(passphrase, trailer[:_SALT_BYTES])
    with path.open("rb") as file:
        mac = _compute_file_mac(file, path.stat().st_size - _TRAILER_BYTES, mac_key)
    if not hmac.compare_digest(mac, trailer[_SALT_BYTES : _SALT_BYTES + _MAC_BYTES]):
        raise DecryptionError(
            f"The passphrase is incorrect, or {path} is corrupt; check the passphrase, then the file."
        )
    return Store(Database(path, read_only=True), secret)


def _check_replaceable(store: Store, log: EventLog, path: Path, passphrase: str, force: bool) -> None:
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    if not (trailer := path.is_file() and _read_trailer(path)):
        raise ConflictError(f"{path} exists and is not a backup; use another path.")
    is_own_backup = trailer.startswith(_extend_salt(store, trailer[: _SALT_BYTES // 2]))
    if not (force or is_own_backup or _is_history_of(log, path, passphrase)):
        raise ConflictError(
            f"{path} is a backup of another gallery; check --home, use another path, or replace it with --force."
        )


def _extend_salt(store: Store, nonce: bytes) -> bytes:
    return (nonce + store.cipher.compute_mac(f"backup {nonce.hex()}"))[:_SALT_BYTES]


def _is_history_of(log: EventLog, path: Path, passphrase: str) -> bool:
    """Return whether `log` has a backup's newest event: the gallery wrote it in format 1, or was restored from it."""
    try:
        source = open_backup(path, passphrase)
    except (DecryptionError, InvalidInputError):
        return False
    with closing(source.database):
        event = next(source.change_events.read_events(), None)
    return event is not None and event in log.events(100, before=math.nextafter(event.time, math.inf))


@contextmanager
def _create_scratch_database(path: Path) -> Iterator[tuple[Database, BinaryIO]]:
    """Yield a database beside `path`, and its file. The file is unlinked, so that a killed process leaves nothing."""
    scratch_path = generate_temporary_path(path)
    with ExitStack() as cleanup:
        try:
            database = cleanup.enter_context(closing(Database.create(scratch_path, GALLERY_SCHEMA)))
            file = cleanup.enter_context(scratch_path.open("r+b", buffering=0))
        finally:
            scratch_path.unlink(missing_ok=True)
        database.name = str(path)
        yield database, file


def _move_contents(source: BinaryIO, target: BinaryIO, byte_count: int) -> None:
    """Copy the last block first and truncate `source`, so that the disk needs space for one copy only."""
    for offset in reversed(range(0, byte_count, _BLOCK_BYTES)):
        source.seek(offset)
        target.seek(offset)
        target.write(source.read())
        target.flush()
        source.truncate(offset)
        os.fsync(target.fileno())  # One large sync at the end would delay the sync of a decision.


def _read_trailer(path: Path) -> bytes | None:
    """Return the trailer, or None if the magic string is absent."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TRAILER_BYTES, 0))
        trailer = file.read(_TRAILER_BYTES)
    return trailer if trailer[_SALT_BYTES + _MAC_BYTES : -len(_VERSION)] == _MAGIC else None


def _derive_keys(passphrase: str, salt: bytes) -> tuple[bytes, bytes]:
    """Return the database secret and the trailer's MAC key."""
    encoded_passphrase = unicodedata.normalize("NFKC", passphrase).encode(errors="surrogatepass")
    key_material = stretch_passphrase(encoded_passphrase, salt)
    return key_material[:KEY_BYTES], key_material[KEY_BYTES:]


def _compute_file_mac(file: BinaryIO, byte_count: int, key: bytes) -> bytes:
    mac = hmac.new(key, digestmod="sha256")
    while block := file.read(min(byte_count - file.tell(), _BLOCK_BYTES)):
        mac.update(block)
    return mac.digest()
