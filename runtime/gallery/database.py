"""A SQLite connection with durable commits, secure deletion and typed errors."""

import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from fvedge.runtime.errors import CorruptDatabaseError, DatabaseBusyError, StorageError
from fvedge.runtime.gallery.connection import Connection, get_file_id
from fvedge.runtime.gallery.format1 import APPLICATION_ID, FORMAT_VERSION
from fvedge.runtime.utils.files import sync_directory
from fvedge.runtime.utils.locks import ProcessBoundLock

DEFAULT_TIMEOUT_S = 30.0
_PRAGMAS = ("synchronous = FULL", "secure_delete = ON", "journal_size_limit = 4194304")
_IO_ERROR_KEYWORDS = ("full", "I/O", "readonly", "unable to open")
_CORRUPTION_PATTERN = re.compile(
    "malformed|not a database|unsupported file format|no such (table|column|index)|has no column|Could not decode"
)
_RETRY_INTERVAL_S = 0.01


def create_corruption_error(database_name: str) -> CorruptDatabaseError:
    """Return the error for a failed integrity check of the named database."""
    return CorruptDatabaseError(f"{database_name} is corrupt or was modified; restore a backup into a new directory.")


@contextmanager
def translate_os_errors(path: object) -> Iterator[None]:
    """Raise an `OSError` of the block as a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot access {path} ({error.strerror}); check the path, its permissions and the free space."
        ) from error


class Database:
    """A thread-safe connection to one SQLite file.

    Every method raises `StorageError`, or its subclass `DatabaseBusyError` or `CorruptDatabaseError`, in place of
    `sqlite3.Error`.

    Args:
        path: An existing database file, or None for an in-memory database.
        read_only: Open the file as immutable.
        timeout_s: Maximum wait for another process's lock.

    Attributes:
        name: Identifies the database in error messages.
        path: The absolute path of the file, or None.
        read_only: Whether the file is open as immutable.
        lock: Reentrant lock that serializes all use of the connection.
    """

    def __init__(self, path: Path | None, *, read_only: bool = False, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        self.name = str(path or "The in-memory gallery")
        self.lock = ProcessBoundLock()
        self.read_only = read_only
        self.path = path and path.absolute()
        self._timeout_s = timeout_s
        self._connection = Connection()
        self._is_closed = False
        self._lacks_wal_index = False
        self._connection_count = 0
        self.reconnect()

    @classmethod
    def create(cls, path: Path | None, schema: str) -> "Database":
        """Create a database with file mode 0600 and no on-disk journal.

        Args:
            path: A temporary path that the caller renames when the contents are complete, or None for memory.
            schema: SQL statements, separated by semicolons. The format is 1 unless they set `PRAGMA user_version`.

        Returns:
            The open database.
        """
        if path:
            path.touch(0o600)
        database = cls(path)
        database.execute("PRAGMA journal_mode = MEMORY")
        with database.transaction(write=True):
            database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for statement in schema.split(";"):
                database.execute(statement)
        return database

    def reconnect(self) -> None:
        """Open the file that is now at `path`. On a full disk, the connection is read-only until the next write."""
        with self.lock:
            try:
                self._connect("immutable=1" if self.read_only else "mode=rw")
                self._lacks_wal_index = False
            except StorageError as error:
                if "I/O" not in str(error.__cause__):
                    raise
                # There is no space for the -shm file. SQLite then builds the index of the write-ahead log in memory.
                self._connection.close()
                self._connect("mode=ro&readonly_shm=1")
                self._lacks_wal_index = True

    @contextmanager
    def open_second_connection(self, timeout_s: float = DEFAULT_TIMEOUT_S) -> Iterator["Database"]:
        """Yield another connection to the file, which does not share `lock`. An in-memory database yields itself."""
        self.check_open()
        if self.path is None:
            yield self
            return
        self.check_not_moved()
        if self._lacks_wal_index:  # The connections of a process share one index.
            self.reconnect()
        with closing(Database(self.path, read_only=self.read_only, timeout_s=timeout_s)) as database:
            yield database

    def check_open(self) -> None:
        """Raise `StorageError` if the database is closed, or was inherited through `fork`. It does not block."""
        self.lock.check_process()
        if self._is_closed:
            raise StorageError("The gallery is closed; open it again.")

    def is_moved(self) -> bool:
        """Return whether the open file is no longer at `path`."""
        return self.path is not None and get_file_id(self.path) != self._connection.file_id

    def check_not_moved(self) -> None:
        """Raise `StorageError` if `is_moved` returns True."""
        if self.is_moved():
            raise StorageError(f"{self.name} was moved or replaced while it was open; restart this program.")

    def check_format(self, latest_version: int = FORMAT_VERSION) -> int:
        """Verify the application id and the format version.

        Args:
            latest_version: The highest format version that the caller can read.

        Returns:
            The format version of the file.

        Raises:
            CorruptDatabaseError: The file is not an fvedge database.
            StorageError: The format version is unsupported.
        """
        if self.query_value("PRAGMA application_id") != APPLICATION_ID:
            raise create_corruption_error(self.name)
        if not 1 <= (version := int(self.query_value("PRAGMA user_version"))) <= latest_version:
            raise StorageError(f"{self.name} has format version {version}, expected {latest_version}; upgrade fvedge.")
        return version

    def execute(self, sql: str, *parameters: object) -> list[Any]:
        """Execute one statement with positional parameters, and return all result rows."""
        with self.lock, self._connection.lock:
            try:
                return self._connection.handle.execute(sql, parameters).fetchall()
            except (sqlite3.Error, UnicodeDecodeError) as error:
                raise self._translate_error(error) from error

    def query_value(self, sql: str, *parameters: object) -> Any:
        """Execute a query, and return the first column of the first row, or None if there is no row."""
        rows = self.execute(sql, *parameters)
        return rows[0][0] if rows else None

    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists."""
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def get_data_version(self) -> int:
        """Return a counter that changes whenever another connection commits.

        Raises:
            StorageError: The file was moved, replaced or deleted. The connection would keep reading the old inode,
                and miss every later removal.
        """
        self.check_not_moved()
        return int(self.query_value("PRAGMA data_version")) + (self._connection_count << 32)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        """Hold `lock` and run the block in a transaction, which an exception rolls back.

        Args:
            write: Acquire SQLite's write lock at the start. Within another write transaction, join that one.
        """
        with self.lock, self._connection.lock if write else nullcontext():
            self.check_open()
            if self._connection.is_writing:
                yield
                return
            if write and self._lacks_wal_index:
                self.reconnect()
            self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            self._connection.is_writing = write
            try:
                yield
                self.execute("COMMIT")
            finally:
                self._connection.is_writing = False
                if not self.lock.is_inherited and self._connection.handle.in_transaction:
                    self.execute("ROLLBACK")

    @contextmanager
    def disable_busy_timeout(self) -> Iterator[None]:
        """Hold `lock`, and raise `DatabaseBusyError` in the block instead of waiting for another connection."""
        with self.lock:
            if self._lacks_wal_index and not self._is_closed:
                self.reconnect()
            self.execute("PRAGMA busy_timeout = 0")
            try:
                yield
            finally:
                self.execute(f"PRAGMA busy_timeout = {1000 * self._timeout_s:.0f}")

    def truncate_wal(self) -> bool:
        """Checkpoint and truncate the write-ahead log, which still contains deleted rows.

        Returns:
            False if a reader blocked the checkpoint until the timeout.
        """
        return self._retry_until_timeout(lambda: not self.query_value("PRAGMA wal_checkpoint(TRUNCATE)"))

    def wait_for_writers(self) -> None:
        """Wait until no other connection has a write transaction.

        Raises:
            DatabaseBusyError: The timeout expired.
        """

        def is_writable() -> bool:
            with suppress(DatabaseBusyError), self.transaction(write=True):
                return True
            return False

        if not self._retry_until_timeout(is_writable):
            raise self._create_busy_error()

    def close(self) -> None:
        """Close the connection. In a forked child, it does nothing."""
        if not self.lock.is_inherited:
            with self.lock:
                self._is_closed = True
                self._connection.close()

    def _connect(self, uri_parameters: str) -> None:
        try:
            self._connection.open(self.path, uri_parameters, self._timeout_s)
        except sqlite3.Error as error:
            raise self._translate_error(error) from error
        self._connection_count += 1
        try:
            for pragma in _PRAGMAS:
                self.execute(f"PRAGMA {pragma}")
        except CorruptDatabaseError:
            self._connection.close()
            raise

    def _retry_until_timeout(self, operation: Callable[[], bool]) -> bool:
        """Poll `operation`. SQLite's busy handler would wait with `lock` held, and so block recognition."""
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            with self.disable_busy_timeout():
                if operation():
                    return True
            time.sleep(_RETRY_INTERVAL_S)
        return False

    def _create_busy_error(self) -> DatabaseBusyError:
        return DatabaseBusyError(
            f"{self.name} is locked by another process (timeout {self._timeout_s:g} s); retry when that has finished."
        )

    def _translate_error(self, error: Exception) -> StorageError:
        message = str(error)  # sqlite3.Error has no error code before Python 3.11.
        if "closed database" in message:
            return StorageError("The gallery is closed; open it again.")
        if "is locked" in message:
            return self._create_busy_error()
        if isinstance(error, UnicodeDecodeError) or _CORRUPTION_PATTERN.search(message):
            return create_corruption_error(self.name)
        if any(keyword in message for keyword in _IO_ERROR_KEYWORDS):
            return StorageError(f"Cannot access {self.name} ({message}); check the free space and the permissions.")
        return StorageError(f"SQLite failed on {self.name} ({message}); retry, and report the error if it persists.")


@contextmanager
def create_database_atomically(path: Path, schema: str) -> Iterator[Database]:
    """Build a database under a temporary name, so that an empty file at `path` always indicates corruption.

    Args:
        path: The final path. The caller holds the lock of its directory.
        schema: SQL statements, separated by semicolons.

    Yields:
        The database, which is closed and renamed after the block.
    """
    temporary_path = path.with_suffix(".new")
    for stale_path in (temporary_path, *path.parent.glob(f"{path.name}-*")):
        stale_path.unlink(missing_ok=True)
    with closing(Database.create(temporary_path, schema)) as database:
        yield database
        database.execute("PRAGMA journal_mode = WAL")
    temporary_path.replace(path)
    sync_directory(path.parent)
