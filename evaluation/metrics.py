"""Error rates with counts and 95% confidence intervals. Terms follow ISO/IEC 19795-1."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from fvedge.runtime.utils.arrays import Array


@dataclass(frozen=True)
class Rate:
    """A proportion with its 95% confidence interval.

    Attributes:
        rate: `count / total`, or None if `total` is 0.
        count: Number of events.
        total: Number of trials.
        low: Lower bound of the interval, in [0, 1].
        high: Upper bound of the interval, in [0, 1].
    """

    rate: float | None
    count: int
    total: int
    low: float
    high: float

    @classmethod
    def from_events(cls, events: Array, subject_indices: Array) -> "Rate":
        """Estimate a rate from trials that are correlated within subjects.

        One poor image affects many trials, so each bound is Clopper-Pearson on an effective sample size, which is
        derived from the variance between subjects (Korn and Graubard). Few events say little about that variance, so
        each bound also assumes one more subject whose trials all lie on its side (as Fay and Feuer do for weighted
        counts). With one trial per subject, the interval is exactly Clopper-Pearson.

        Args:
            events: Whether the event occurred in each trial, bool, shape (N,).
            subject_indices: Subject of each trial, non-negative integers, shape (N,).

        Returns:
            The rate and its interval.
        """
        count, total = int(events.sum()), len(events)
        if not total:
            return cls(None, 0, 0, 0.0, 1.0)
        trial_counts, event_counts = np.bincount(subject_indices), np.bincount(subject_indices, events)
        low = 1 - _compute_upper_bound(trial_counts - event_counts, trial_counts)
        return cls(count / total, count, total, low, _compute_upper_bound(event_counts, trial_counts))

    @property
    def complement(self) -> "Rate":
        """The rate of the opposite event."""
        rate = None if self.rate is None else 1 - self.rate
        return Rate(rate, self.total - self.count, self.total, 1 - self.high, 1 - self.low)

    def __str__(self) -> str:
        if self.rate is None:
            return "no trials"
        counts = f"{self.count:,} of {self.total:,}"
        if self.count == 0:
            return f"under {format_percent(self.high)} ({counts})"
        if self.count == self.total:
            return f"over {format_percent(self.low)} ({counts})"
        return f"{format_percent(self.rate)} ({counts}; {format_percent(self.low)} to {format_percent(self.high)})"


def _compute_upper_bound(event_counts: Array, trial_counts: Array) -> float:
    """Return the 97.5% upper bound of a rate, from the counts of each subject."""
    if event_counts.sum() == trial_counts.sum():
        return 1.0
    added_count = np.average(trial_counts, weights=trial_counts)
    event_counts, trial_counts = np.append(event_counts, added_count), np.append(trial_counts, added_count)
    total = trial_counts.sum()
    rate = event_counts.sum() / total
    variance = np.square(event_counts - rate * trial_counts).sum() / total**2
    effective_total = min(total, rate * (1 - rate) / variance)
    return float(betaincinv(rate * effective_total, (1 - rate) * effective_total, 0.975))


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage.

    Args:
        fraction: A value in [0, 1].

    Returns:
        The percentage with at least two decimals, and enough not to round to 0% or 100%. Exactly 0 and 1 have none.
    """
    distance_to_bound = 100 * min(fraction, 1 - fraction)
    decimal_count = max(2, 1 - math.floor(math.log10(distance_to_bound))) if distance_to_bound > 0 else 0
    return f"{100 * fraction:.{decimal_count}f}%"


@dataclass(frozen=True)
class OperatingPoint:
    """The error rates at one decision threshold.

    Attributes:
        threshold: Scores strictly above this value are accepted.
        false_accepts: FMR for verification, FPIR for identification.
        false_rejects: FRR for verification, FNIR for identification.
    """

    threshold: float
    false_accepts: Rate
    false_rejects: Rate


@dataclass(frozen=True)
class EqualErrorRate:
    """The equal error rate (EER).

    Attributes:
        rate: Mean of the false accept and false reject rates at `operating_point`.
        low: The lower of the two rates' lower confidence bounds.
        high: The higher of the two rates' upper confidence bounds.
        operating_point: The point at which the two rates are closest.
    """

    rate: float
    low: float
    high: float
    operating_point: OperatingPoint

    def __str__(self) -> str:
        rejects, accepts = self.operating_point.false_rejects, self.operating_point.false_accepts
        counts = f"{rejects.count:,} of {rejects.total:,} genuine, {accepts.count:,} of {accepts.total:,} impostor"
        if self.rate == 0:
            return f"under {format_percent(self.high)} ({counts})"
        return f"{format_percent(self.rate)} ({counts}; {format_percent(self.low)} to {format_percent(self.high)})"


@dataclass(frozen=True, eq=False)
class ScoreSet:
    """Genuine and impostor scores, with the subject of each probe.

    Attributes:
        genuine_scores: Float, shape (G,); -inf for a trial that produced no score.
        genuine_subjects: Subject indices, shape (G,).
        impostor_scores: Float, shape (I,).
        impostor_subjects: Subject indices, shape (I,).
    """

    genuine_scores: Array
    genuine_subjects: Array
    impostor_scores: Array
    impostor_subjects: Array

    def compute_operating_point(self, threshold: float) -> OperatingPoint:
        """Compute the error rates at a threshold.

        Args:
            threshold: Scores strictly above this value are accepted.

        Returns:
            The operating point.
        """
        return OperatingPoint(
            threshold,
            Rate.from_events(self.impostor_scores > threshold, self.impostor_subjects),
            Rate.from_events(~(self.genuine_scores > threshold), self.genuine_subjects),
        )

    def find_operating_point(self, max_false_accept_rate: float) -> OperatingPoint | None:
        """Find the lowest threshold that meets a target false accept rate.

        Args:
            max_false_accept_rate: The target FMR or FPIR.

        Returns:
            The operating point, or None if the target allows less than one false accept or there is no genuine score.
        """
        impostor_count = len(self.impostor_scores)
        max_false_accepts = min(int(max_false_accept_rate * impostor_count + 1e-9), impostor_count - 1)
        if max_false_accepts < 1 or not len(self.genuine_scores):
            return None
        index = -max_false_accepts - 1
        return self.compute_operating_point(float(np.partition(self.impostor_scores, index)[index]))

    def compute_fnmr(self, threshold: float) -> Rate:
        """Compute the false non-match rate at `threshold`. Unlike the FRR, it excludes the trials without a score."""
        is_scored = np.isfinite(self.genuine_scores)
        return Rate.from_events(self.genuine_scores[is_scored] <= threshold, self.genuine_subjects[is_scored])

    def compute_det_curve(self) -> tuple[Array, Array, Array]:
        """Compute the detection error tradeoff (DET) curve, with every distinct score as a threshold.

        Returns:
            Thresholds in ascending order, false accept rates and false reject rates, each of shape (T,).
        """
        genuine, impostor = np.sort(self.genuine_scores), np.sort(self.impostor_scores)
        thresholds = np.union1d(genuine[np.isfinite(genuine)], impostor)
        false_accept_rates = 1 - np.searchsorted(impostor, thresholds, "right") / len(impostor)
        false_reject_rates = np.searchsorted(genuine, thresholds, "right") / len(genuine)
        return thresholds, false_accept_rates, false_reject_rates

    def compute_eer(self) -> EqualErrorRate | None:
        """Compute the equal error rate.

        Returns:
            The EER, or None if there are no genuine or no impostor scores.
        """
        if not len(self.genuine_scores) or not len(self.impostor_scores):
            return None
        thresholds, false_accept_rates, false_reject_rates = self.compute_det_curve()
        index = int(np.argmin(abs(false_accept_rates - false_reject_rates)))
        point = self.compute_operating_point(float(thresholds[index]))
        return EqualErrorRate(
            float(false_accept_rates[index] + false_reject_rates[index]) / 2,
            min(point.false_accepts.low, point.false_rejects.low),
            max(point.false_accepts.high, point.false_rejects.high),
            point,
        )
