"""Steps 4 and 5: order the bands with the exponential mechanism, and allocate the privacy budget to them.

The available patent text omits the formulas of both steps. They are reconstructed from its prose and figures.
"""

import math
import secrets
from collections.abc import Sequence

from fvedge.privacy.dp_rklap.regions import Region

# ε1 : ε2 = 1 : 9. The patent does not specify the ratio.
ORDERING_FRACTION = 0.1
NOISE_FRACTION = 1 - ORDERING_FRACTION
MAX_NOISE_SCALE = 256.0

_SYSTEM_RNG = secrets.SystemRandom()


def order_bands(bands: Sequence[Region], epsilon: float) -> list[Region]:
    """Sample bands without replacement, with P_i ∝ I_i · exp(ε1 · u_i / 2k) and u_i = m · I_i / ΣI. [0188]-[0193].

    Args:
        bands: The k bands, which contain m minutiae in total.
        epsilon: The ordering budget ε1.

    Returns:
        The bands in sampling order.
    """
    minutia_count = sum(len(band.minutiae) for band in bands)
    remaining_bands, densities = list(bands), [band.density for band in bands]
    ordered_bands = []
    while len(remaining_bands) > 1:
        gain = epsilon * minutia_count / (sum(densities) * 2 * len(bands))
        index = sample_weighted_index([math.log(density) + gain * density for density in densities])
        ordered_bands.append(remaining_bands.pop(index))
        del densities[index]
    return ordered_bands + remaining_bands


def sample_weighted_index(log_weights: Sequence[float]) -> int:
    """Return index i with probability proportional to exp(log_weights[i]), using the operating system's CSPRNG."""
    max_log_weight = max(log_weights)
    weights = [math.exp(log_weight - max_log_weight) for log_weight in log_weights]
    return _SYSTEM_RNG.choices(range(len(weights)), weights)[0]


def allocate_budget(pixel_counts: Sequence[int], epsilon: float) -> list[float]:
    """Give each band a fraction ω of the remaining budget, from its fraction r of the remaining pixels. [0195]-[0206].

    Args:
        pixel_counts: The size of each band, in sampling order.
        epsilon: The noise budget ε2.

    Returns:
        The budget of each band. The values sum to `epsilon`.
    """
    band_epsilons, remaining_epsilon, remaining_pixels = [], epsilon, sum(pixel_counts)
    for pixel_count in pixel_counts:
        pixel_fraction = pixel_count / remaining_pixels
        budget_fraction = pixel_fraction if pixel_fraction >= 0.5 else min(0.5, pixel_fraction / (1 - pixel_fraction))
        band_epsilons.append(remaining_epsilon * budget_fraction)
        remaining_epsilon -= band_epsilons[-1]
        remaining_pixels -= pixel_count
    return band_epsilons


def compute_noise_scale(pixel_count: int, epsilon: float) -> float:
    """Compute the Laplace scale b = min(Q / ε, 256). [0219].

    Args:
        pixel_count: The size Q of the region.
        epsilon: The budget of the region.

    Returns:
        The scale, in gray levels.
    """
    return pixel_count / epsilon if epsilon * MAX_NOISE_SCALE > pixel_count else MAX_NOISE_SCALE
