"""Opening log.db, and replacing it when it is missing or corrupt."""

import logging
import os
import tempfile
from pathlib import Path

from fvedge.runtime.errors import CorruptDatabaseError
from fvedge.runtime.gallery.database import Database, create_database_atomically, translate_os_errors
from fvedge.runtime.gallery.event import Event
from fvedge.runtime.gallery.format1 import LOG_SCHEMA
from fvedge.runtime.utils.files import lock_directory

_TIMEOUT_S = 0.5

_logger = logging.getLogger(__name__)


def create_log_file(path: Path) -> None:
    """Create an empty log at `path`. The caller holds the directory lock."""
    with create_database_atomically(path, LOG_SCHEMA):
        pass


def open_log_file(path: Path) -> tuple[Database, Event | None]:
    """Open a log, after replacing it if it is missing or corrupt. The caller holds the directory lock.

    Args:
        path: The path of log.db.

    Returns:
        The database, and the "log_lost" event to record if the file was replaced.
    """
    if path.exists():
        try:
            return _open_intact_log(path), None
        except CorruptDatabaseError:
            pass
    event = _replace_log_file(path)
    return _open_intact_log(path), event


def reopen_log_file(database: Database, path: Path) -> Event | None:
    """Reconnect after a log was found to be corrupt, or was moved while it was open.

    Args:
        database: The open log.
        path: The path of log.db.

    Returns:
        The "log_lost" event to record, or None if another process has already replaced the file.
    """
    with translate_os_errors(path), lock_directory(path.parent):
        event = None if database.is_moved() and path.exists() else _replace_log_file(path)
        database.reconnect()
    return event


def _open_intact_log(path: Path) -> Database:
    """Check only the header and the newest row, because a full check takes seconds."""
    database = Database(path, timeout_s=_TIMEOUT_S)
    try:
        database.check_format(latest_version=2**32)  # The version of gallery.db determines the format of both files.
        database.execute("SELECT time, person, sealed FROM events ORDER BY time DESC LIMIT 1")
    except BaseException:
        database.close()
        raise
    return database


def _replace_log_file(path: Path) -> Event:
    cause = "was missing"
    if path.exists():
        descriptor, new_name = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.corrupt-")
        os.close(descriptor)
        if (wal_path := Path(f"{path}-wal")).exists():
            wal_path.replace(f"{new_name}-wal")
        cause = f"was corrupt, and was renamed to {path.replace(new_name).name}"
    _logger.warning("%s %s; the log no longer contains the earlier access events.", path, cause)
    create_log_file(path)
    return Event("log_lost", detail=f"Earlier access events are missing: {path.name} {cause}.")
