"""The elastic cross-correlation of `compute_similarities`, as ONNX operators."""

import numpy as np

from fvedge.runtime.graphs.builder import Tensor
from fvedge.runtime.matching.cross_correlation import (
    DISPLACEMENT_WEIGHT,
    MAP_CHANNELS,
    MAP_LENGTH,
    MAP_WIDTH,
    MAX_ROLL,
    MAX_SHIFT,
    OVERLAP_GAIN,
    ROLL_COUNT,
    SHIFT_COUNT,
    STRIP_COUNT,
)
from fvedge.runtime.utils.arrays import Array

_COLUMN_SIZE = MAP_WIDTH * MAP_CHANNELS


def add_comparison(probe: Tensor, references: Tensor) -> Tensor:
    """Append the comparison of one vein map with N others.

    Args:
        probe: float32, shape (1, *MAP_SHAPE).
        references: float32, shape (N, *MAP_SHAPE).

    Returns:
        The similarities, shape (N,), multiplied by the scales of both arguments.
    """
    padded_probe = probe.apply_operator("Pad", [0, 0, MAX_ROLL, 0, 0, 0, MAX_ROLL, 0])
    roll_indices = (np.arange(ROLL_COUNT) + np.arange(MAP_WIDTH)[:, None]).astype(np.int32)
    rolled_probe = padded_probe.apply_operator("Gather", roll_indices, axis=2)  # (1, length, width, roll, channels)
    kernel = rolled_probe.apply_operator("Transpose", perm=(0, 2, 4, 1, 3)).reshape(_COLUMN_SIZE, -1)
    column_products = (references.reshape(-1, _COLUMN_SIZE) @ kernel).reshape(-1, MAP_LENGTH**2, ROLL_COUNT)
    rigid = probe.graph.add_constant(_create_strip_matrix()) @ column_products
    rigid = rigid.reshape(-1, STRIP_COUNT, SHIFT_COUNT, ROLL_COUNT)
    displaced = rigid.apply_operator("MaxPool", kernel_shape=(3, 3), pads=(1, 1, 1, 1))
    elastic = rigid.apply_operator("Max", displaced * DISPLACEMENT_WEIGHT).reduce_sum(1)
    return (elastic * OVERLAP_GAIN.T).reduce_max(1, 2, 3, keepdims=False)


def _create_strip_matrix() -> Array:
    """Return the 0/1 matrix that sums the products of (reference column, probe column) pairs by (strip, shift)."""
    strip, shift, reference_column, probe_column = np.ogrid[:STRIP_COUNT, :SHIFT_COUNT, :MAP_LENGTH, :MAP_LENGTH]
    is_in_strip = probe_column // (MAP_LENGTH // STRIP_COUNT) == strip
    is_aligned = reference_column == probe_column + shift - MAX_SHIFT
    matrix: Array = (is_in_strip & is_aligned).reshape(STRIP_COUNT * SHIFT_COUNT, -1).astype(np.float32)
    return matrix
