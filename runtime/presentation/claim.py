"""Claimed identities, which turn the next presentation into a 1:1 verification."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fvedge.runtime.decision import Decision, Reason
from fvedge.runtime.enrollment import Reference
from fvedge.runtime.errors import InvalidInputError, UnknownPersonError
from fvedge.runtime.extraction import Probe
from fvedge.runtime.gallery import Person
from fvedge.runtime.presentation.protocol import RecognizerProtocol

DEFAULT_CLAIM_TIMEOUT_S = 10.0


@dataclass(frozen=True, eq=False)
class Claim:
    """One claim.

    Attributes:
        identity: The person or the reference to verify against. None matches no finger.
        name: For a reference, the name to report as `Decision.person`.
        timeout_s: The time from `created_at` in which the first attempt must occur.
        created_at: The `time.monotonic` time of the claim.
    """

    identity: Person | Reference | None
    name: str | None
    timeout_s: float
    created_at: float = field(default_factory=lambda: time.monotonic())

    def __post_init__(self) -> None:
        if not (isinstance(self.timeout_s, int | float) and 0 < self.timeout_s < math.inf):
            raise InvalidInputError(f"timeout_s must be a positive number of seconds, got {self.timeout_s!r}.")

    def verify_probe(
        self, recognizer: RecognizerProtocol, probe: Probe, attempt_count: int, earlier_probes: Sequence[Probe]
    ) -> Decision:
        """Compare `probe` with the claimed identity, as one of `attempt_count` attempts, after `earlier_probes`."""
        if isinstance(self.identity, Reference):
            decision = recognizer.verify_reference(
                self.identity, probe, attempt_count=attempt_count, earlier_probes=earlier_probes
            )
            return replace(decision, person=self.name) if decision else decision
        if self.identity is not None:
            with suppress(UnknownPersonError):  # removed after the claim
                return recognizer.match_probe(
                    probe, who=self.identity, attempt_count=attempt_count, earlier_probes=earlier_probes
                )
        return Decision(Reason.UNKNOWN)


class ClaimSlot:
    """Holds the latest claim until a decision consumes it or it expires. It is thread-safe.

    A claim expires by `time.monotonic`, which runs while no frames arrive, or by the frame source's clock, which runs
    faster for a recording.

    Args:
        is_required: Whether a presentation without a claim is rejected instead of identified.

    Attributes:
        is_required: As above.
    """

    def __init__(self, *, is_required: bool) -> None:
        self.is_required = is_required
        self._claim: Claim | None = None
        self._source_age_s = 0.0  # of the claim
        self._last_tick: tuple[float, float] | None = None  # source time, monotonic time
        self._lock = threading.Lock()

    def set_claim(self, claim: Claim) -> None:
        """Replace the current claim."""
        with self._lock:
            self._claim = claim
            # The next tick adds the whole interval since the last one, part of which precedes the claim.
            self._source_age_s = self._last_tick[1] - claim.created_at if self._last_tick else 0.0

    def advance_clock(self, timestamp: float) -> None:
        """Record the `timestamp` of the next tick, in seconds on the source's clock."""
        with self._lock:
            if self._last_tick:
                self._source_age_s += max(timestamp - self._last_tick[0], 0.0)
            self._last_tick = timestamp, time.monotonic()

    def reset_clock(self) -> None:
        """Discard the last timestamp, because the next frame source has another clock."""
        with self._lock:
            self._last_tick = None

    def get_claim(self) -> Claim | None:
        """Return the current claim, or None if there is none or it has expired."""
        with self._lock:
            claim = self._claim
            if claim and max(self._source_age_s, time.monotonic() - claim.created_at) > claim.timeout_s:
                self._claim = None
            return self._claim

    def consume_claim(self, claim: Claim | None) -> None:
        """Discard `claim`, unless a newer one has replaced it."""
        with self._lock:
            if self._claim is claim:
                self._claim = None
