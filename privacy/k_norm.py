"""The discrete K-norm mechanism for the maximum norm: the mechanism behind the guarantee of a batch.

The noise z is an integer vector with P(z) ∝ exp(-ε · max|z_j| / Δ). If two inputs differ by at most Δ in every
coordinate, the triangle inequality bounds the probability ratio of any output by e^ε. Sampling uses only integer
arithmetic and the operating system's CSPRNG, so the distribution is exact.
"""

import math
import secrets
from fractions import Fraction


def sample_k_norm_noise(dimension: int, scale: Fraction) -> list[int]:
    """Sample an integer vector with P(z) ∝ exp(-max|z_j| / scale).

    The vector is uniform in the cube of radius r, with P(r) ∝ (2r + 1)^d · exp(-r / scale). Summing over the cubes
    that contain z gives a geometric series, which is proportional to the required probability.

    Args:
        dimension: The length d of the vector.
        scale: Δ / ε. Below about `dimension`, the sampler needs many iterations.

    Returns:
        d integers.
    """
    while True:
        # The sum of d + 1 geometric samples has P(r) ∝ (r + 1)···(r + d) · exp(-r / scale). Rejection corrects it.
        radius = sum(sample_geometric(scale) for _ in range(dimension + 1))
        if secrets.randbelow(2**dimension * math.perm(radius + dimension, dimension)) < (2 * radius + 1) ** dimension:
            return [secrets.randbelow(2 * radius + 1) - radius for _ in range(dimension)]


def compute_k_norm_deviation(dimension: int, scale: float) -> float:
    """Return the standard deviation of each coordinate of the noise, for a `scale` much larger than 1."""
    return scale * math.sqrt((dimension + 1) * (dimension + 2) / 3)


def sample_geometric(scale: Fraction) -> int:
    """Sample n ≥ 0 with P(n) ∝ exp(-n / scale), by the method of Canonne, Kamath and Steinke (2020)."""
    remainder, quotient = secrets.randbelow(scale.numerator), 0
    while not _sample_bernoulli_exp(remainder, scale.numerator):
        remainder = secrets.randbelow(scale.numerator)
    while _sample_bernoulli_exp(1, 1):
        quotient += 1
    return (quotient * scale.numerator + remainder) // scale.denominator


def _sample_bernoulli_exp(numerator: int, denominator: int) -> bool:
    """Return True with probability exp(-numerator / denominator), for a ratio in [0, 1]."""
    trial_count = 1
    while secrets.randbelow(denominator * trial_count) < numerator:
        trial_count += 1
    return trial_count % 2 == 1
