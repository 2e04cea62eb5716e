"""The five capture attributes that a default release reports, and their measurement."""

from typing import NamedTuple

import cv2
import numpy as np

from fvedge.privacy.dp_rklap import estimate_orientation_field
from fvedge.runtime.utils.arrays import Array


class Traits(NamedTuple):
    """The attributes of a fingerprint capture.

    Attributes:
        across: The x coordinate of the foreground centroid, as a fraction of the image width.
        down: The y coordinate of the foreground centroid, as a fraction of the image height.
        brightness: The mean gray level of the foreground.
        contrast: The standard deviation of the foreground's gray levels.
        quality: The mean orientation coherence, from 0 to 1.
    """

    across: float
    down: float
    brightness: float
    contrast: float
    quality: float


ATTRIBUTE_COUNT = len(Traits._fields)
# Every attribute of every image lies between 0 and its upper bound.
UPPER_BOUNDS = np.array(Traits(1, 1, 255, 127.5, 1))
# The ranges of a per-image release cover most FVC images. Narrower ranges reduce the standard error of `estimate`.
MIN_VALUES = np.array(Traits(0.25, 0.25, 50, 10, 0.4))
MAX_VALUES = np.array(Traits(0.75, 0.75, 210, 100, 0.9))
# The largest shift of a mean that dp-rklap causes, among the 8 sensors of FVC2002 and FVC2004 set B, rounded up.
MAX_MEASUREMENT_BIAS = np.array(Traits(0.01, 0.01, 4, 2, 0.09))


def measure_attributes(gray: Array, period: float | None = None, noise_mask: Array | None = None) -> Traits:
    """Measure the attributes of a fingerprint image.

    Args:
        gray: uint8 (height, width).
        period: The ridge period in pixels, or None to estimate it.
        noise_mask: bool (height, width), true where noise was added. These pixels count toward the centroid,
            but not toward brightness, contrast or quality.

    Returns:
        The attributes, not clipped to their ranges.
    """
    if noise_mask is None:
        noise_mask = np.zeros(gray.shape, bool)
    elif not noise_mask.all():  # The noise would raise the foreground threshold above low-contrast ridges.
        gray = _inpaint_pixels(gray, noise_mask)
    field = estimate_orientation_field(gray, period)
    noisy_cells = field.pool_pixels(noise_mask) > 0
    foreground = _select_nonempty_mask(field.foreground | noisy_cells, np.ones_like(noisy_cells))
    clean_cells = _select_nonempty_mask(foreground & ~noisy_cells, foreground)
    eroded_cells = cv2.erode(clean_cells.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    quality = field.coherence[_select_nonempty_mask(eroded_cells, clean_cells)].mean()
    center_y, center_x = (np.argwhere(foreground).mean(axis=0) + 0.5) / foreground.shape
    gray_levels = gray[field.upsample_cells(clean_cells) >= 0.5]
    return Traits(*map(float, (center_x, center_y, gray_levels.mean(), gray_levels.std(), quality)))


def normalize_attributes(attributes: Traits) -> Array:
    """Return the position of each attribute in its range, as float64 (5,), clipped to [0, 1]."""
    positions: Array = np.clip(np.nan_to_num((np.array(attributes) - MIN_VALUES) / (MAX_VALUES - MIN_VALUES)), 0, 1)
    return positions


def denormalize_attributes(positions: Array) -> Traits:
    """Convert normalized `positions`, shape (5,), to attribute values. Positions are not clipped."""
    return Traits(*(MIN_VALUES + positions * (MAX_VALUES - MIN_VALUES)).tolist())


def _inpaint_pixels(gray: Array, mask: Array) -> Array:
    """Replace the masked pixels with the local mean of the unmasked pixels."""
    valid_mask = (~mask).view(np.uint8)
    downscaled_images = (
        cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
        for image in (gray * valid_mask, 255 * valid_mask)
    )
    weighted_sum, weight = (cv2.blur(image.astype(np.float32), (9, 9)) for image in downscaled_images)
    local_mean = cv2.convertScaleAbs((255 * weighted_sum + cv2.mean(gray, valid_mask)[0]) / (weight + 1))
    return cv2.copyTo(gray, valid_mask, cv2.resize(local_mean, gray.shape[::-1]))


def _select_nonempty_mask(mask: Array, fallback: Array) -> Array:
    return mask if mask.any() else fallback
