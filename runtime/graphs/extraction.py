"""Feature extraction as ONNX operators. Each function names the OpenCV implementation that it reproduces.

The geometry uses no MatMul, because TensorRT may run that in TF32, whose error is a quarter of a pixel.
"""

import base64
from dataclasses import dataclass

import numpy as np

from fvedge.runtime.extraction import KEYPOINT_COUNT, KEYPOINT_POSITIONS, MAP_SCALE, ROI_SHAPE
from fvedge.runtime.extraction.finger_detector import THUMBNAIL_SIZE
from fvedge.runtime.extraction.outline import KEYPOINT_BASIS, RIDGE_PENALTY
from fvedge.runtime.extraction.roi import COLUMN_OFFSETS, MAX_ROI_LENGTH_IN_WIDTHS, POSE_SAMPLE_FRACTIONS, ROW_OFFSETS
from fvedge.runtime.graphs.builder import Tensor, concatenate_tensors
from fvedge.runtime.graphs.frame import Frame, halve_image, round_half_up
from fvedge.runtime.graphs.pad import add_pad_features
from fvedge.runtime.inference import DETECTOR_KEY, Model
from fvedge.runtime.sobel import GRADIENT_LIMIT

_COEFFICIENT_COUNT = len(KEYPOINT_BASIS)
_EPSILON = 1e-6
_SOBEL_KERNEL = np.outer([-1, 0, 1], [1, 2, 1]).astype(np.float32)[None, None]


@dataclass(frozen=True, eq=False)
class OutlineTensors:
    """The attributes of an `Outline`. `edges` has the shape (2, 4), and the others (1,)."""

    vertical: Tensor
    edges: Tensor
    start: Tensor
    end: Tensor

    def evaluate_edges(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the heights of the upper and the lower edge at N `positions`, each of shape (1, N)."""
        centered, heights = positions * 2 - 1, self.edges.take_slice(_COEFFICIENT_COUNT - 1, axis=1)
        for degree in reversed(range(_COEFFICIENT_COUNT - 1)):
            heights = heights * centered + self.edges.take_slice(degree, axis=1)
        return heights.take_slice(0), heights.take_slice(1)

    def get_frame_extent(self, frame: Frame) -> tuple[Tensor, Tensor]:
        """Return the size of `frame` across the finger and along it, in pixels."""
        return self.vertical.select(frame.width, frame.height), self.vertical.select(frame.height, frame.width)


@dataclass(frozen=True, eq=False)
class PoseTensors:
    """The result of `estimate_pose`, with the tilt as its cosine and sine. Each has the shape (1,)."""

    length: Tensor
    width: Tensor
    tilt_cosine: Tensor
    tilt_sine: Tensor


@dataclass(frozen=True, eq=False)
class FeatureTensors:
    """The results for one frame. They are computed even if it contains no finger.

    Attributes:
        finger_logit: The detector's confidence, shape (1,).
        pose: The finger's size and tilt.
        embedding: Shape (1, EMBEDDING_SIZE).
        vein_map: Shape (1, *MAP_SHAPE), before quantization.
        pad_features: Shape (1, PAD_FEATURE_COUNT).
    """

    finger_logit: Tensor
    pose: PoseTensors
    embedding: Tensor
    vein_map: Tensor
    pad_features: Tensor


def add_extraction(frame: Frame, model: Model, finger_logit: Tensor, outline: OutlineTensors) -> FeatureTensors:
    """Append the stages from a downscaled `frame` and the results of `add_detection` to the encoder outputs."""
    pose = _estimate_pose(frame, outline)
    roi = _extract_roi(frame, outline, pose)
    embedding, vein_map = roi.graph.add_network("encoder/", model.data, [_enhance_roi(roi)])
    return FeatureTensors(finger_logit, pose, embedding, vein_map, add_pad_features(roi))


def quantize_vein_map(vein_map: Tensor) -> Tensor:
    """`Template.from_outputs`: return the int8 values of a template, as float32."""
    return (vein_map * MAP_SCALE).apply_operator("Round").clip(-128, 127)


def add_detection(frame: Frame, model: Model) -> tuple[Tensor, OutlineTensors]:
    """`make_thumbnail` and `detect_finger`: return the finger logit, of shape (1,), and the outline."""
    size = 2 * THUMBNAIL_SIZE
    resized = frame.resize_pixels((size, size)).reshape(1, 1, size, size)
    inputs = [round_half_up(halve_image(resized)), (frame.width / frame.height).apply_operator("Log").reshape(1, 1)]
    detector = base64.b64decode(model.metadata[DETECTOR_KEY])
    class_logits, keypoints = resized.graph.add_network("detector/", detector, inputs)
    class_logits, keypoints = class_logits.reshape(2), keypoints.reshape(6, KEYPOINT_COUNT)
    vertical = class_logits.take_slice(1) > 0
    keypoints = vertical.select(keypoints.take_slice(3, count=3), keypoints.take_slice(0, count=3))
    return class_logits.take_slice(0), _fit_outline(vertical, keypoints.take_slice(0, count=2), keypoints.take_slice(2))


def _fit_outline(vertical: Tensor, edge_keypoints: Tensor, coverage: Tensor) -> OutlineTensors:
    """`Outline.fit`. ONNX has no linear solver, so the normal equations are solved by Gauss-Jordan elimination."""
    weighted_basis = ((coverage * coverage + _EPSILON) * KEYPOINT_BASIS).reshape(_COEFFICIENT_COUNT, 1, KEYPOINT_COUNT)
    columns = concatenate_tensors([coverage.graph.add_constant(KEYPOINT_BASIS), edge_keypoints])
    system = (weighted_basis * columns).reduce_sum(2, keepdims=False) + np.pad(RIDGE_PENALTY, ((0, 0), (0, 2)))
    for index, unit_column in enumerate(np.eye(_COEFFICIENT_COUNT)[..., None]):
        column = system.take_slice(index, axis=1)
        system = system - (column - unit_column) * (system.take_slice(index) / column.take_slice(index))
    edges = system.take_slice(_COEFFICIENT_COUNT, axis=1, count=2).apply_operator("Transpose", perm=(1, 0))
    total_coverage = coverage.reduce_sum(1, keepdims=False)
    center = (coverage * KEYPOINT_POSITIONS).reduce_sum(1, keepdims=False) / total_coverage.clip(_EPSILON)
    half_length = total_coverage / (2 * KEYPOINT_COUNT)
    return OutlineTensors(vertical, edges, (center - half_length).clip(0), (center + half_length).clip(upper=1))


def _estimate_pose(frame: Frame, outline: OutlineTensors) -> PoseTensors:
    """`estimate_pose`."""
    frame_height, frame_length = outline.get_frame_extent(frame)
    span, (first, _, last) = outline.end - outline.start, POSE_SAMPLE_FRACTIONS
    upper, lower = outline.evaluate_edges(outline.start + span * np.array(POSE_SAMPLE_FRACTIONS))
    rise = ((upper + lower) * np.array([-0.5, 0, 0.5])).reduce_sum(1, keepdims=False) * frame_height
    run = (span * (last - first) * frame_length).clip(_EPSILON)
    distance = (rise * rise + run * run).apply_operator("Sqrt")
    cosine = run / distance
    width = (lower - upper).reduce_mean(1, keepdims=False) * frame_height * cosine
    return PoseTensors(span * frame_length, width, cosine, rise / distance)


def _extract_roi(frame: Frame, outline: OutlineTensors, pose: PoseTensors) -> Tensor:
    """`extract_roi`. The result has the shape (1, 1, *ROI_SHAPE)."""
    frame_height, frame_length = outline.get_frame_extent(frame)
    window = (pose.width.clip(1) * MAX_ROI_LENGTH_IN_WIDTHS / frame_length).clip(upper=1) * pose.tilt_cosine
    positions = (outline.start + outline.end) / 2 + window * COLUMN_OFFSETS
    upper, lower = outline.evaluate_edges(positions)
    offsets = (lower - upper) * (frame_height * pose.tilt_cosine / 2) * ROW_OFFSETS[:, None]
    along = positions * frame_length - 0.5 - offsets * pose.tilt_sine
    across = (upper + lower) * (frame_height / 2) - 0.5 + offsets * pose.tilt_cosine
    x, y = outline.vertical.select(across, along), outline.vertical.select(along, across)
    grid_shape = len(ROW_OFFSETS), len(COLUMN_OFFSETS)
    roi = halve_image(frame.sample_points(x, y, grid_shape).apply_operator("Round").reshape(1, 1, *grid_shape))
    roi = _mask_margins(roi, (outline.end - outline.start) / window)
    return (roi * 255 / roi.reduce_max(2, 3).clip(1)).apply_operator("Round")


def _mask_margins(roi: Tensor, finger_fraction: Tensor) -> Tensor:
    """Fill the columns outside the central `finger_fraction` with the mean of the nearest column inside it."""
    column_count = ROI_SHAPE[1]
    margin = ((1 - finger_fraction) * (column_count / 2)).apply_operator("Floor").clip(0, column_count // 2 - 1)
    column_means, column_indices = roi.reduce_mean(2), np.arange(column_count, dtype=np.float32)
    for distances in (column_indices, column_indices[::-1]):
        fill_level = margin.apply_operator("Equal", distances).select(column_means, 0).reduce_sum(3)
        roi = margin.apply_operator("Greater", distances).select(fill_level, roi)
    return roi


def _enhance_roi(roi: Tensor) -> Tensor:
    """`sobel.enhance`, FedPSFV Eq. 2-4."""
    magnitude = roi.pad_reflected(1).apply_operator("Conv", _SOBEL_KERNEL).apply_operator("Abs")
    gradient = (magnitude > GRADIENT_LIMIT + 0.5).select(0, magnitude)  # a GPU's convolution is not exact
    return concatenate_tensors([roi, roi + gradient], axis=1)
