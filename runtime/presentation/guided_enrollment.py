"""Enrollment of a finger from a frame stream, with one capture for each presentation."""

import logging
import secrets
import threading
import time
from enum import Enum

from fvedge.runtime.errors import ConflictError, FvedgeError, UnusableFrameError
from fvedge.runtime.gallery import Finger
from fvedge.runtime.presentation.enrollment_target import EnrollmentTarget
from fvedge.runtime.presentation.frame_analysis import FrameAnalysis
from fvedge.runtime.presentation.prompt import Prompt
from fvedge.runtime.utils.arrays import Array

REQUIRED_CAPTURE_COUNT = 3
SETTLING_TIME_S = 0.2  # without motion before a capture, because a reference is stored long-term
CAPTURE_TIMEOUT_S = 60.0  # for each capture and for the confirmation
# An unsupervised enrollment would capture the next person, so a remote client holds a lease that heartbeats renew.
HEARTBEAT_PAUSE_S = 2.0  # without a heartbeat for this long, no frame is captured
HEARTBEAT_TIMEOUT_S = 5.0  # without a heartbeat for this long, the enrollment fails

_logger = logging.getLogger(__name__)


class EnrollmentState(str, Enum):
    """The state of a guided enrollment."""

    CAPTURING = "capturing"
    CAPTURED = "captured"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class GuidedEnrollment:
    """Collects the captures of one finger and enrolls it. Created by `Watch.enroll`; it is thread-safe.

    After the last capture, the state is `CAPTURED`. An enrollment with a client then waits for `confirm`. One without
    a client stores the finger on a worker thread. Only an enrollment that ends as `DONE` changes the gallery.

    Args:
        target: The person and the finger label.
        client: The ID of a remote client that must call `record_heartbeat` and `confirm`, or None.

    Attributes:
        id: A random identifier.
        client: The ID of the remote client, or None.
        name: The normalized name.
        finger: The normalized label, or None.
        required_capture_count: Number of captures to collect.
        capture_count: Number of captures collected so far.
        state: The current state. It is updated last, so other threads read it first.
        enrolled_finger: The result, in the state `DONE`.
        error: The error message, in the states `FAILED` and `CANCELLED`.
    """

    def __init__(self, target: EnrollmentTarget, client: str | None = None) -> None:
        self.id = secrets.token_hex(16)
        self.client = client
        self.name = target.name
        self.finger = target.label
        self.required_capture_count = REQUIRED_CAPTURE_COUNT
        self.capture_count = 0
        self.state = EnrollmentState.CAPTURING
        self.enrolled_finger: Finger | None = None
        self.error: str | None = None
        self._target = target
        self._last_heartbeat_time = time.monotonic()
        self._captures: list[Array] = []
        self._last_motion_time = 0.0
        self._capture_deadline: float | None = None
        self._is_storing = False
        self._lock = threading.RLock()  # never held during a gallery operation, because the frame loop acquires it
        self._ended = threading.Event()

    @property
    def is_active(self) -> bool:
        """Whether the enrollment has not ended: its state is `CAPTURING` or `CAPTURED`."""
        return self.state in (EnrollmentState.CAPTURING, EnrollmentState.CAPTURED)

    def confirm(self) -> Finger:
        """Store the captured finger. A repeated call returns the same record.

        Returns:
            The new record, once it is synced to disk.

        Raises:
            ConflictError: Captures are missing, or the enrollment has ended as `FAILED` or `CANCELLED`. That includes
                a rejection of the finger by this call. The message is then `error`.
        """
        with self._lock:
            self.check_lease()
            if self.state is EnrollmentState.CAPTURING:
                raise ConflictError(
                    f"The enrollment has {self.capture_count} of {self.required_capture_count} captures; "
                    "confirm it after the last one."
                )
            should_store = self.is_active and not self._is_storing
            self._is_storing |= should_store
        if should_store:
            self._store_finger()
        self._ended.wait()
        if self.enrolled_finger is None:
            raise ConflictError(self.error)
        return self.enrolled_finger

    def cancel(self) -> None:
        """End the enrollment as `CANCELLED`. If the finger is already being stored, wait for that result instead."""
        self._abort(EnrollmentState.CANCELLED, "The enrollment was canceled; start it again.")
        self.wait_until_stored()

    def fail(self, error: str) -> None:
        """End the enrollment as `FAILED` with the message `error`, unless it has ended or is being stored."""
        self._abort(EnrollmentState.FAILED, error)

    def wait_until_stored(self, timeout_s: float | None = None) -> None:
        """If the finger is being stored, wait for the final state for at most `timeout_s` seconds."""
        if self._is_storing:
            self._ended.wait(timeout_s)

    def record_heartbeat(self, client: str) -> None:
        """Renew the lease, if it has not expired and `client` is the client that started the enrollment."""
        self.check_lease()
        if client == self.client:
            self._last_heartbeat_time = time.monotonic()

    def check_lease(self) -> None:
        """Fail the enrollment if its client has sent no heartbeat for `HEARTBEAT_TIMEOUT_S`."""
        if self._is_heartbeat_older_than(HEARTBEAT_TIMEOUT_S):
            self.fail(
                f"The client that started the enrollment sent no request for {HEARTBEAT_TIMEOUT_S:g} seconds; "
                "start it again, and keep the page or command open."
            )

    def check_timeouts(self, timestamp: float) -> None:
        """Fail the enrollment if the lease or the capture timeout has expired.

        Args:
            timestamp: The current time in seconds, on the frame source's clock.
        """
        self.check_lease()
        if self._capture_deadline is None:
            self._capture_deadline = timestamp + CAPTURE_TIMEOUT_S
        if timestamp > self._capture_deadline:
            is_captured = self.state is EnrollmentState.CAPTURED
            cause = "No confirmation was received" if is_captured else "No usable finger was presented"
            self.fail(f"{cause} for {CAPTURE_TIMEOUT_S:g} seconds; start the enrollment again.")

    def process_frame(self, analysis: FrameAnalysis) -> Prompt:
        """Keep the frame as a capture if it is still and usable. A backend or gallery error fails the enrollment.

        Args:
            analysis: The next illuminated frame of a presentation.

        Returns:
            `Prompt.LIFT` if the frame was captured, otherwise `Prompt.HOLD` or `Prompt.ADJUST`.
        """
        if not analysis.is_still:
            self._last_motion_time = analysis.time
        is_settling = analysis.time - self._last_motion_time < SETTLING_TIME_S
        if is_settling or self._is_heartbeat_older_than(HEARTBEAT_PAUSE_S):
            return Prompt.HOLD if analysis.outline else Prompt.ADJUST
        try:
            analysis.get_probe()
        except UnusableFrameError:
            return Prompt.ADJUST
        except FvedgeError as error:
            self.fail(str(error))
            return Prompt.HOLD
        self._add_capture(analysis.gray)
        return Prompt.LIFT

    def _add_capture(self, frame: Array) -> None:
        with self._lock:
            if self.state is not EnrollmentState.CAPTURING:
                return
            self._captures.append(frame.copy())
            self.capture_count = len(self._captures)
            self._capture_deadline = None
            if self.capture_count == self.required_capture_count:
                self.state = EnrollmentState.CAPTURED
                if self.client is None:
                    threading.Thread(target=self._store_finger, name="fvedge-enrollment").start()
                    self._is_storing = True

    def _store_finger(self) -> None:
        try:
            self.enrolled_finger = self._target.store_finger(self._captures)
        except FvedgeError as error:
            self._set_final_state(EnrollmentState.FAILED, str(error))
        except Exception as error:  # a thread that waits for the final state must not hang
            _logger.exception("Storing the finger failed")
            self._set_final_state(EnrollmentState.FAILED, f"Storing the finger failed ({error!r}); start again.")
        else:
            self._set_final_state(EnrollmentState.DONE, None)

    def _is_heartbeat_older_than(self, age_s: float) -> bool:
        return self.client is not None and time.monotonic() - self._last_heartbeat_time > age_s

    def _abort(self, state: EnrollmentState, error: str) -> None:
        with self._lock:
            if self.is_active and not self._is_storing:
                self._set_final_state(state, error)

    def _set_final_state(self, state: EnrollmentState, error: str | None) -> None:
        with self._lock:
            self._captures = []
            self.error = error
            self.state = state
            self._ended.set()
