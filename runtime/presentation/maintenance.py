"""Periodic tasks, on worker threads so that they do not delay the frame loop."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.presentation.protocol import RecognizerProtocol

REFRESH_INTERVAL_S = 0.1
PRUNE_INTERVAL_S = 3600.0
MAX_RETRY_INTERVAL_S = 10.0  # after a task has failed

_THREAD_NAME = "fvedge-maintenance"
_logger = logging.getLogger(__name__)


class ErrorStatus:
    """The current error of one component.

    Attributes:
        message: The error message, or None while the component is healthy.
    """

    def __init__(self) -> None:
        self.message: str | None = None

    def record_error(self, error: Exception) -> None:
        """Store the message of `error`, and log it unless it repeats the current one."""
        is_expected = isinstance(error, FvedgeError)
        message = str(error) if is_expected else f"Unexpected {type(error).__name__}: {error}"
        if message != self.message:
            _logger.error("%s", message, exc_info=None if is_expected else error)
        self.message = message


class PeriodicTask:
    """Runs a function on its own thread, at most once per interval. Nothing runs unless `start_if_due` is called.

    Args:
        function: The task. Its exceptions are recorded in `status`.
        interval_s: The minimum time between two starts.

    Attributes:
        status: The error of the last run.
    """

    def __init__(self, function: Callable[[], object], interval_s: float) -> None:
        self.status = ErrorStatus()
        self._function = function
        self._interval_s = interval_s
        self._executor: ThreadPoolExecutor | None = None
        self._last_start_time = -math.inf
        self._is_running = False

    def start_if_due(self) -> None:
        """Start a run, unless one is in progress or the interval has not elapsed."""
        interval_s = self._interval_s if self.status.message is None else min(self._interval_s, MAX_RETRY_INTERVAL_S)
        if not self._is_running and (now := time.monotonic()) - self._last_start_time >= interval_s:
            self._last_start_time, self._is_running = now, True
            self._executor = self._executor or ThreadPoolExecutor(1, _THREAD_NAME)
            self._executor.submit(self._run_function)

    def stop_thread(self) -> None:
        """Wait for the run in progress. The next `start_if_due` starts one at once."""
        if self._executor:
            # The garbage collector closes a frame loop on any thread, and a thread cannot join itself.
            self._executor.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME))
        self._executor, self._last_start_time = None, -math.inf

    def _run_function(self) -> None:
        try:
            self._function()
            self.status.message = None
        except Exception as error:
            self.status.record_error(error)
        finally:
            self._is_running = False


class Maintenance:
    """Reloads the gallery, checks the backend and prunes the event log, as long as ticks arrive.

    Args:
        recognizer: The recognizer to maintain.

    Attributes:
        recognizer_status: The gallery's or the backend's error. A successful check clears it.
        prune_status: The error of the last pruning.
    """

    def __init__(self, recognizer: RecognizerProtocol) -> None:
        self._tasks = (  # separate threads, so that a long pruning does not delay the health check
            PeriodicTask(partial(_check_recognizer, recognizer), REFRESH_INTERVAL_S),
            PeriodicTask(lambda: recognizer.gallery.log.prune(), PRUNE_INTERVAL_S),
        )
        self.recognizer_status, self.prune_status = (task.status for task in self._tasks)

    def start_due_tasks(self) -> None:
        """Start each task whose interval has elapsed, without waiting for it."""
        for task in self._tasks:
            task.start_if_due()

    def stop_threads(self) -> None:
        """Wait for the tasks in progress."""
        for task in self._tasks:
            task.stop_thread()


def _check_recognizer(recognizer: RecognizerProtocol) -> None:
    recognizer.refresh()
    recognizer.check_backend()
    recognizer.gallery.log.events(0)  # replaces the file if it has vanished
