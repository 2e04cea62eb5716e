"""Opening and creating the files in a gallery's home directory."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from fvedge.runtime.errors import CorruptDatabaseError
from fvedge.runtime.gallery.database import Database, create_database_atomically, translate_os_errors
from fvedge.runtime.gallery.encryption import KEY_BYTES, Key, is_random_key, read_key, stretch_passphrase
from fvedge.runtime.gallery.format1 import LOG_SCHEMA
from fvedge.runtime.gallery.format2 import GALLERY_SCHEMA
from fvedge.runtime.gallery.home_key import load_home_key
from fvedge.runtime.gallery.log_file import create_log_file, open_log_file
from fvedge.runtime.gallery.store import Store
from fvedge.runtime.utils.files import lock_directory

GALLERY_FILE = "gallery.db"
LOG_FILE = "log.db"


def is_uninitialized(home: Path) -> bool:
    """Return whether opening the directory `home` would create a new gallery."""
    return not (home.is_file() or (home / GALLERY_FILE).exists() or (home / LOG_FILE).exists())


def open_in_memory(model_data: bytes, preprocessing_version: int) -> tuple[Store, Database]:
    """Create an in-memory gallery under a random key.

    Args:
        model_data: Contents of the gallery's model.onnx.
        preprocessing_version: The preprocessing version of its templates.

    Returns:
        The store and the access log database.
    """
    database = Database.create(None, GALLERY_SCHEMA)
    store = Store.create(database, secrets.token_bytes(KEY_BYTES), model_data, preprocessing_version)
    return store, Database.create(None, LOG_SCHEMA)


def open_directory(
    home: Path, key: Key | None, read_initial_model: Callable[[], bytes], preprocessing_version: int
) -> tuple[Store, Database]:
    """Open and migrate the gallery in a directory, or create it if the directory is uninitialized.

    Args:
        home: The home directory.
        key: The encryption key or its file. None uses gallery.tpm, else gallery.key (generated for a new gallery).
        read_initial_model: Returns the contents of model.onnx. Called only for a new gallery.
        preprocessing_version: The preprocessing version of a new gallery.

    Returns:
        The store and the access log database.

    Raises:
        DecryptionError: The key is missing or incorrect.
        CorruptDatabaseError: gallery.db is corrupt, or is missing although log.db exists.
        StorageError: The directory is inaccessible.
    """
    gallery_path, log_path = home / GALLERY_FILE, home / LOG_FILE
    secret = None if key is None else read_key(key)
    with translate_os_errors(home):
        home.mkdir(0o700, parents=True, exist_ok=True)
        with lock_directory(home), ExitStack() as cleanup:
            is_new = not gallery_path.exists()
            if is_new and log_path.exists():
                raise CorruptDatabaseError(
                    f"{gallery_path} is missing; recover the file, or restore a backup into a new directory."
                )
            secret = secret or load_home_key(home, may_generate=is_new)
            if is_new:
                _create_gallery_file(gallery_path, secret, read_initial_model(), preprocessing_version)
                create_log_file(log_path)
            database = cleanup.enter_context(closing(Database(gallery_path)))
            store = Store(database, _derive_secret(database, secret))
            store.migrate_records()
            log_database, loss_event = open_log_file(log_path)
            cleanup.callback(log_database.close)
            if loss_event:  # A lost log must not block access, but it must be auditable.
                store.change_events.add_event(loss_event)
            cleanup.pop_all()
    return store, log_database


def _create_gallery_file(path: Path, secret: bytes, model_data: bytes, preprocessing_version: int) -> None:
    with create_database_atomically(path, GALLERY_SCHEMA) as database:
        if not is_random_key(secret):
            database.execute("CREATE TABLE key_stretching (salt BLOB NOT NULL)")
            database.execute("INSERT INTO key_stretching VALUES (?)", secrets.token_bytes(KEY_BYTES))
        Store.create(database, _derive_secret(database, secret), model_data, preprocessing_version)


def _derive_secret(database: Database, secret: bytes) -> bytes:
    """Stretch `secret` if the gallery was created with a passphrase."""
    if not database.has_table("key_stretching"):
        return secret
    return stretch_passphrase(secret, database.query_value("SELECT CAST(salt AS BLOB) FROM key_stretching") or b"")
