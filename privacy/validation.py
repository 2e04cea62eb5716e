"""Rejection of images that are not fingerprints. dp-rklap protects only minutiae, which veins and faces lack."""

import cv2
import numpy as np

from fvedge.privacy.dp_rklap import OrientationField, compute_periodicity, estimate_orientation_field
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.utils.arrays import Array

MAX_PIXELS = 2048 * 2048
_MIN_GRAY_STD = 2
# These limits separate the 640 images of FVC2002 and FVC2004 set B from finger-vein frames of seven sensors and
# scikit-image's sample photos. Areas are in square ridge periods.
_MIN_RIDGE_AREA = 80
_MAX_FOREGROUND_AREA = 16_000
_MIN_RIDGE_FRACTION = 0.25
_MAX_RECTILINEARITY = 0.8  # The FVC images score up to 0.70, and rendered text at least 0.87.


def validate_fingerprint(gray: Array) -> OrientationField:
    """Check that an image contains exactly one fingerprint.

    Args:
        gray: uint8 (height, width).

    Returns:
        The orientation field of the fingerprint.

    Raises:
        InvalidInputError: The image is too large, is blank, has no curved ridges, or contains several fingerprints.
    """
    if gray.size > MAX_PIXELS:
        raise InvalidInputError(
            f"The image must have at most {MAX_PIXELS:,} pixels, got {gray.size:,}; use one finger at 500 dpi."
        )
    if (gray_std := gray.std()) < _MIN_GRAY_STD:
        raise InvalidInputError(
            f"The image is blank (gray-level standard deviation {gray_std:.1f}, minimum {_MIN_GRAY_STD}); "
            "use a fingerprint image."
        )
    field = estimate_orientation_field(gray)
    cell_area = (field.cell_size / field.period) ** 2
    ridge_mask = field.foreground & (compute_periodicity(field) > 0.35) & (field.coherence > 0.25)
    component_sizes = cv2.connectedComponentsWithStats(ridge_mask.astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    largest_ridge_area = component_sizes.max(initial=0) * cell_area
    if largest_ridge_area < _MIN_RIDGE_AREA or ridge_mask.sum() < _MIN_RIDGE_FRACTION * field.foreground.sum():
        raise InvalidInputError(
            "The image contains no fingerprint ridges, and dp-rklap does not protect a finger-vein image or a photo; "
            "share only fingerprints."
        )
    # Stripes, grids and text have two perpendicular orientations, which coincide when the angle is multiplied by 4.
    cosine, sine = field.double_angle[ridge_mask].T
    if abs(np.exp(2j * np.arctan2(sine, cosine)).mean()) > _MAX_RECTILINEARITY:
        raise InvalidInputError("The image contains stripes or text, not curved ridges; use a complete fingerprint.")
    if (foreground_area := field.foreground.sum() * cell_area) > _MAX_FOREGROUND_AREA:
        raise InvalidInputError(
            f"The ridge area must be at most {_MAX_FOREGROUND_AREA:,} square ridge periods, "
            f"got {foreground_area:,.0f}; use one finger per image."
        )
    return field
