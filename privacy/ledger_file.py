"""Storage of the ledger: one encrypted, authenticated document in `ledger.sqlite`, with its key in `ledger.key`.

Each file shows that the other must exist, so losing or emptying either blocks sharing and does not reset any budget.
The container is SQLite so that a program that reads format 1 rejects the file by its version.
"""

import json
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fvedge.runtime.errors import CorruptDatabaseError, StorageError
from fvedge.runtime.gallery import Cipher
from fvedge.runtime.utils.files import lock_directory, sync_directory, write_atomically

FORMAT_VERSION = 2
_KEY_BYTES = 32
_LOCK_TIMEOUT_S = 30
_ENCRYPTION_CONTEXT = "ledger"


@dataclass
class LedgerDocument:
    """The contents of the ledger.

    Attributes:
        releases: (subject, true epsilon, ISO 8601 time, recipient) of each release, oldest first.
        limits: The epsilon limit of each subject that has one.
    """

    releases: list[tuple[str, float, str, str]] = field(default_factory=list)
    limits: dict[str, float] = field(default_factory=dict)


def is_ledger_created(path: Path) -> bool:
    """Return whether the database at `path`, or its key, exists."""
    return path.exists() or _get_key_path(path).exists()


@contextmanager
def open_document(path: Path) -> Iterator[LedgerDocument]:
    """Yield the document under an exclusive lock, and store its changes durably if the block succeeds.

    Args:
        path: The database. It is created if there is no ledger yet, and migrated if it has format 1.

    Raises:
        CorruptDatabaseError: The database or its key is missing, empty or modified.
        StorageError: The files are inaccessible, or have a newer format.
    """
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock_directory(path.parent):
            if not is_ledger_created(path):
                _create_pending_key(path)
                path.touch(0o600)
            if not path.exists():
                raise _create_corruption_error(path, "the file is missing")
            with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, isolation_level=None)) as connection:
                # A power failure must not roll back the record of a delivered image.
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute("PRAGMA secure_delete = ON")
                _upgrade_database(connection, path)
                cipher = _load_cipher(path)
                plaintext = _read_plaintext(connection, cipher, path)
                contents = json.loads(plaintext)
                document = LedgerDocument(contents["releases"], contents["limits"])
                yield document
                if (new_plaintext := _serialize_document(document)) != plaintext:
                    ciphertext = cipher.encrypt(new_plaintext, _ENCRYPTION_CONTEXT)
                    connection.execute("UPDATE document SET ciphertext = ?", (ciphertext,))
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"Cannot use the ledger {path} ({error}); repair or restore it.") from error


def _upgrade_database(connection: sqlite3.Connection, path: Path) -> None:
    """Initialize a new database or migrate format 1. The key is pending until that commits, so a crash is resumable."""
    key_path, pending_key_path = _get_key_path(path), _get_pending_key_path(path)
    connection.execute("BEGIN IMMEDIATE")
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise StorageError(f"{path} has format version {version}, expected at most {FORMAT_VERSION}; upgrade fvedge.")
    if version < FORMAT_VERSION:
        document = LedgerDocument()
        if version == 1:
            document = _remove_format_1_tables(connection)
            if not key_path.exists():
                _create_pending_key(path)
        elif key_path.exists() or not pending_key_path.exists():
            raise _create_corruption_error(path, "the file is empty")
        ciphertext = _load_cipher(path).encrypt(_serialize_document(document), _ENCRYPTION_CONTEXT)
        connection.execute("CREATE TABLE document (ciphertext BLOB NOT NULL)")
        connection.execute("INSERT INTO document VALUES (?)", (ciphertext,))
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    connection.execute("COMMIT")
    is_key_pending = pending_key_path.exists() and not key_path.exists()
    if version == 1 or is_key_pending:
        connection.execute("VACUUM")  # Free pages of format 1 may contain names.
    if is_key_pending:
        pending_key_path.replace(key_path)
        sync_directory(path.parent)


def _remove_format_1_tables(connection: sqlite3.Connection) -> LedgerDocument:
    releases = connection.execute("SELECT subject, epsilon, time, recipient FROM releases ORDER BY rowid").fetchall()
    limits = dict(connection.execute("SELECT subject, epsilon FROM limits").fetchall())
    connection.execute("DROP TABLE releases")
    connection.execute("DROP TABLE limits")
    return LedgerDocument(releases, limits)


def _read_plaintext(connection: sqlite3.Connection, cipher: Cipher, path: Path) -> bytes:
    (ciphertext,) = connection.execute("SELECT (SELECT ciphertext FROM document)").fetchone()
    try:
        return cipher.decrypt(ciphertext, _ENCRYPTION_CONTEXT)
    except CorruptDatabaseError:
        raise _create_corruption_error(path, "it was modified, or its key is incorrect") from None


def _serialize_document(document: LedgerDocument) -> bytes:
    return json.dumps({"releases": document.releases, "limits": document.limits}).encode()


def _load_cipher(path: Path) -> Cipher:
    for key_path in (_get_key_path(path), _get_pending_key_path(path)):
        if key_path.exists():
            return Cipher(key_path.read_bytes().strip(), _ENCRYPTION_CONTEXT.encode(), path.name)
    raise _create_corruption_error(path, "its key is missing")


def _create_pending_key(path: Path) -> None:
    write_atomically(_get_pending_key_path(path), secrets.token_hex(_KEY_BYTES).encode(), 0o600)


def _get_key_path(path: Path) -> Path:
    return path.with_suffix(".key")


def _get_pending_key_path(path: Path) -> Path:
    return path.with_suffix(".key.pending")


def _create_corruption_error(path: Path, cause: str) -> CorruptDatabaseError:
    return CorruptDatabaseError(
        f"Cannot use the ledger {path} ({cause}), so sharing is blocked; restore it and {_get_key_path(path).name} "
        "from a backup. Deleting both files starts a new ledger, and discards every limit and spent budget."
    )
