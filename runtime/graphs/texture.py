"""`FrameTexture` and `discount_fixed_pattern` as ONNX operators."""

import numpy as np

from fvedge.runtime.extraction.frame_texture import EDGE_MARGIN, HIGH_PASS_WINDOW, LOG_OFFSET
from fvedge.runtime.extraction.outline import POLYGON_POINT_COUNT
from fvedge.runtime.graphs.builder import Tensor
from fvedge.runtime.graphs.extraction import OutlineTensors
from fvedge.runtime.graphs.frame import Frame, halve_image
from fvedge.runtime.matching.fixed_pattern import (
    MIN_CORRECTED_SIMILARITY,
    MIN_TEXTURE_CORRELATION,
    PATTERN_FRACTION_PER_CORRELATION,
)

# A probe contributes its detail inside the finger, and a reference its signs everywhere. One tensor serves as both,
# because the detail outside the finger is scaled by this factor instead of being removed.
_OUTSIDE_WEIGHT = 1e-6


def add_texture(frame: Frame, outline: OutlineTensors, shape: tuple[int, int]) -> Tensor:
    """Append `FrameTexture.from_frame` on a grid of `shape`. The result has the shape (1, rows * columns)."""
    resized_shape = 2 * shape[0], 2 * shape[1]
    resized = frame.resize_pixels(resized_shape).reshape(1, 1, *resized_shape)
    log_intensity = (halve_image(resized) + LOG_OFFSET).apply_operator("Log")
    padded = log_intensity.pad_reflected(HIGH_PASS_WINDOW[0] // 2)
    detail = (log_intensity - padded.apply_operator("AveragePool", kernel_shape=HIGH_PASS_WINDOW)).reshape(*shape)
    vertical_weights = _compute_weights(outline, shape[::-1]).apply_operator("Transpose", perm=(1, 0))
    return (detail * outline.vertical.select(vertical_weights, _compute_weights(outline, shape))).reshape(1, -1)


def add_pattern_discount(similarities: Tensor, probe_texture: Tensor, reference_textures: Tensor) -> Tensor:
    """Append the correction of N `similarities`, from textures of the shapes (1, P) and (N, P)."""
    signed_sums = ((reference_textures > 0).select(1, -1) * probe_texture).reduce_sum(1, keepdims=False)
    correlations = signed_sums / probe_texture.apply_operator("Abs").reduce_sum(1, keepdims=False).clip(1e-9)
    pattern_fractions = (correlations - MIN_TEXTURE_CORRELATION).clip(0) * PATTERN_FRACTION_PER_CORRELATION
    discounts = (similarities * -1 + 1).clip(0) * pattern_fractions / (pattern_fractions * -1 + 1)
    return (similarities > MIN_CORRECTED_SIMILARITY).select(similarities - discounts, similarities)


def _compute_weights(outline: OutlineTensors, shape: tuple[int, int]) -> Tensor:
    """Rasterize `Outline.to_polygon` as a horizontal finger: 1 inside it, and _OUTSIDE_WEIGHT elsewhere."""
    height, length = shape
    rows, columns = np.arange(height, dtype=np.float32)[:, None], np.arange(length, dtype=np.float32)
    positions = outline.start + (outline.end - outline.start) * np.linspace(0, 1, POLYGON_POINT_COUNT)
    vertex_columns = (positions * length).apply_operator("Round").reshape(-1, 1)
    segment_starts, segment_lengths = _split_segments(vertex_columns)
    segment_fractions = ((segment_starts * -1 + columns) / segment_lengths.clip(1)).clip(0, 1)
    distances = [
        vertex_columns.take_slice(0) * -1 + columns,
        vertex_columns.take_slice(POLYGON_POINT_COUNT - 1) - columns,
    ]
    for edge, inward_sign in zip(outline.evaluate_edges(positions), (1, -1), strict=True):
        vertex_rows = (edge * height + inward_sign * EDGE_MARGIN).apply_operator("Round").reshape(-1, 1)
        edge_rows = vertex_rows.take_slice(0) + (_split_segments(vertex_rows)[1] * segment_fractions).reduce_sum(0)
        distances.append((edge_rows - rows) * -inward_sign)
    return (positions.graph.add_node("Min", *distances) > -0.5).select(1, _OUTSIDE_WEIGHT)


def _split_segments(vertices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start and the extent of each segment between POLYGON_POINT_COUNT `vertices`."""
    starts = vertices.take_slice(0, count=POLYGON_POINT_COUNT - 1)
    return starts, vertices.take_slice(1, count=POLYGON_POINT_COUNT - 1) - starts
