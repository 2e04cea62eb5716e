"""Rate limiting of failed presentations."""

import math
import time
from dataclasses import dataclass

from fvedge.runtime.decision import EXPOSURE_FAILURES, Decision, Reason
from fvedge.runtime.gallery import EventLog

FAILURE_WINDOW_S = 60.0  # a longer interval between two failures resets the failure count
_FAILURE_REASONS = (Reason.UNKNOWN, Reason.PRESENTATION_ATTACK)
# A badly exposed finger that did not match is probably enrolled, but it was compared, so it cannot be unlimited.
_EXPOSURE_FAILURE_WEIGHT = 0.25
_MAX_RESTORED_EVENTS = 1000


@dataclass(frozen=True)
class Pause:
    """The lockout settings.

    Attributes:
        after: Number of consecutive `Reason.UNKNOWN` or `Reason.PRESENTATION_ATTACK` decisions that starts a lockout.
        seconds: Duration of the lockout, during which no finger is matched.
    """

    after: int = 5
    seconds: float = 30.0


class LockoutPolicy:
    """Counts consecutive unknown fingers, and suspends matching when they reach a limit.

    All timestamps are in seconds, on the frame source's clock.

    Args:
        settings: The failure limit and the lockout duration.
        reader_name: The reader whose logged decisions `restore_state` counts.
    """

    def __init__(self, settings: Pause, reader_name: str | None = None) -> None:
        self._reader_name = reader_name
        self._settings = settings
        self._failure_count = 0.0
        self._last_failure_time = -math.inf
        self._lockout_end_time = -math.inf

    def restore_state(self, log: EventLog, timestamp: float) -> None:
        """Replace the state with the one that the logged decisions imply, so that a lockout survives a restart.

        Args:
            log: The event log.
            timestamp: The current time on the frame source's clock.

        Raises:
            StorageError: The log is unreadable. The state is unchanged.
        """
        failure_ages_s = self._read_failure_ages(log)
        self._failure_count = 0
        self._last_failure_time = self._lockout_end_time = -math.inf
        for age_s in reversed(failure_ages_s):
            self.record_decision(Decision(Reason.UNKNOWN), timestamp - age_s)

    def is_locked_out(self, timestamp: float) -> bool:
        """Return whether matching is suspended at `timestamp`."""
        return timestamp < self._lockout_end_time

    def record_decision(self, decision: Decision, timestamp: float) -> None:
        """Update the failure count.

        Args:
            decision: An acceptance resets the count, and a non-match or an attack increments it. A badly exposed
                non-match counts as a fraction of a failure, and other decisions are ignored.
            timestamp: The time of the decision.
        """
        is_badly_exposed_non_match = decision.reason in EXPOSURE_FAILURES and decision.score is not None
        if decision.accepted:
            self._failure_count = 0
        elif decision.reason in _FAILURE_REASONS or is_badly_exposed_non_match:
            weight = _EXPOSURE_FAILURE_WEIGHT if is_badly_exposed_non_match else 1
            is_consecutive = timestamp - self._last_failure_time < FAILURE_WINDOW_S
            self._failure_count = self._failure_count + weight if is_consecutive else weight
            self._last_failure_time = timestamp
            if self._failure_count >= self._settings.after:
                self._failure_count = 0
                self._lockout_end_time = timestamp + self._settings.seconds

    def _read_failure_ages(self, log: EventLog) -> list[float]:
        """Return the age in seconds of each failure since the last acceptance or reset, newest first."""
        now = time.time()
        ages_s: list[float] = []
        max_age_s = max(FAILURE_WINDOW_S, self._settings.seconds)
        # The upper bound tolerates a small backward step of the clock, and excludes events of a clock that was fast.
        for event in log.events(_MAX_RESTORED_EVENTS, before=now + max_age_s):
            age_s = max(now - event.time, 0.0)
            is_own_event = event.reader == self._reader_name
            if (is_own_event and event.event == "granted") or age_s >= max_age_s:
                break
            if is_own_event and event.event == "denied" and event.reason in _FAILURE_REASONS:
                ages_s.append(age_s)
                max_age_s = age_s + FAILURE_WINDOW_S
        return ages_s
