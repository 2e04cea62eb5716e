"""The Sobel edge enhancement of FedPSFV (Eq. 2-4)."""

import cv2
import numpy as np

from fvedge.runtime.utils.arrays import Array

GRADIENT_LIMIT = 100  # T in FedPSFV Eq. 3: larger gradients come from the finger boundary or from reflections


def compute_gradient(roi: Array) -> Array:
    """Compute Ig of FedPSFV Eq. 3-4. The kernel G is transposed, because the finger is horizontal.

    Args:
        roi: uint8, shape (rows, columns).

    Returns:
        The absolute vertical gradient as uint8 of the same shape, with values above GRADIENT_LIMIT set to 0.
    """
    magnitude = cv2.convertScaleAbs(cv2.Sobel(roi, cv2.CV_16S, 0, 1))
    return cv2.threshold(magnitude, GRADIENT_LIMIT, 0, cv2.THRESH_TOZERO_INV)[1]


def stack_channels(roi: Array, gradient: Array) -> Array:
    """Stack `roi` and `roi + gradient` (FedPSFV Eq. 2) as float32, because the sum reaches 355."""
    channels = np.array([roi, gradient], np.float32)
    channels[1] += channels[0]
    return channels


def enhance(crop: Array) -> Array:
    """Compute the encoder's input channels.

    Args:
        crop: The ROI image I: uint8, shape (rows, columns), with the finger horizontal.

    Returns:
        I and I + Ig as float32 of shape (2, rows, columns).
    """
    return stack_channels(crop, compute_gradient(crop))
