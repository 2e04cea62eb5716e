"""Vein map comparison by elastic cross-correlation over translation and roll."""

import cv2
import numpy as np

from fvedge.runtime.extraction import MAP_SCALE
from fvedge.runtime.inference import MAP_SHAPE, UINT8_ZERO_POINT, multiply_int8_matrices
from fvedge.runtime.utils.arrays import Array

MAP_LENGTH, MAP_WIDTH, MAP_CHANNELS = MAP_SHAPE
MAX_SHIFT = 8  # cells along the finger, in each direction
MAX_ROLL = 7  # cells around the finger, in each direction; one cell is about 7 degrees
# To tolerate bending and twisting, each strip may deviate from the global alignment by one cell, at a reduced weight.
STRIP_COUNT = 4
DISPLACEMENT_WEIGHT = 0.9

SHIFT_COUNT, ROLL_COUNT = 2 * MAX_SHIFT + 1, 2 * MAX_ROLL + 1
_OVERLAP_FRACTION = np.outer(
    1 - abs(np.arange(-MAX_ROLL, MAX_ROLL + 1)) / MAP_WIDTH, 1 - abs(np.arange(-MAX_SHIFT, MAX_SHIFT + 1)) / MAP_LENGTH
)
# Compensates for partial overlap, so that impostor similarities are about equal at every alignment.
OVERLAP_GAIN = (_OVERLAP_FRACTION**-0.65).astype(np.float32)

_COLUMN_SIZE = MAP_WIDTH * MAP_CHANNELS
_STRIP_SIZE = MAP_LENGTH // STRIP_COUNT * _COLUMN_SIZE
_BATCH_SIZE = 32  # the shifted copies of this many maps fit in the CPU cache
# The roll and shift axes each have one padding element, which separates maps and strips during the dilation.
_PADDED_ROLL_COUNT = ROLL_COUNT + 1
_PADDING_VALUE = -(MAP_SCALE**2)
_DILATION_KERNEL = np.ones((3, 3), np.uint8)
_PADDED_GAIN = np.pad(OVERLAP_GAIN.T, (0, 1))[:, None] / np.float32(MAP_SCALE**2)


def compute_similarities(probe: Array, references: Array) -> Array:
    """Compare one vein map with N others, each at its best alignment.

    Args:
        probe: int8, shape MAP_SHAPE.
        references: int8, shape (N, *MAP_SHAPE), with N >= 1.

    Returns:
        float32 similarities of shape (N,): about 0.2 for non-mated pairs, and up to 1.2 for mated pairs.
    """
    if len(references) > _BATCH_SIZE:
        batches = (references[start : start + _BATCH_SIZE] for start in range(0, len(references), _BATCH_SIZE))
        return np.concatenate([compute_similarities(probe, batch) for batch in batches])
    rigid = _correlate_strips(probe, references)
    displaced = cv2.dilate(rigid.reshape(-1, len(references) * _PADDED_ROLL_COUNT), _DILATION_KERNEL)
    elastic = np.maximum(rigid, DISPLACEMENT_WEIGHT * displaced.reshape(rigid.shape)).sum(axis=0)
    similarities: Array = (elastic * _PADDED_GAIN).max(axis=0).max(axis=1)
    return similarities


def _correlate_strips(probe: Array, references: Array) -> Array:
    """Return each strip's dot product at each alignment: (STRIP_COUNT, SHIFT_COUNT + 1, N, ROLL_COUNT + 1)."""
    count = len(references)
    padded_probe = np.zeros((MAP_LENGTH, MAP_WIDTH + _PADDED_ROLL_COUNT - 1, MAP_CHANNELS), np.int8)
    padded_probe[:, MAX_ROLL : MAX_ROLL + MAP_WIDTH] = probe
    roll_strides = (MAP_CHANNELS, padded_probe.strides[0], 1)
    rolled = np.ndarray((_PADDED_ROLL_COUNT, MAP_LENGTH, _COLUMN_SIZE), np.int8, padded_probe, strides=roll_strides)
    probe_strips = cv2.transpose(rolled.reshape(_PADDED_ROLL_COUNT, -1)).reshape(STRIP_COUNT, _STRIP_SIZE, -1)

    padded_references = np.full((count, MAP_LENGTH + 2 * MAX_SHIFT, MAP_WIDTH, MAP_CHANNELS), UINT8_ZERO_POINT)
    np.bitwise_xor(references.view(np.uint8), UINT8_ZERO_POINT, out=padded_references[:, MAX_SHIFT:-MAX_SHIFT])
    shift_strides = (_STRIP_SIZE, _COLUMN_SIZE, padded_references[0].size, 1)
    reference_strips = np.ndarray(
        (STRIP_COUNT, SHIFT_COUNT, count, _STRIP_SIZE), np.uint8, padded_references, strides=shift_strides
    )

    products = np.empty((STRIP_COUNT, SHIFT_COUNT + 1, count, _PADDED_ROLL_COUNT), np.float32)
    products[:, :SHIFT_COUNT] = multiply_int8_matrices(reference_strips, probe_strips)
    products[:, SHIFT_COUNT] = products[..., ROLL_COUNT] = _PADDING_VALUE
    return products
