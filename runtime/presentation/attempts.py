"""Scheduling of the identification attempts of one presentation."""

from collections.abc import Callable
from typing import NamedTuple

from fvedge.runtime.decision import EXPOSURE_FAILURES, Decision, Reason
from fvedge.runtime.errors import FvedgeError, UnusableFrameError
from fvedge.runtime.extraction import Probe
from fvedge.runtime.presentation.claim import Claim, ClaimSlot
from fvedge.runtime.presentation.frame_analysis import FrameAnalysis
from fvedge.runtime.presentation.lockout import LockoutPolicy
from fvedge.runtime.presentation.prompt import Prompt
from fvedge.runtime.presentation.protocol import RecognizerProtocol

MAX_ATTEMPTS = 3  # per presentation; each attempt uses FPIR / MAX_ATTEMPTS
MIN_ATTEMPT_INTERVAL_S = 0.15  # frames closer in time are too similar to be separate attempts
MOTION_TIMEOUT_S = 0.5  # a finger that keeps moving is matched at this interval
MIN_PRESENTATION_DURATION_S = 0.5  # a misplaced object that is removed sooner produces no decision

_QUALITY_FAILURES = (Reason.NO_FINGER, Reason.TOO_DARK, Reason.TOO_BRIGHT, Reason.BLURRED, Reason.MISPLACED)


class StepResult(NamedTuple):
    """The output of one step of a presentation.

    Attributes:
        prompt: The new prompt, or None to keep the current one.
        decision: The presentation's decision, or None if there is none.
    """

    prompt: Prompt | None = None
    decision: Decision | None = None


class AttemptScheduler:
    """Selects the frames of one presentation to match, and combines the attempts into one decision.

    Args:
        recognizer: Matches the probes.
        lockout: Queried before each attempt.
        claims: Provides the claimed identity for each attempt.
        report_error: Called with each backend or gallery error.
        start_time: The timestamp of the presentation's first frame, in seconds.

    Attributes:
        attempt_count: Number of probes matched so far. Those rejected without a comparison do not count.
        last_rejection: The result of the last attempt that was left open for a retry, or None.
        claim: The claim of the last attempt, or None. It applies to the later attempts even if it expires.
    """

    def __init__(
        self,
        recognizer: RecognizerProtocol,
        lockout: LockoutPolicy,
        claims: ClaimSlot,
        report_error: Callable[[FvedgeError], None],
        start_time: float,
    ) -> None:
        self.attempt_count = 0
        self.claim: Claim | None = None
        self._recognizer = recognizer
        self._lockout = lockout
        self._claims = claims
        self._report_error = report_error
        self._start_time = start_time
        self._last_attempt_time = start_time
        self.last_rejection: Decision | None = None
        self._probes: list[Probe] = []
        self._quality_failure: Reason | None = None
        self._fallback_frame: FrameAnalysis | None = None  # matched if the finger is removed before it is still

    def process_frame(self, analysis: FrameAnalysis) -> StepResult:
        """Match the frame if an attempt is due.

        Args:
            analysis: The next illuminated frame of the presentation.

        Returns:
            The prompt, and the decision once no later frame can change it.
        """
        if analysis.outline is None:
            if analysis.reason is not Reason.MISPLACED:
                return StepResult()
            self._quality_failure = Reason.MISPLACED
            return StepResult(Prompt.ADJUST)
        has_poor_quality = self._quality_failure not in (None, Reason.MISPLACED)
        prompt = Prompt.ADJUST if has_poor_quality else Prompt.HOLD
        is_first_attempt = self.attempt_count == 0 and not has_poor_quality
        elapsed_s = analysis.time - self._last_attempt_time
        is_ready = analysis.is_still and (is_first_attempt or elapsed_s >= MIN_ATTEMPT_INTERVAL_S)
        if is_ready or elapsed_s >= MOTION_TIMEOUT_S:
            result = self._run_attempt(analysis)
            return StepResult(result.prompt or prompt, result.decision)
        self._fallback_frame = analysis if is_first_attempt else None
        return StepResult(prompt)

    def finish_presentation(self, end_time: float) -> StepResult:
        """Decide a presentation that ended before `process_frame` returned a decision.

        Args:
            end_time: The timestamp of the removal or of the last frame, in seconds.

        Returns:
            The result of a last attempt on the fallback frame, otherwise the pending rejection, if any.
        """
        result = StepResult()
        if self._fallback_frame and end_time - self._fallback_frame.time < MOTION_TIMEOUT_S:
            result = self._run_attempt(self._fallback_frame)
        if result.decision is None:
            return StepResult(result.prompt, self._get_pending_rejection(end_time))
        return result

    def _run_attempt(self, analysis: FrameAnalysis) -> StepResult:
        """Match one frame. The result has no decision if a later frame may still succeed."""
        self._last_attempt_time = analysis.time
        self._fallback_frame = None
        self.claim = self._claims.get_claim() or self.claim
        if self._lockout.is_locked_out(analysis.time):
            return StepResult(decision=Decision(Reason.PAUSED))
        try:
            decision = self._match_probe(analysis.get_probe())
        except UnusableFrameError as error:
            decision = Decision(error.reason)
        except FvedgeError as error:
            self._report_error(error)
            return StepResult(decision=Decision(Reason.FAULT))
        if decision.reason in _QUALITY_FAILURES and decision.score is None:  # no comparison took place
            self._quality_failure = decision.reason
            return StepResult(Prompt.ADJUST)
        self.attempt_count += 1
        if decision.reason not in (Reason.UNKNOWN, *EXPOSURE_FAILURES):
            return StepResult(decision=decision)
        if self.last_rejection is None or decision.reason is Reason.UNKNOWN:  # UNKNOWN counts fully toward the lockout
            self.last_rejection = decision
        self._quality_failure = None
        return StepResult(decision=self.last_rejection if self.attempt_count >= MAX_ATTEMPTS else None)

    def _match_probe(self, probe: Probe) -> Decision:
        earlier_probes = tuple(self._probes)
        self._probes.append(probe)
        if self.claim:
            return self.claim.verify_probe(self._recognizer, probe, MAX_ATTEMPTS, earlier_probes)
        if self._claims.is_required:
            return Decision(Reason.NO_CLAIM)
        return self._recognizer.match_probe(probe, attempt_count=MAX_ATTEMPTS, earlier_probes=earlier_probes)

    def _get_pending_rejection(self, end_time: float) -> Decision | None:
        if self.last_rejection is not None or self._quality_failure is None:
            return self.last_rejection
        if self._quality_failure is Reason.MISPLACED and end_time - self._start_time < MIN_PRESENTATION_DURATION_S:
            return None
        return Decision(self._quality_failure)
