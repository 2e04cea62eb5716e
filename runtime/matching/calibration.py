"""Score calibration: map a similarity to -log10(FMR), using impostor comparisons within the gallery.

A score of s means that a non-mated probe reaches this similarity to one enrolled finger with a probability of at
most 10**-s.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from fvedge.runtime.utils.arrays import Array

Similarity = TypeVar("Similarity", float, Array)

# Sensors differ in the median impostor similarity, but little in the distribution relative to that median.
# Measured on the training subjects of SDUMLA and FV-USM, and on 40 synthetic sensors:
P99_TO_MEDIAN_RATIO = 1.55  # the 99th percentile, as a multiple of the median
RELATIVE_DECADE_WIDTH = 0.23  # upper bound on the increase for each further 10x in FMR, as a multiple of the median
WORST_CASE_MEDIAN = 0.285  # bounds the impostor tail of the worst of those sensors, a dirty one
MEDIAN_UNCERTAINTY = 0.5  # a median that is estimated from n fingers is increased by about this fraction / sqrt(n)

MIN_TAIL_SAMPLE_COUNT = 50  # smaller galleries have too few samples for a tail fit
MAX_TAIL_SAMPLE_COUNT = 400
TAIL_FRACTION = 0.1
# A finger that is enrolled under two names, or a pair of very similar fingers, must not raise everyone's threshold.
CENSORED_FRACTION = 0.01  # the fit uses only the count of the highest similarities, not their values
OUTLIER_DISTANCE = 5  # from the median, in units of the distance to the 85th percentile; about 1 in 2,000 by chance
MAX_OUTLIER_FRACTION = 0.02
MIN_OUTLIER_ALLOWANCE = 4  # two duplicates, each found from both sides
PRIOR_EXCEEDANCE_COUNT = 6  # the weight of RELATIVE_DECADE_WIDTH, in samples, when a fit is wider than that bound
TAIL_SAFETY_FACTOR = 2  # false matches of similar fingers recur across attempts, so the fit targets half the rate
MIN_RELATIVE_DECADE_WIDTH = 0.13  # lower bound on the fitted tail's width, reached at MAX_TAIL_SAMPLE_COUNT


class ImpostorComparison(NamedTuple):
    """A comparison of an enrolled capture with a finger of another person.

    Attributes:
        similarity: The vein map similarity.
        people: The probe's person and the reference's person.
        finger_keys: The probe's finger and the reference's finger.
    """

    similarity: float
    people: tuple[str, str]
    finger_keys: tuple[int, int]


@dataclass(frozen=True)
class ExponentialTail:
    """An exponential model of the impostor distribution's upper tail.

    Attributes:
        offset: The similarity that has a score of 0.
        decade_width: The increase in similarity that adds 1 to the score.
    """

    offset: float
    decade_width: float

    @classmethod
    def from_median(cls, median: float, relative_decade_width: float = RELATIVE_DECADE_WIDTH) -> "ExponentialTail":
        """Return the tail with a score of 2 at the 99th percentile that is predicted from the impostor `median`."""
        return cls(median * (P99_TO_MEDIAN_RATIO - 2 * relative_decade_width), median * relative_decade_width)

    def compute_score(self, similarity: Similarity) -> Similarity:
        """Return -log10(FMR) for a `similarity`, or for an array of them."""
        score: Similarity = (similarity - self.offset) / self.decade_width
        return score


WORST_CASE_CALIBRATION = ExponentialTail.from_median(WORST_CASE_MEDIAN)


class Calibration:
    """The score mapping of one gallery. Without comparisons it equals WORST_CASE_CALIBRATION.

    Args:
        random_comparisons: Uniformly sampled impostor comparisons, for the median.
        top_comparisons: The best impostor of each of a sample of 1:N searches, for the tail.
        finger_count: Number of fingers in the searched gallery.
    """

    def __init__(
        self,
        random_comparisons: Sequence[ImpostorComparison] = (),
        top_comparisons: Sequence[ImpostorComparison] = (),
        finger_count: int = 0,
    ) -> None:
        self._comparisons = random_comparisons, top_comparisons
        self._finger_count = finger_count
        self._tails = self._fit_tails(random_comparisons, top_comparisons)
        self._cached_exclusion: tuple[str, list[ExponentialTail]] | None = None

    @classmethod
    def from_bytes(cls, data: bytes) -> "Calibration":
        """Return the calibration that `to_bytes` serialized."""
        samples, finger_count = json.loads(data)
        random_comparisons, top_comparisons = (
            [ImpostorComparison(similarity, tuple(people), tuple(keys)) for similarity, people, keys in sample]
            for sample in samples
        )
        return cls(random_comparisons, top_comparisons, finger_count)

    def to_bytes(self) -> bytes:
        """Serialize the comparisons as JSON, without loss."""
        return json.dumps([self._comparisons, self._finger_count], default=float).encode()

    def compute_score(self, similarity: float, excluded_person: str | None = None) -> float:
        """Return the lower of the median-based score and the tail-based score.

        Args:
            similarity: A vein map similarity.
            excluded_person: Comparisons that involve this person are excluded from both fits.
        """
        tails = self._tails if excluded_person is None else self._fit_tails_excluding(excluded_person)
        return min(tail.compute_score(similarity) for tail in tails)

    def _fit_tails_excluding(self, person: str) -> list[ExponentialTail]:
        if not self._cached_exclusion or self._cached_exclusion[0] != person:
            remaining = ([item for item in sample if person not in item.people] for sample in self._comparisons)
            self._cached_exclusion = person, self._fit_tails(*remaining)
        return self._cached_exclusion[1]

    def _fit_tails(
        self, random_comparisons: Sequence[ImpostorComparison], top_comparisons: Sequence[ImpostorComparison]
    ) -> list[ExponentialTail]:
        if not random_comparisons:
            return [WORST_CASE_CALIBRATION]
        median = _estimate_median_upper_bound(random_comparisons)
        if len(top_comparisons) < MIN_TAIL_SAMPLE_COUNT:
            return [ExponentialTail.from_median(median)]
        min_width = np.interp(
            len(top_comparisons),
            (MIN_TAIL_SAMPLE_COUNT, MAX_TAIL_SAMPLE_COUNT),
            (RELATIVE_DECADE_WIDTH, MIN_RELATIVE_DECADE_WIDTH),
        )
        fitted_tail = _fit_exceedances(top_comparisons, self._finger_count, median * RELATIVE_DECADE_WIDTH)
        return [fitted_tail, ExponentialTail.from_median(median, float(min_width))]


def _estimate_median_upper_bound(comparisons: Sequence[ImpostorComparison]) -> float:
    median = max(float(np.median([comparison.similarity for comparison in comparisons])), WORST_CASE_MEDIAN / 2)
    finger_count = len({key for comparison in comparisons for key in comparison.finger_keys})
    return min(median * (1 + MEDIAN_UNCERTAINTY / math.sqrt(finger_count - 1.5)), max(median, WORST_CASE_MEDIAN))


def _fit_exceedances(
    comparisons: Sequence[ImpostorComparison], finger_count: int, prior_width: float
) -> ExponentialTail:
    """Fit an exponential distribution to the top TAIL_FRACTION of the similarities (peaks over threshold)."""
    similarities = _remove_outliers(np.sort([comparison.similarity for comparison in comparisons]))
    tail_count, censored_count = (int(len(similarities) * fraction) for fraction in (TAIL_FRACTION, CENSORED_FRACTION))
    threshold, censoring_level = float(similarities[-tail_count - 1]), similarities[-censored_count - 1]
    observed_count = tail_count - censored_count
    mean_excess = float((np.minimum(similarities[-tail_count:], censoring_level) - threshold).sum()) / observed_count
    decade_width = max(mean_excess * math.log(10) * (1 + 1 / math.sqrt(observed_count)), 1e-3)
    # In a small gallery, one pair of similar fingers would otherwise determine the width.
    decade_width -= max(decade_width - prior_width, 0) / (1 + observed_count / PRIOR_EXCEEDANCE_COUNT)
    offset = threshold - decade_width * math.log10(finger_count / TAIL_FRACTION / TAIL_SAFETY_FACTOR)
    return ExponentialTail(offset, decade_width)


def _remove_outliers(sorted_similarities: Array) -> Array:
    """Remove the few similarities that are far beyond the tail. If there are many, they are the tail, and remain."""
    median, upper_quantile = np.quantile(sorted_similarities, (0.5, 0.85))
    inliers: Array = sorted_similarities[sorted_similarities <= median + OUTLIER_DISTANCE * (upper_quantile - median)]
    max_outlier_count = max(MAX_OUTLIER_FRACTION * len(sorted_similarities), MIN_OUTLIER_ALLOWANCE)
    return inliers if len(sorted_similarities) - len(inliers) <= max_outlier_count else sorted_similarities
