"""A thread lock that detects use after `fork`."""

import os
import threading

from fvedge.runtime.errors import StorageError


class ProcessBoundLock:
    """A reentrant thread lock that only the process that created it can acquire.

    A forked child inherits neither the parent's threads nor its file locks. An inherited lock can therefore stay
    acquired forever, and an inherited database connection can return stale rows. Entering the lock in a child raises
    `StorageError` without blocking.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process_id = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether the current process is a forked child of the process that created the lock."""
        return os.getpid() != self._process_id

    def check_process(self) -> None:
        """Raise `StorageError` if the lock is inherited."""
        if os.getpid() != self._process_id:
            raise StorageError(
                f"The gallery was opened in process {self._process_id} and cannot be used in its forked child "
                f"{os.getpid()}; open a new Recognizer or Gallery after the fork."
            )

    def __enter__(self) -> None:
        self.check_process()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
