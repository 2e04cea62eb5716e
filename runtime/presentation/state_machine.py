"""The state machine that converts ticks to prompts and decisions."""

from collections.abc import Callable
from dataclasses import replace

from fvedge.runtime.decision import EXPOSURE_FAILURES, Decision
from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.presentation.attempts import AttemptScheduler, StepResult
from fvedge.runtime.presentation.claim import ClaimSlot
from fvedge.runtime.presentation.decision_logger import DecisionLogger
from fvedge.runtime.presentation.frame_analysis import FrameAnalysis
from fvedge.runtime.presentation.guided_enrollment import REQUIRED_CAPTURE_COUNT, EnrollmentState, GuidedEnrollment
from fvedge.runtime.presentation.history import PresentationHistory
from fvedge.runtime.presentation.lockout import LockoutPolicy
from fvedge.runtime.presentation.observation import Observation
from fvedge.runtime.presentation.prompt import Prompt
from fvedge.runtime.presentation.protocol import RecognizerProtocol
from fvedge.runtime.presentation.states import TRANSITIONS, Trigger, WatchState
from fvedge.runtime.presentation.tracker import FingerTracker
from fvedge.runtime.presentation.vein_monitor import VeinMonitor
from fvedge.runtime.source import Tick
from fvedge.runtime.utils.arrays import Array

_PENDING_STATES = (WatchState.IDENTIFYING, WatchState.ENROLLING)
_IDLE_STATES = (WatchState.IDLE, WatchState.FALSE_DETECTION)
_STORE_TIMEOUT_S = 2.0  # a recording waits this long for a new finger, before it identifies the next presentation


class PresentationStateMachine:
    """Tracks the presentations of one reader. It is not thread-safe.

    Args:
        recognizer: Detects, encodes and matches fingers.
        lockout: Receives each decision.
        claims: The claimed identity.
        decision_logger: Makes each decision final.
        report_error: Called with each backend or gallery error of an attempt.

    Attributes:
        state: The current state.
        prompt: The current prompt.
        history: The earlier presentations of the frame source.
        enrollment: The most recent guided enrollment, or None. Any thread may assign it.
    """

    # These exist only between `_start_presentation` and `_release_presentation`.
    _attempt_scheduler: AttemptScheduler
    _vein_monitor: VeinMonitor

    def __init__(
        self,
        recognizer: RecognizerProtocol,
        lockout: LockoutPolicy,
        claims: ClaimSlot,
        decision_logger: DecisionLogger,
        report_error: Callable[[FvedgeError], None],
    ) -> None:
        self.state = WatchState.IDLE
        self.prompt = Prompt.PLACE
        self.history = PresentationHistory(is_live=False)
        self.enrollment: GuidedEnrollment | None = None
        self._recognizer = recognizer
        self._lockout = lockout
        self._claims = claims
        self._decision_logger = decision_logger
        self._report_error = report_error
        self._tracker = FingerTracker(recognizer)
        self._decision: Decision | None = None  # of the current presentation

    def advance_state(self, frame: Array, tick: Tick) -> tuple[StepResult, FrameAnalysis]:
        """Process the `frame` of `tick`. Pass the results to `apply_result`.

        Raises:
            InvalidInputError: `frame` is not a valid image.
        """
        analysis = self._tracker.analyze_frame(frame, tick.time)
        return self._process_analysis(analysis, may_be_frozen=tick.may_be_frozen), analysis

    def apply_result(self, result: StepResult, tick: Tick, analysis: FrameAnalysis | None) -> Observation:
        """Update the prompt, and log the decision if there is one."""
        self.prompt = result.prompt or self.prompt
        if result.decision is None:
            return Observation(tick, self.prompt, analysis)
        if self.state is WatchState.IDENTIFYING:
            self._record_decision(result.decision)
            self._apply_trigger(Trigger.DECISION_MADE)
            self.prompt = Prompt.LIFT
        decision, event, card = self._decision_logger.log_decision(result.decision, tick.arrived)
        self._decision = decision
        self._lockout.record_decision(decision, tick.time)
        return Observation(tick, self.prompt, analysis, decision, event, card)

    def abort_presentation(self, tick: Tick) -> Observation:
        """Handle a tick without a usable frame. The finger must be presented again after the camera recovers."""
        observation = self.apply_result(self._get_open_rejection(), tick, analysis=None)
        if self.state in _PENDING_STATES:
            self._apply_trigger(Trigger.CAMERA_LOST)
        return replace(observation, prompt=Prompt.NO_CAMERA)

    def finish_stream(self, last_tick: Tick | None) -> Observation | None:
        """Handle the regular end of the frames, and return the observation of a pending decision, if there is one."""
        if enrollment := self._get_capturing_enrollment():
            enrollment.fail(
                f"The frame source ended before {REQUIRED_CAPTURE_COUNT} captures; start the enrollment again."
            )
        if last_tick is None or self.state is not WatchState.IDENTIFYING:
            return None
        observation = self.apply_result(self._finish_attempts(last_tick.time), last_tick, analysis=None)
        return None if observation.decision is None else observation

    def reset_state(self, last_tick: Tick | None) -> None:
        """Return to `IDLE`. A failed attempt of an undecided presentation is logged."""
        if last_tick and self.state not in _IDLE_STATES:
            self.apply_result(self._get_open_rejection(), last_tick, analysis=None)
            self._release_presentation(is_complete=self.state is not WatchState.IDENTIFYING)
        self._tracker = FingerTracker(self._recognizer)
        self.state, self.prompt = WatchState.IDLE, Prompt.PLACE
        if self.enrollment:
            self.enrollment.wait_until_stored()

    def _process_analysis(self, analysis: FrameAnalysis, *, may_be_frozen: bool) -> StepResult:
        enrollment = self._get_capturing_enrollment()
        self._detect_presentation_start(analysis)
        if self.state in _IDLE_STATES:
            result = StepResult(self._get_idle_prompt(analysis.time, enrollment))
        elif end_trigger := self._detect_presentation_end(analysis):
            result = self._end_presentation(end_trigger, analysis.time, enrollment)
        else:
            return self._continue_presentation(analysis, enrollment, may_be_frozen=may_be_frozen)
        self.history.removal_verifier.record_idle_frame(analysis)
        return result

    def _get_open_rejection(self) -> StepResult:
        """Return the failed attempt of an undecided presentation, which must count toward the lockout."""
        is_pending = self.state is WatchState.IDENTIFYING
        return StepResult(decision=self._attempt_scheduler.last_rejection if is_pending else None)

    def _detect_presentation_start(self, analysis: FrameAnalysis) -> None:
        if self.state is WatchState.IDLE and self._tracker.is_finger_present:
            self._start_presentation(Trigger.FINGER_DETECTED, analysis.time)
        elif self.state is WatchState.FALSE_DETECTION:
            if analysis.is_removal:
                self._apply_trigger(Trigger.FINGER_REMOVED)
            elif analysis.has_veins():
                self._start_presentation(Trigger.VEINS_DETECTED, analysis.time)

    def _detect_presentation_end(self, analysis: FrameAnalysis) -> Trigger | None:
        if analysis.is_removal:
            return Trigger.FINGER_REMOVED
        is_acquired = self.state is WatchState.AWAITING_REMOVAL or self._attempt_scheduler.attempt_count > 0
        return Trigger.VEINS_LOST if self._vein_monitor.detect_vein_loss(analysis, is_acquired=is_acquired) else None

    def _start_presentation(self, trigger: Trigger, start_time: float) -> None:
        if self.enrollment and self.enrollment.client is None and not self.history.is_live:
            self.enrollment.wait_until_stored(_STORE_TIMEOUT_S)
        self._apply_trigger(trigger)
        self._decision = None
        self._vein_monitor = VeinMonitor(start_time)
        self._attempt_scheduler = AttemptScheduler(
            self._recognizer, self._lockout, self._claims, self._report_error, start_time
        )

    def _continue_presentation(
        self, analysis: FrameAnalysis, enrollment: GuidedEnrollment | None, *, may_be_frozen: bool
    ) -> StepResult:
        if analysis.outline:
            self.history.record_finger_frame(analysis)
        if self.state in _PENDING_STATES and self.history.detect_repetition(analysis):
            self._apply_trigger(Trigger.REPETITION_DETECTED)
        if self.state is WatchState.IDENTIFYING and enrollment:
            self._apply_trigger(Trigger.ENROLLMENT_STARTED)
        if may_be_frozen:
            return StepResult(Prompt.LIFT)
        if self.state is WatchState.IDENTIFYING:
            return StepResult() if analysis.is_unlit else self._attempt_scheduler.process_frame(analysis)
        if self.state is WatchState.ENROLLING and enrollment:
            prompt = None if analysis.is_unlit else enrollment.process_frame(analysis)
            if prompt is Prompt.LIFT:
                self._apply_trigger(Trigger.CAPTURE_STORED)
            return StepResult(prompt)
        return StepResult(Prompt.LIFT)

    def _end_presentation(self, trigger: Trigger, end_time: float, enrollment: GuidedEnrollment | None) -> StepResult:
        is_decision_pending = self.state is WatchState.IDENTIFYING and not enrollment
        result = self._finish_attempts(end_time) if is_decision_pending else StepResult()
        if result.decision is not None:
            self._record_decision(result.decision)
        is_open = self.state is WatchState.IDENTIFYING or (self.state is WatchState.ENROLLING and enrollment)
        self._apply_trigger(trigger)
        self._release_presentation(is_complete=not is_open or result.decision is not None)
        return StepResult(result.prompt or self._get_idle_prompt(end_time, enrollment), result.decision)

    def _finish_attempts(self, end_time: float) -> StepResult:
        result = self._attempt_scheduler.finish_presentation(end_time)
        is_badly_exposed = result.decision is not None and result.decision.reason in EXPOSURE_FAILURES
        # Such frames may show the previous finger under a failing lamp.
        return StepResult() if is_badly_exposed and self.history.removal_verifier.is_removal_unverified else result

    def _record_decision(self, decision: Decision) -> None:
        self._decision = decision
        self._claims.consume_claim(self._attempt_scheduler.claim)

    def _release_presentation(self, *, is_complete: bool) -> None:
        self.history.end_presentation(is_complete=is_complete, is_accepted=bool(self._decision))
        del self._attempt_scheduler, self._vein_monitor  # release the finger's frames and probes

    def _apply_trigger(self, trigger: Trigger) -> None:
        self.state = TRANSITIONS[self.state][trigger]

    def _get_idle_prompt(self, timestamp: float, enrollment: GuidedEnrollment | None) -> Prompt:
        return Prompt.WAIT if self._lockout.is_locked_out(timestamp) and not enrollment else Prompt.PLACE

    def _get_capturing_enrollment(self) -> GuidedEnrollment | None:
        enrollment = self.enrollment
        return enrollment if enrollment and enrollment.state is EnrollmentState.CAPTURING else None
