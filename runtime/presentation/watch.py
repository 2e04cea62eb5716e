"""The interface of one reader: frames in, prompts and decisions out."""

import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence

from fvedge.runtime.enrollment import Reference
from fvedge.runtime.errors import ConflictError, FvedgeError, InvalidInputError
from fvedge.runtime.gallery import Person, clean_name
from fvedge.runtime.presentation.callback_clock import CallbackClock
from fvedge.runtime.presentation.claim import DEFAULT_CLAIM_TIMEOUT_S, Claim, ClaimSlot
from fvedge.runtime.presentation.decision_logger import Authorizer, DecisionLogger
from fvedge.runtime.presentation.enrollment_target import EnrollmentTarget
from fvedge.runtime.presentation.guided_enrollment import GuidedEnrollment
from fvedge.runtime.presentation.history import open_history
from fvedge.runtime.presentation.lockout import LockoutPolicy, Pause
from fvedge.runtime.presentation.maintenance import ErrorStatus, Maintenance
from fvedge.runtime.presentation.observation import Observation
from fvedge.runtime.presentation.protocol import RecognizerProtocol
from fvedge.runtime.presentation.state_machine import PresentationStateMachine
from fvedge.runtime.presentation.states import WatchState
from fvedge.runtime.source import FrameSource, Tick, timestamp_frames
from fvedge.runtime.utils.arrays import Array

MAX_READER_NAME_LENGTH = 64


class Watch:
    """Monitors the frames of one reader, and produces a prompt for each frame and a decision for each presentation.

    Feed it through one of `follow`, `follow_async` and `process_frame`. Any thread may call `claim_identity` and
    `enroll`, and read the attributes. Several watches can share one recognizer.

    >>> for observation in Watch(recognizer).follow(camera):
    ...     display(observation.prompt.text)

    Args:
        recognizer: The `Recognizer` that detects, encodes and matches fingers.
        pause: The lockout settings. Defaults to `Pause()`.
        reader_name: The name of this reader in the event log. Each name has its own lockout.
        authorize: Called with each acceptance before it is logged, on the thread that processes the frame. A falsy
            result or an exception turns it into `Reason.NOT_AUTHORIZED`.
        require_claim: Reject a finger without a `claim_identity` as `Reason.NO_CLAIM`, instead of identifying it.

    Attributes:
        reader_name: As above.

    Raises:
        InvalidInputError: `reader_name` is invalid, or `authorize` is not a synchronous callable.
    """

    def __init__(
        self,
        recognizer: RecognizerProtocol,
        pause: Pause | None = None,
        *,
        reader_name: str | None = None,
        authorize: Authorizer | None = None,
        require_claim: bool = False,
    ) -> None:
        _check_reader_name(reader_name)
        self.reader_name = reader_name
        self._recognizer = recognizer
        self._lockout = LockoutPolicy(pause or Pause(), reader_name)
        self._claims = ClaimSlot(is_required=require_claim)
        self._decision_logger = DecisionLogger(recognizer.gallery, reader_name, authorize)
        self._maintenance = Maintenance(recognizer)
        report_error = self._maintenance.recognizer_status.record_error
        self._machine = PresentationStateMachine(
            recognizer, self._lockout, self._claims, self._decision_logger, report_error
        )
        self._frame_status = ErrorStatus()
        self._callback_clock = CallbackClock()
        self._last_tick: Tick | None = None  # None before the first tick of a stream
        self._frame_lock = threading.RLock()
        self._enrollment_lock = threading.Lock()

    @property
    def state(self) -> WatchState:
        """The current state."""
        return self._machine.state

    @property
    def enrollment(self) -> GuidedEnrollment | None:
        """The most recent guided enrollment, or None."""
        return self._machine.enrollment

    @property
    def error_message(self) -> str | None:
        """The message of the current gallery, backend or frame error, or None."""
        maintenance = self._maintenance
        return maintenance.recognizer_status.message or self._frame_status.message or maintenance.prune_status.message

    @property
    def log_error_message(self) -> str | None:
        """The error message of the last write to the event log, or None. Other writers to the log may set it."""
        return self._decision_logger.error_message

    @log_error_message.setter
    def log_error_message(self, message: str | None) -> None:
        self._decision_logger.error_message = message

    def claim_identity(
        self,
        who: str | Person | Reference | None,
        timeout_s: float = DEFAULT_CLAIM_TIMEOUT_S,
        *,
        name: str | None = None,
    ) -> None:
        """Make the next presentation a 1:1 verification. Its decision consumes the claim, and a new claim replaces it.

        Args:
            who: A person, a name or a reference. None, as `find_by_card` returns for an unknown card, matches no
                finger, so the presentation is rejected as `Reason.UNKNOWN`.
            timeout_s: Seconds after which an unused claim expires.
            name: For a reference: the holder's name, for `Decision.person` and the event log.

        Raises:
            UnknownPersonError: No person has the name `who`.
            ConflictError: Several people have that name.
            ModelError: The reference is from another model.
            InvalidInputError: An argument is invalid.
        """
        gallery = self._recognizer.gallery
        if not isinstance(who, str | Person | Reference | None):
            raise InvalidInputError(
                f"who must be a Person, a name or a Reference, got {type(who).__name__}; "
                "use gallery.find_by_card for a card number, or Reference.from_bytes for bytes."
            )
        if isinstance(who, Reference):
            who.check_model(gallery.model_digest)
        elif name is not None:
            raise InvalidInputError(f"name applies only to a Reference, got {type(who).__name__}; omit it.")
        identity = gallery.person(who) if isinstance(who, str) else who
        self._claims.set_claim(Claim(identity, None if name is None else clean_name(name), timeout_s))

    def enroll(
        self,
        who: str | Person,
        finger: str | None = None,
        client: str | None = None,
        *,
        replace: bool = False,
        allow_similar_name: bool = False,
    ) -> GuidedEnrollment:
        """Start a guided enrollment on the next three presentations, which are not identified.

        Args:
            who: A person, or a name. A new name creates a person.
            finger: The finger's label, or None to assign one.
            client: The ID of a remote client that must send heartbeats and confirm the result, or None.
            replace: Allow a different finger to replace the one with the label `finger`.
            allow_similar_name: Allow a new person whose name is a near-duplicate of another's.

        Returns:
            The enrollment, which reports its progress and its result.

        Raises:
            ConflictError: Another enrollment is active, or the name is ambiguous.
            SimilarNameError: The name is a near-duplicate, and `allow_similar_name` is false.
            UnknownPersonError: The person `who` was removed.
            InvalidInputError: The name or the label is invalid.
        """
        target = EnrollmentTarget(self._recognizer, who, finger, replace=replace, allow_similar_name=allow_similar_name)
        with self._enrollment_lock:
            if previous := self.enrollment:
                previous.check_lease()
                if previous.is_active:
                    raise ConflictError(f"{previous.name} is being enrolled; finish or cancel that enrollment first.")
            self._machine.enrollment = GuidedEnrollment(target, client)
            return self._machine.enrollment

    def process_frame(self, frame: Array | None, timestamp: float | None = None) -> Observation:
        """Process one frame, for a camera API with callbacks. Concurrent calls are serialized.

        Args:
            frame: A grayscale, BGR or BGRA image, whose buffer may be reused after the call. None reports that the
                camera has failed.
            timestamp: The capture time in seconds, on any clock. Defaults to `time.monotonic()`.

        Returns:
            The observation. Its decision, if there is one, is already logged.

        Raises:
            InvalidInputError: `frame` or `timestamp` is invalid. Other errors are reported in `error_message`.
        """
        with self._frame_lock:
            tick = Tick(frame, self._callback_clock.convert_timestamp(timestamp))
            return self._process_tick(tick, is_camera_lost=frame is None, raise_if_invalid=True)

    def follow(self, frames: FrameSource | Iterable[Array]) -> Generator[Observation, None, None]:
        """Process frames until they end.

        Args:
            frames: A frame source, or an iterable of grayscale, BGR or BGRA images.

        Yields:
            One observation for each tick, and one more if a decision is pending when the frames end. Each decision is
            logged before it is yielded.

        Raises:
            InvalidInputError: A frame of a list, or the first frame of another plain iterable, is not a valid image.
                Any other error in the processing of a frame is reported in `error_message`.
        """
        source = frames if isinstance(frames, FrameSource) else None
        machine = self._machine
        self.close()
        with open_history(frames, machine.history) as machine.history, self:
            for index, tick in enumerate(timestamp_frames(frames)):
                yield self._process_tick(
                    tick,
                    is_camera_lost=tick.frame is None and (source is None or source.fault is not None),
                    raise_if_invalid=isinstance(frames, Sequence) or (index == 0 and source is None),
                )
            if observation := machine.finish_stream(self._last_tick):
                yield observation

    def follow_async(self, frames: FrameSource | Iterable[Array]) -> AsyncGenerator[Observation, None]:
        """Like `follow`, for `async for`. The frames are read and processed on a thread, which ends with the loop."""
        from fvedge.runtime.presentation.async_iteration import iterate_in_thread  # asyncio is slow to import

        return iterate_in_thread(self.follow(frames))

    def close(self) -> None:
        """End the stream of `process_frame`, and wait for the worker threads. A later frame starts a new stream."""
        with self._frame_lock:
            self._machine.reset_state(self._last_tick)
            self._last_tick = None
            self._claims.reset_clock()
            self._maintenance.stop_threads()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _process_tick(self, tick: Tick, *, is_camera_lost: bool, raise_if_invalid: bool) -> Observation:
        if self._last_tick is None:
            self._restore_lockout(tick.time)
        self._last_tick = tick
        self._claims.advance_clock(tick.time)
        if self.enrollment:
            self.enrollment.check_timeouts(tick.time)
        if tick.frame is not None:
            observation = self._advance_machine(tick.frame, tick, raise_if_invalid=raise_if_invalid)
        elif is_camera_lost:
            observation = self._machine.abort_presentation(tick)
        else:
            observation = Observation(tick, self._machine.prompt)
        if observation.decision is None:  # the workers would delay its delivery
            self._maintenance.start_due_tasks()
        return observation

    def _advance_machine(self, frame: Array, tick: Tick, *, raise_if_invalid: bool) -> Observation:
        try:
            result, analysis = self._machine.advance_state(frame, tick)
        except Exception as error:
            if raise_if_invalid and isinstance(error, InvalidInputError):
                raise
            self._frame_status.record_error(error)
            return self._machine.abort_presentation(tick)
        self._frame_status.message = None
        return self._machine.apply_result(result, tick, analysis)

    def _restore_lockout(self, timestamp: float) -> None:
        try:
            self._lockout.restore_state(self._recognizer.gallery.log, timestamp)
        except FvedgeError as error:
            self._maintenance.recognizer_status.record_error(error)


def _check_reader_name(name: str | None) -> None:
    is_valid = isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_READER_NAME_LENGTH
    if name is not None and not is_valid:
        raise InvalidInputError(
            f"reader_name must have 1 to {MAX_READER_NAME_LENGTH} printable characters, got {name!r:.100}."
        )
