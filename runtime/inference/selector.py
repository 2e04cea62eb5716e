"""Backend selection for one stage: validation against the CPU, benchmarking, and failover."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, ParamSpec, TypeVar

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import BackendError, UnusableFrameError
from fvedge.runtime.inference.backend import Backend, close_quietly, create_unavailable_error, describe_error
from fvedge.runtime.inference.model import compute_relative_errors
from fvedge.runtime.utils.arrays import Array

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

MAX_RESTARTS = 3  # each failure rejects one attempt, so a backend that fails repeatedly is disabled
_BENCHMARK_ITERATIONS = 30


class BackendSelector(Generic[P, R]):
    """A `Backend` that delegates to the active backend of a stage, initially the CPU backend.

    Args:
        cpu_backend: The reference for validation, and the fallback.
        run_test_input: Runs a backend on a fixed input, and returns its outputs.
        tolerance: Maximum relative error against the CPU backend, for all outputs or for each.

    Attributes:
        stop_event: Set by `close`, to cancel an engine build.
        status_messages: For each GPU backend, a clause that states why it is or is not active.
        validated_names: The GPU backends that have passed validation.
    """

    def __init__(
        self,
        cpu_backend: Backend[P, R],
        run_test_input: Callable[[Backend[P, R]], Sequence[Array]],
        tolerance: float | Sequence[float],
    ) -> None:
        self._cpu_backend = self._active_backend = cpu_backend
        self._run_test_input = run_test_input
        self._tolerance = tolerance
        self._factories: Mapping[str, Callable[[], Backend[P, R]]] = {}
        self._is_explicit = False
        self._restart_count = 0
        self._startup_error: BackendError | None = None
        self._selection_thread: threading.Thread | None = None
        self.stop_event = threading.Event()
        self.status_messages: dict[str, str] = {}
        self.validated_names: set[str] = set()

    @property
    def name(self) -> str:
        """Name of the active backend."""
        return self._active_backend.name

    @property
    def is_on_gpu(self) -> bool:
        """Whether a GPU backend is active."""
        return self._active_backend is not self._cpu_backend

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the active backend.

        Raises:
            BackendError: An explicitly requested backend failed to start in the background.
            UnusableFrameError: The GPU backend failed during this call. The CPU backend serves the next one.
        """
        self.raise_startup_error()
        backend = self._active_backend
        if backend is self._cpu_backend:
            return backend(*args, **kwargs)
        try:
            return backend(*args, **kwargs)
        except Exception as error:  # the GPU libraries have no common exception type
            self._fail_over_to_cpu(error)
            raise UnusableFrameError(Reason.FAULT) from error

    def raise_startup_error(self) -> None:
        """Raise BackendError if an explicitly requested backend failed to start in the background."""
        if self._startup_error:
            raise self._startup_error.with_traceback(None)

    def validate_backend(self, backend: Backend[P, R]) -> Backend[P, R]:
        """Return `backend` if its outputs match the CPU backend's on the test input. Close it on any failure.

        Raises:
            BackendError: An output exceeds the tolerance.
        """
        try:
            errors = compute_relative_errors(self._run_test_input(backend), self._run_test_input(self._cpu_backend))
            if (errors > self._tolerance).any():
                raise BackendError(f"its output on the test input differs from the CPU's by {errors.max():.1%}")
        except BaseException:
            close_quietly(backend)
            raise
        return backend

    def select_backend(
        self, factories: Mapping[str, Callable[[], Backend[P, R]]], *, is_explicit: bool, in_background: bool
    ) -> None:
        """Activate the first GPU backend that passes validation and is faster than the CPU backend.

        Args:
            factories: GPU backend factories by name, in order of preference.
            is_explicit: The user requested the backend: its latency is ignored, and its failure is an error.
            in_background: Return immediately, and select on a separate thread.

        Raises:
            BackendError: An explicit backend cannot run. With `in_background`, later calls raise this instead.
        """
        self._factories, self._is_explicit = factories, is_explicit
        if in_background and factories:
            self._start_selection_thread(self._run_deferred_selection)
        else:
            self._run_selection(raise_on_failure=is_explicit)

    def wait_for_selection(self) -> None:
        """Block until any background selection has finished."""
        if self._selection_thread:
            self._selection_thread.join()

    def close(self) -> None:
        """Cancel any background selection, and close the active GPU backend."""
        self.stop_event.set()
        self.wait_for_selection()
        self._activate_backend(self._cpu_backend)

    def _run_selection(self, raise_on_failure: bool) -> None:
        for name, create_backend in self._factories.items():
            backend = None
            try:
                backend = self.validate_backend(create_backend())
                gpu_ms, cpu_ms = self._measure_latency_ms(backend), self._measure_latency_ms(self._cpu_backend)
            except Exception as error:
                if backend is not None:
                    close_quietly(backend)
                self.status_messages[name] = reason = describe_error(error)
                if raise_on_failure:
                    raise create_unavailable_error(name, reason) from error
                if not self.stop_event.is_set():
                    logger.warning("Backend %s is not used, because %s.", name, reason)
                continue
            self.validated_names.add(name)
            self.status_messages[name] = f"latency {gpu_ms:.3f} ms, versus {cpu_ms:.3f} ms on {self._cpu_backend.name}"
            if self._is_explicit or gpu_ms < cpu_ms:
                self._activate_backend(backend)
                return
            close_quietly(backend)

    def _run_deferred_selection(self) -> None:
        try:
            self._run_selection(raise_on_failure=self._is_explicit)
        except BackendError as error:
            self._startup_error = error

    def _measure_latency_ms(self, backend: Backend[P, R]) -> float:
        durations_s = []
        for _ in range(_BENCHMARK_ITERATIONS):
            start_time = time.perf_counter()
            self._run_test_input(backend)
            durations_s.append(time.perf_counter() - start_time)
        return 1e3 * min(durations_s)

    def _activate_backend(self, backend: Backend[P, R]) -> None:
        previous_backend, self._active_backend = self._active_backend, backend
        if previous_backend is not self._cpu_backend:
            close_quietly(previous_backend)

    def _fail_over_to_cpu(self, error: Exception) -> None:
        reason = describe_error(error)
        self.status_messages[self.name] = f"it failed at run time: {reason}"
        logger.warning("Backend %s failed (%s); falling back to %s.", self.name, reason, self._cpu_backend.name)
        self.wait_for_selection()
        self._activate_backend(self._cpu_backend)
        self._restart_count += 1
        if self._restart_count <= MAX_RESTARTS:
            self._start_selection_thread(lambda: self._run_selection(raise_on_failure=False))

    def _start_selection_thread(self, target: Callable[[], None]) -> None:
        # Not a daemon thread: the process would crash if it exited during a call into a GPU library.
        self._selection_thread = threading.Thread(target=target, name="fvedge-backend")
        self._selection_thread.start()
