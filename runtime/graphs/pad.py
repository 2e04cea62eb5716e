"""`compute_pad_features` as ONNX operators."""

import numpy as np

from fvedge.runtime.extraction.pad_features import (
    PAD_BAND_COUNT,
    PAD_COLUMNS,
    PAD_ENERGY_FLOOR,
    PAD_LEVEL_OFFSET,
    PAD_RIM_WEIGHTS,
    PAD_ROWS,
)
from fvedge.runtime.graphs.builder import Tensor, concatenate_tensors

_PYRAMID_KERNEL = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])[None, None] / 256  # of cv2.pyrDown
_LAPLACIAN_KERNEL = np.array([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]], np.float32)


def add_pad_features(roi: Tensor) -> Tensor:
    """Append the PAD features of an `roi` of shape (1, 1, *ROI_SHAPE). The result is (1, PAD_FEATURE_COUNT)."""
    columns = roi.take_slice(PAD_COLUMNS.start, axis=3, count=PAD_COLUMNS.stop - PAD_COLUMNS.start)
    log_roi = (columns + PAD_LEVEL_OFFSET).apply_operator("Log")
    level = log_roi.take_slice(PAD_ROWS.start, axis=2, count=PAD_ROWS.stop - PAD_ROWS.start)
    level = level - level.reduce_mean(2, 3)  # the Laplacian ignores the mean, which would amplify TF32 rounding
    features = []
    for band_index in range(PAD_BAND_COUNT):
        if band_index:
            level = level.pad_reflected(2).apply_operator("Conv", _PYRAMID_KERNEL, strides=(2, 2))
        energy = level.apply_operator("Conv", _LAPLACIAN_KERNEL).apply_operator("Abs").reduce_mean(2, 3)
        features.append((energy + PAD_ENERGY_FLOOR).apply_operator("Log"))
    features.append((log_roi * PAD_RIM_WEIGHTS[:, None]).reduce_sum(2).reduce_mean(3))
    return concatenate_tensors(features, axis=1).reshape(1, -1)
