"""The features for presentation attack detection (PAD). They depend on the ROI alone, not on the encoder."""

import math

import cv2
import numpy as np

from fvedge.runtime.extraction.roi import ROI_SHAPE
from fvedge.runtime.utils.arrays import Array

PAD_BAND_COUNT = 4
PAD_FEATURE_COUNT = PAD_BAND_COUNT + 1
PAD_LEVEL_OFFSET = 8  # added to the gray level before the logarithm, to limit the noise of dark pixels
PAD_ENERGY_FLOOR = 1e-4
PAD_ROWS, PAD_COLUMNS = slice(8, 56), slice(16, 112)  # the interior of the ROI, without the rim and the masked ends

# The mean of the outermost 4 rows on both sides, less the mean of rows 6 to 9 from each side.
PAD_RIM_WEIGHTS = np.zeros(ROI_SHAPE[0], np.float32)
PAD_RIM_WEIGHTS[:4] = PAD_RIM_WEIGHTS[-4:] = 1 / 8
PAD_RIM_WEIGHTS[6:10] = PAD_RIM_WEIGHTS[-10:-6] = -1 / 8

_LOG_LEVELS = np.log(np.arange(256) + PAD_LEVEL_OFFSET).astype(np.float32)


def compute_pad_features(roi: Array) -> Array:
    """Measure the spatial spectrum and the rim of a finger, in log intensity.

    Args:
        roi: The result of `extract_roi`: uint8, shape ROI_SHAPE.

    Returns:
        float32, shape (PAD_FEATURE_COUNT,). First the log of the mean absolute Laplacian of each level of a Gaussian
        pyramid, from fine to coarse. Then the brightness of the rim, where light leaks around a real finger.
    """
    log_roi = cv2.LUT(roi[:, PAD_COLUMNS], _LOG_LEVELS)
    level, features = log_roi[PAD_ROWS], []
    for band_index in range(PAD_BAND_COUNT):
        level = cv2.pyrDown(level) if band_index else level
        laplacian = cv2.Laplacian(level, -1, ksize=1)[1:-1, 1:-1]
        features.append(math.log(cv2.norm(laplacian, cv2.NORM_L1) / laplacian.size + PAD_ENERGY_FLOOR))
    features.append(float((PAD_RIM_WEIGHTS @ log_roi).sum()) / log_roi.shape[1])
    return np.array(features, np.float32)
