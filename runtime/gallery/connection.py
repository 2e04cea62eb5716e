"""SQLite connections that a forked child releases without affecting its parent.

SQLite shares its record of a file's locks among the connections of a process, and a child inherits that record but not
the locks. Unless the child closes every inherited connection, a new one takes no lock either, and reads stale data.
"""

import ctypes
import os
import sqlite3
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from fvedge.runtime.errors import StorageError

_FORK_TIMEOUT_S = 5.0

_registry_lock = threading.RLock()
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_suspended_connections: list["Connection"] = []
_unusable_file_ids: set[tuple[int, int] | None] = set()


def get_file_id(path: Path | str) -> tuple[int, int] | None:
    """Return the device and inode numbers of a file, or None if it is inaccessible."""
    try:
        status = os.stat(path)  # noqa: PTH116 - faster, on the hot path
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Connection:
    """A handle that `fork` waits for, and that the child closes.

    Attributes:
        handle: The sqlite3 connection. It exists after `open`.
        lock: Must be held for each call on `handle`, and for the whole of a write transaction.
        file_id: The `get_file_id` of the open file, or None for memory.
        is_writing: Whether a write transaction is open. The caller maintains it.
    """

    handle: sqlite3.Connection

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.file_id: tuple[int, int] | None = None
        self.is_writing = False
        with _registry_lock:
            _connections.add(self)

    def open(self, path: Path | None, uri_parameters: str, timeout_s: float) -> None:
        """Open a file, or an in-memory database if `path` is None. An earlier handle is closed.

        Args:
            path: An absolute path.
            uri_parameters: The query string of the SQLite URI.
            timeout_s: Maximum wait for another connection's lock.

        Raises:
            StorageError: This process was forked during a write transaction on the file.
            sqlite3.Error: The file cannot be opened.
        """
        file_id = get_file_id(path) if path else None
        if file_id and file_id in _unusable_file_ids:
            raise StorageError(f"This process was forked during a write to {path}; use the 'spawn' start method.")
        uri = f"{path.as_uri()}?{uri_parameters}" if path else ":memory:"
        with self.lock:
            handle = sqlite3.connect(uri, timeout=timeout_s, isolation_level=None, check_same_thread=False, uri=True)
            self.close()
            self.handle, self.file_id = handle, file_id

    def close(self) -> None:
        """Close the handle, if there is one."""
        with self.lock:
            if hasattr(self, "handle"):
                self.handle.close()


def _suspend_connections() -> None:
    _registry_lock.acquire()
    deadline = time.monotonic() + _FORK_TIMEOUT_S
    for connection in list(_connections):
        if connection.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _suspended_connections.append(connection)


def _resume_connections() -> None:
    while _suspended_connections:
        _suspended_connections.pop().lock.release()
    _registry_lock.release()


def _release_inherited_connections() -> None:
    for connection in list(_connections):
        if connection in _suspended_connections and not connection.is_writing:
            _close_without_checkpoint(connection)
        else:  # Closing would roll back in the parent's shared memory, so the handle must never be finalized.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(connection, "handle", None)))
            _unusable_file_ids.add(connection.file_id)
    _connections.clear()
    _resume_connections()


def _close_without_checkpoint(connection: Connection) -> None:
    """Before Python 3.12, SQLite checkpoints on close, but only if no other process has the file open."""
    with suppress(AttributeError, sqlite3.ProgrammingError):
        connection.handle.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    connection.close()


os.register_at_fork(
    before=_suspend_connections, after_in_parent=_resume_connections, after_in_child=_release_inherited_connections
)
