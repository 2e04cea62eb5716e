"""Fidelity metrics between an original image and its release."""

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from fvedge.runtime.errors import require_extra
from fvedge.runtime.utils.arrays import Array

_MAX_DISTANCE_PX = 8
_MAX_ANGLE_DIFFERENCE_DEG = 30


def compute_minutiae_retention(original_minutiae: Array, released_minutiae: Array) -> float:
    """Compute the minutiae retention rate: the fraction of the original minutiae that are detected in the release.

    Args:
        original_minutiae: (N, 3) array of x, y and angle in degrees. Additional columns are ignored.
        released_minutiae: The minutiae of the release, in the same format.

    Returns:
        The fraction paired one-to-one within 8 pixels and 30 degrees, or 1 if `original_minutiae` is empty.
    """
    if not len(original_minutiae):
        return 1.0
    angle_difference = np.abs((original_minutiae[:, None, 2] - released_minutiae[:, 2] + 180) % 360 - 180)
    distance = cdist(original_minutiae[:, :2], released_minutiae[:, :2])
    is_compatible = (distance <= _MAX_DISTANCE_PX) & (angle_difference <= _MAX_ANGLE_DIFFERENCE_DEG)
    return float(is_compatible[linear_sum_assignment(is_compatible, maximize=True)].sum() / len(original_minutiae))


def compute_psnr(original: Array, released: Array) -> float:
    """Return the PSNR between two uint8 images, in dB. It is infinite for identical images."""
    return float("inf") if np.array_equal(original, released) else cv2.PSNR(original, released)


def compute_ssim(original: Array, released: Array) -> float:
    """Compute the mean structural similarity, with the 11x11 Gaussian window (sigma 1.5) of Wang et al.

    Args:
        original: uint8 (height, width).
        released: uint8, of the same shape.

    Returns:
        The SSIM, which is 1 for identical images.

    Raises:
        MissingDependencyError: scikit-image is not installed.
    """
    with require_extra("audit", "The privacy audit"):
        from skimage.metrics import structural_similarity

    ssim = structural_similarity(  # type: ignore[no-untyped-call]
        original, released, data_range=255, gaussian_weights=True, sigma=1.5, use_sample_covariance=False
    )
    return float(ssim)
