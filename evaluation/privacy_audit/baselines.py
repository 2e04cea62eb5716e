"""The patent's four methods, for comparison. They return plain arrays, which `share` rejects."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fvedge.privacy.dp_rklap import (
    NOISE_FRACTION,
    ORDERING_FRACTION,
    OrientationField,
    Region,
    add_band_noise,
    add_laplace_noise,
    cluster_minutiae,
    compute_boxes,
    compute_noise_scale,
    compute_union_mask,
    extract_minutiae,
    fit_bands,
    order_bands,
)
from fvedge.runtime.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class NoiseRegions:
    """The results of dp-rklap steps 1 to 3, which all methods and budgets reuse.

    Attributes:
        minutiae: Integer (N, 2) array of (x, y) coordinates.
        boxes: The padded bounding box of each cluster.
        bands: The band inside each box.
    """

    minutiae: Array
    boxes: list[Region]
    bands: list[Region]


def compute_noise_regions(field: OrientationField) -> NoiseRegions:
    """Run dp-rklap steps 1 to 3 on the orientation `field` of a fingerprint."""
    minutiae = extract_minutiae(field)
    boxes = compute_boxes(cluster_minutiae(minutiae), field)
    return NoiseRegions(minutiae, boxes, fit_bands(boxes, field.period))


def _add_masked_noise(gray: Array, mask: Array, epsilon: float) -> Array:
    """Add Laplace noise with a single scale to all masked pixels."""
    noisy_image = gray.copy()
    noisy_image[mask] = add_laplace_noise(gray[mask], compute_noise_scale(int(mask.sum()), epsilon))
    return noisy_image


def _apply_lap(gray: Array, regions: NoiseRegions, epsilon: float) -> Array:
    return _add_masked_noise(gray, np.ones(gray.shape, bool), epsilon)


def _apply_klap(gray: Array, regions: NoiseRegions, epsilon: float) -> Array:
    return _add_masked_noise(gray, compute_union_mask(regions.boxes, gray.shape), epsilon)


def _apply_rklap(gray: Array, regions: NoiseRegions, epsilon: float) -> Array:
    return _add_masked_noise(gray, compute_union_mask(regions.bands, gray.shape), epsilon)


def _apply_dp_rklap(gray: Array, regions: NoiseRegions, epsilon: float) -> Array:
    return add_band_noise(gray, order_bands(regions.bands, ORDERING_FRACTION * epsilon), NOISE_FRACTION * epsilon)


# The names are `method` values of `fvedge audit --json`.
BASELINE_METHODS: dict[str, Callable[[Array, NoiseRegions, float], Array]] = {
    "LAP": _apply_lap,
    "KLAP": _apply_klap,
    "RKLAP": _apply_rklap,
    "dp-rklap": _apply_dp_rklap,
}
