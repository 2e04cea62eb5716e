"""The counts that an audit collects, and the significance test on them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from fvedge.evaluation.privacy_audit.attacks import ATTACKS, NBIS_ATTACKS
from fvedge.privacy import DEFAULT_EPSILON

CONFIDENCE_LEVEL = 0.95

# These strings are published by `fvedge audit --json`.
UNPROTECTED_METHOD, SYNTHESIS_METHOD, BATCH_METHOD = "unprotected", "redrawn", "batch"
# The settings that must not identify a finger.
DEFAULT_METHODS = (SYNTHESIS_METHOD, BATCH_METHOD)
# A scenario names the attacker's reference image. The source capture of the release is the worst case.
OTHER_CAPTURE, SAME_CAPTURE = "another capture", "the same capture"
SCENARIOS = (OTHER_CAPTURE, SAME_CAPTURE)


class Fidelity(NamedTuple):
    """The similarity between a release and its original.

    Attributes:
        minutiae_retention: The fraction of minutiae that are still detected.
        psnr: The peak signal-to-noise ratio, in dB.
        ssim: The structural similarity.
    """

    minutiae_retention: float
    psnr: float
    ssim: float


def _create_counters() -> dict[str, Counter[str]]:
    return {scenario: Counter() for scenario in SCENARIOS}


@dataclass
class MethodResult:
    """The results of one protection method at one epsilon.

    Attributes:
        method: The name of the method.
        epsilon: The requested budget.
        chance_rates: The rank-1 probability of a random guess, for each release.
        fidelities: The fidelity of each release.
        match_counts: Releases whose mated Bozorth3 score reached the threshold, by scenario and attack.
        rank1_counts: Releases whose finger was ranked first, by scenario and attack.
    """

    method: str
    epsilon: float
    chance_rates: list[float] = field(default_factory=list)
    fidelities: list[Fidelity] = field(default_factory=list)
    match_counts: dict[str, Counter[str]] = field(default_factory=_create_counters)
    rank1_counts: dict[str, Counter[str]] = field(default_factory=_create_counters)

    @property
    def release_count(self) -> int:
        """The number of attacked releases."""
        return len(self.chance_rates)

    @property
    def mean_fidelity(self) -> Fidelity:
        """The mean of each fidelity metric."""
        return Fidelity(*np.mean(self.fidelities, axis=0).tolist())

    @property
    def chance_upper_bound(self) -> int:
        """The rank-1 count that no random attack exceeds, at CONFIDENCE_LEVEL with Bonferroni correction."""
        significance_level = (1 - CONFIDENCE_LEVEL) / (len(ATTACKS) * len(SCENARIOS) * len(DEFAULT_METHODS))
        return int(binom.isf(significance_level, self.release_count, np.mean(self.chance_rates)))

    @property
    def max_match_count(self) -> int:
        """The highest match count of any NBIS attack in any scenario."""
        return max(counts[attack] for counts in self.match_counts.values() for attack in NBIS_ATTACKS)

    @property
    def max_rank1_count(self) -> int:
        """The highest rank-1 count of any attack in any scenario."""
        return max(counts[attack] for counts in self.rank1_counts.values() for attack in ATTACKS)

    @property
    def is_anonymous(self) -> bool:
        """Whether no release matched, and no attack was significantly better than chance."""
        return self.max_match_count == 0 and self.max_rank1_count <= self.chance_upper_bound


@dataclass
class AuditResult:
    """The results of `run_audit`.

    Attributes:
        method_results: The results by (method, epsilon).
        rejection_messages: The path and the reason for each file that is unreadable or not a fingerprint.
    """

    method_results: dict[tuple[str, float], MethodResult] = field(default_factory=dict)
    rejection_messages: list[str] = field(default_factory=list)

    @property
    def default_result(self) -> MethodResult:
        """The result of `protect` with its default settings."""
        return self.method_results[SYNTHESIS_METHOD, DEFAULT_EPSILON]

    @property
    def batch_result(self) -> MethodResult:
        """The result of `protect_batch` with its default settings."""
        return self.method_results[BATCH_METHOD, DEFAULT_EPSILON]

    @property
    def is_anonymous(self) -> bool:
        """Whether no attack succeeded against the default release or the default batch."""
        return self.default_result.is_anonymous and self.batch_result.is_anonymous

    def get_method_result(self, method: str, epsilon: float) -> MethodResult:
        """Return the result of `method` at `epsilon`, which is created on first use."""
        return self.method_results.setdefault((method, epsilon), MethodResult(method, epsilon))
