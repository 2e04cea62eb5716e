"""Step 5: add discrete Laplace noise, sampled from the operating system's CSPRNG without a seed.

The noise is integer-valued, because the spacing of floating-point samples leaks the original value.
"""

import math
import os
from collections.abc import Sequence

import numpy as np

from fvedge.privacy.dp_rklap.budget import allocate_budget, compute_noise_scale
from fvedge.privacy.dp_rklap.regions import Region
from fvedge.runtime.utils.arrays import Array

_MAX_GRAY_LEVEL = 255


def add_band_noise(gray: Array, ordered_bands: Sequence[Region], epsilon: float) -> Array:
    """Add Laplace noise to each band, at the scale that its budget allows.

    Args:
        gray: The fingerprint, uint8 (height, width).
        ordered_bands: The result of `order_bands`. Where bands overlap, the earlier one determines the noise.
        epsilon: The noise budget ε2.

    Returns:
        A copy of `gray` with noise in the bands.
    """
    band_epsilons = allocate_budget([band.pixel_count for band in ordered_bands], epsilon)
    noisy_image = gray.copy()
    for band, band_epsilon in reversed(list(zip(ordered_bands, band_epsilons, strict=True))):
        pixels = gray[band.window][band.mask]
        noisy_image[band.window][band.mask] = add_laplace_noise(pixels, compute_noise_scale(pixels.size, band_epsilon))
    return noisy_image


def add_laplace_noise(pixels: Array, scale: float) -> Array:
    """Add discrete Laplace noise, with saturation at 0 and 255.

    Args:
        pixels: uint8 array of any shape.
        scale: The Laplace scale, in gray levels.

    Returns:
        uint8 array of the same shape.
    """
    noise = sample_discrete_laplace(pixels.size, scale).reshape(pixels.shape)
    noisy_pixels: Array = np.clip(pixels + noise, 0, _MAX_GRAY_LEVEL)
    return noisy_pixels.astype(np.uint8)


def sample_discrete_laplace(count: int, scale: float) -> Array:
    """Sample integers with P(n) ∝ exp(-|n| / scale).

    Args:
        count: The number of samples.
        scale: The Laplace scale.

    Returns:
        int16 (count,), clipped to ±255, beyond which every pixel saturates.
    """
    ratio = math.exp(-1 / scale) if scale else 0.0
    tail_probabilities = 2 * ratio ** np.arange(_MAX_GRAY_LEVEL, 0, -1) / (1 + ratio)  # P(|n| ≥ 255), ..., P(|n| ≥ 1)
    thresholds = (tail_probabilities * 2.0**63).astype(np.uint64)
    # The lowest bit is the sign, and the other 63 bits select the magnitude.
    random_bits = np.frombuffer(os.urandom(8 * count), np.uint64)
    magnitude = _MAX_GRAY_LEVEL - np.searchsorted(thresholds, random_bits >> np.uint64(1), "right")
    return np.where(random_bits & np.uint64(1), magnitude, -magnitude).astype(np.int16)
