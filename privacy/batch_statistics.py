"""The differentially private mean attributes of a batch of subjects.

Two batches are neighbors if they have the same number of subjects, and differ in any or all captures of one subject.
Each subject contributes a vector of integers in [0, SENSITIVITY], so neighbors' sums differ by at most SENSITIVITY in
each coordinate.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from fvedge.privacy.attributes import ATTRIBUTE_COUNT, UPPER_BOUNDS, Traits
from fvedge.privacy.k_norm import compute_k_norm_deviation, sample_k_norm_noise
from fvedge.runtime.utils.arrays import Array

SENSITIVITY = 2**16
MAX_BATCH_EPSILON = 50.0  # Equal to the maximum of a per-image release.


def randomize_batch_means(subject_attributes: Sequence[Sequence[Traits]], epsilon: float) -> Traits:
    """Average the attributes over each subject's captures and then over the subjects, and add noise once.

    Args:
        subject_attributes: The attributes of each capture of each subject.
        epsilon: The budget of each subject, at most MAX_BATCH_EPSILON.

    Returns:
        The noisy means. They are not clipped, so the noise adds no bias.
    """
    sums = np.sum([quantize_subject(captures) for captures in subject_attributes], axis=0)
    noisy_sums = sums + np.array(sample_k_norm_noise(ATTRIBUTE_COUNT, SENSITIVITY / Fraction(epsilon)))
    return Traits(*(noisy_sums / (SENSITIVITY * len(subject_attributes)) * UPPER_BOUNDS).tolist())


def quantize_subject(captures: Sequence[Traits]) -> Array:
    """Return the mean attributes of one subject's `captures`, as int64 (5,) in [0, SENSITIVITY]."""
    fractions = np.clip(np.nan_to_num(np.mean(captures, axis=0) / UPPER_BOUNDS), 0, 1)
    return np.asarray(np.rint(fractions * SENSITIVITY), np.int64)


def compute_batch_standard_errors(subject_count: int, epsilon: float) -> Array:
    """Return the standard deviation of the noise in each result of `randomize_batch_means`, as float64 (5,)."""
    return compute_k_norm_deviation(ATTRIBUTE_COUNT, 1 / epsilon) / subject_count * UPPER_BOUNDS
