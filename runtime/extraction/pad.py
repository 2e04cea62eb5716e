"""Presentation attack detection (PAD): decides whether a finger that matched is bona fide."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fvedge.runtime.decision import Decision, Reason
from fvedge.runtime.extraction.pad_features import PAD_FEATURE_COUNT
from fvedge.runtime.extraction.probe import Probe
from fvedge.runtime.extraction.template import Template
from fvedge.runtime.utils.arrays import Array

# A print has less fine detail, more coarse contrast and a weaker rim than its finger. The band weights sum to more
# than 0, so that a later session, which typically loses contrast in all bands, has a lower score.
PRINT_WEIGHTS = np.array([-1.0, -0.5, 2.0, 0.5, -1.5], np.float32)
# A finger that was enrolled with an unusual appearance later regresses toward the sensor's mean.
SENSOR_BASELINE_WEIGHT = 0.3
# Just above the bona fide scores of the training subjects of SDUMLA, FV-USM and VERA.
MAX_PRINT_SCORE = 0.75
# A sensor whose captures of one finger vary more than those sets' gets a higher threshold, up to a limit.
THRESHOLD_IN_SPREADS, MAX_RAISED_PRINT_SCORE = 4.0, 1.25
PRIOR_SPREAD, PRIOR_DEGREES_OF_FREEDOM = 0.15, 2  # stabilize the estimate from few captures

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Presentation:
    """The input of a PAD detector: a presentation that has matched an enrolled finger.

    Attributes:
        probes: The compared frames, oldest first. The last one matched. Each has a downscaled gray `frame`, an
            `outline` and a `template`.
        references: The templates of the matched finger's enrollment.
        sensor_baseline: The mean of `compute_print_likeness` over the gallery's fingers, or None without a gallery.
        sensor_spread: Its standard deviation between the captures of one finger, or None without a gallery.
    """

    probes: Sequence[Probe]
    references: Sequence[Template]
    sensor_baseline: float | None = None
    sensor_spread: float | None = None


PadDetector: TypeAlias = Callable[[Presentation], object]  # a truthy result means bona fide


def compute_print_likeness(templates: Sequence[Template]) -> float:
    """Project the mean PAD features of `templates` on PRINT_WEIGHTS. The result is NaN if one has no such features."""
    total = 0.0
    for template in templates:
        if template.pad_features is None or template.pad_features.shape != (PAD_FEATURE_COUNT,):
            return math.nan
        total += float(PRINT_WEIGHTS @ template.pad_features)
    return total / len(templates)


def compute_print_score(presentation: Presentation) -> float:
    """Measure how far a presentation deviates from its enrollment in the direction of a print.

    Args:
        presentation: The probes and the matched finger.

    Returns:
        About 0 for a bona fide finger, and NaN if a template has no PAD features. It is the higher of the matching
        frame's score and the mean score of all frames, so that earlier frames cannot conceal a print.
    """
    baseline = compute_print_likeness(presentation.references)
    if presentation.sensor_baseline is not None:
        baseline += SENSOR_BASELINE_WEIGHT * (presentation.sensor_baseline - baseline)
    likenesses = [compute_print_likeness([probe.template]) for probe in presentation.probes]
    return max(sum(likenesses) / len(likenesses), likenesses[-1]) - baseline


def passes_print_check(presentation: Presentation) -> bool:
    """The built-in `PadDetector`: return whether `compute_print_score` is within this sensor's threshold."""
    spread = presentation.sensor_spread
    if spread is None:
        baseline = SensorBaseline()
        baseline.add_finger(0, presentation.references)
        spread = baseline.get_spread()
    threshold = min(max(MAX_PRINT_SCORE, THRESHOLD_IN_SPREADS * spread), MAX_RAISED_PRINT_SCORE)
    return compute_print_score(presentation) <= threshold


def apply_pad_detectors(decision: Decision, presentation: Presentation, detectors: Iterable[PadDetector]) -> Decision:
    """Run detectors until one of them does not confirm a bona fide presentation.

    Args:
        decision: The decision for a finger that matched: an acceptance, or a denial of that person's access.
        presentation: The probes and the matched finger.
        detectors: The detectors, in order.

    Returns:
        `decision` if all results are truthy. Otherwise a denial: `Reason.PRESENTATION_ATTACK`, or `Reason.FAULT` if
        a detector raised an exception.
    """
    try:
        if all(_run_detector(detector, presentation) for detector in detectors):
            return decision
        reason = Reason.PRESENTATION_ATTACK
    except Exception:
        _logger.exception("A PAD detector raised an exception, so access is denied")
        reason = Reason.FAULT
    return decision.deny_access(reason) if decision.accepted else replace(decision, reason=reason)


def _run_detector(detector: PadDetector, presentation: Presentation) -> bool:
    result = detector(presentation)
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):  # truthy, but not run
        raise TypeError(f"A PAD detector must return its result synchronously, got {result!r}.")
    return bool(result)


class SensorBaseline:
    """Running statistics of `compute_print_likeness` over the enrolled fingers."""

    def __init__(self) -> None:
        # For each finger, and summed over them: the mean, the sum of squared deviations, the degrees of freedom.
        self._statistics: dict[int, Array] = {}
        self._totals = np.zeros(3)

    def add_finger(self, finger_id: int, templates: Sequence[Template]) -> None:
        """Include a finger with at least one template. It is ignored if it has no PAD features."""
        likenesses = [compute_print_likeness([template]) for template in templates]
        if math.isfinite(mean := sum(likenesses) / len(likenesses)):
            squared_deviation = sum((likeness - mean) ** 2 for likeness in likenesses)
            self._statistics[finger_id] = np.array([mean, squared_deviation, len(likenesses) - 1])
            self._totals += self._statistics[finger_id]

    def remove_finger(self, finger_id: int) -> None:
        """Exclude a finger, if it was included."""
        self._totals -= self._statistics.pop(finger_id, 0.0)

    def get_mean(self) -> float | None:
        """Return the mean over the fingers, or None without fingers."""
        return float(self._totals[0]) / len(self._statistics) if self._statistics else None

    def get_spread(self) -> float:
        """Return the pooled standard deviation between the captures of one finger."""
        _, squared_deviation, degrees_of_freedom = self._totals.tolist()
        squared_deviation += PRIOR_DEGREES_OF_FREEDOM * PRIOR_SPREAD**2
        return math.sqrt(squared_deviation / (degrees_of_freedom + PRIOR_DEGREES_OF_FREEDOM))
