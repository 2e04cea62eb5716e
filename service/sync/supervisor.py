"""Runs the sync agent as a child process, so that a merge holds none of the locks that a decision needs."""

import fcntl
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from fvedge.runtime.errors import FvedgeError, require_extra
from fvedge.runtime.gallery import GalleryStorage, Key
from fvedge.service.config import Config, load_config
from fvedge.service.sync.site_key import KEY_FILE_NAME, Membership
from fvedge.service.sync.status import SyncStatus

LOCK_FILE_NAME = "sync.lock"

# The empty entry of the module path is the working directory, from which nothing must be imported.
_AGENT_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); from fvedge.service.sync.process import main; main()"
)
_MISSING_SECTION_MESSAGE = f"There is no [sync] section; restore it, or delete {KEY_FILE_NAME} to leave the site."
_JOIN_POLL_INTERVAL_S = 1.0
_RESTART_DELAY_S = 2.0
_MAX_REPORT_AGE_S = 120.0

_logger = logging.getLogger(__name__)


@contextmanager
def hold_agent_lock(home: Path) -> Iterator[None]:
    """Wait until no other agent runs in `home`, and exclude others during the block."""
    with (home / LOCK_FILE_NAME).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_agent_running(home: Path) -> bool:
    """Return whether a process holds `hold_agent_lock`."""
    try:
        with suppress(FileNotFoundError), (home / LOCK_FILE_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def write_connection_error(home: Path, error: str) -> None:
    """Store why the agent that holds the lock is offline, or an empty `error` if it is connected."""
    with suppress(OSError):  # a full disk must not stop the synchronization
        if read_connection_error(home) != error:
            (home / LOCK_FILE_NAME).write_text(error, encoding="utf-8")


def read_connection_error(home: Path) -> str:
    """Return why the running agent is offline. The result is empty if it is connected, or if none is running."""
    return (home / LOCK_FILE_NAME).read_text(encoding="utf-8", errors="replace") if is_agent_running(home) else ""


class SyncSupervisor:
    """Starts the agent, restarts it if it exits, and relays its status.

    If `config` has no `[sync]` section, that of the data directory applies once the device has joined a site.

    Args:
        home: Data directory.
        config: The configuration.
        gallery: The gallery in `home`.
        key: Gallery key, if it is stored outside `home`.

    Raises:
        ConfigurationError: There is a `[sync]` section, but the device has not joined or `nats-py` is missing.
    """

    def __init__(self, home: Path, config: Config, gallery: GalleryStorage, key: Key | None) -> None:
        if config.sync:
            with require_extra("sync", "The [sync] section"):
                import_module("nats")
            Membership.read_file(home, gallery)
        self._home, self._config, self._key = home.absolute(), config, key
        self._key_file_version = self._get_key_file_version() if config.sync else None
        self._status = SyncStatus() if config.sync else None
        self._report_time = time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None
        self._process_lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._supervise_agent, name="sync supervisor", daemon=True)
        self._thread.start()

    def get_status(self) -> SyncStatus | None:
        """Return the agent's latest report, or None if this device is not part of a site."""
        if self._status and time.monotonic() - self._report_time > _MAX_REPORT_AGE_S:
            return replace(self._status, is_connected=False, error="The sync process is busy; wait, or restart it.")
        return self._status

    def close(self) -> None:
        """Stop the agent."""
        with self._process_lock:
            self._is_closed.set()
            if self._process:
                self._process.kill()  # Every step of the agent is crash-safe.
        self._thread.join()

    def _supervise_agent(self) -> None:
        while not self._is_closed.is_set():
            try:
                if (version := self._get_key_file_version()) != self._key_file_version:
                    self._config, self._key_file_version = load_config(self._home), version
                if self._config.sync:
                    self._run_agent()
                else:
                    self._update_status(SyncStatus(error=_MISSING_SECTION_MESSAGE) if version else None)
            except (FvedgeError, OSError) as error:
                self._update_status(SyncStatus(error=f"Cannot start the sync process: {error}"))
            self._is_closed.wait(_RESTART_DELAY_S if self._config.sync else _JOIN_POLL_INTERVAL_S)

    def _run_agent(self) -> None:
        """Return when the process exits, or when the device joins another site."""
        with self._process_lock:
            if self._is_closed.is_set():
                return
            command = [sys.executable, "-c", _AGENT_PROGRAM]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        with self._process as process:
            assert process.stdin and process.stdout
            key = self._key if self._key is None or isinstance(self._key, bytes) else os.fspath(self._key)
            pickle.dump((self._home, self._config, key), process.stdin)  # The arguments would be visible to others.
            process.stdin.flush()
            for line in process.stdout:
                if line.endswith(b"\n"):  # unless the process was killed while writing it
                    self._update_status(SyncStatus.decode_line(line))
                if self._get_key_file_version() != self._key_file_version:
                    process.kill()
                    break
        if not (self._is_closed.is_set() or (self._status and self._status.error)):
            self._update_status(SyncStatus(error=f"The sync process exited with status {process.returncode}."))

    def _update_status(self, status: SyncStatus | None) -> None:
        if bool(error := status and status.error) != bool(self._status and self._status.error):
            _logger.warning("%s", error or "Sync has recovered.")
        self._status, self._report_time = status, time.monotonic()

    def _get_key_file_version(self) -> int | None:
        try:
            return (self._home / KEY_FILE_NAME).stat().st_mtime_ns
        except OSError:
            return None
