"""The graphs of the export bundle. docs/bundle.md specifies their tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fvedge.runtime.decision import Reason
from fvedge.runtime.extraction import MAP_SCALE, finger_detector, quality
from fvedge.runtime.extraction.frame_texture import get_texture_shape
from fvedge.runtime.extraction.pad import MAX_PRINT_SCORE, PRINT_WEIGHTS
from fvedge.runtime.extraction.pad_features import PAD_FEATURE_COUNT
from fvedge.runtime.graphs import (
    FeatureTensors,
    FixedSizeFrame,
    GraphBuilder,
    Tensor,
    add_comparison,
    add_detection,
    add_extraction,
    add_pattern_discount,
    add_texture,
    concatenate_tensors,
    quantize_vein_map,
)
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE, Model
from fvedge.runtime.matching import DEFAULT_FPIR, WORST_CASE_CALIBRATION
from fvedge.runtime.matching.matcher import NOMINAL_CAPTURE_COUNT
from fvedge.runtime.video import downscale_frame

SCORE_THRESHOLD = -math.log10(DEFAULT_FPIR)
_MAP_SIZE = math.prod(MAP_SHAPE)


@dataclass(frozen=True)
class Gate:
    """A condition for acquiring a frame: a measurement must exceed a minimum. NaN fails every gate.

    Attributes:
        name: The name of the measurement.
        unit: Its unit.
        minimum: The exclusive lower limit.
        reason: The rejection reason if it is not above `minimum`.
        measure: Appends the measurement to a graph, with shape (1,).
    """

    name: str
    unit: str
    minimum: float
    reason: Reason
    measure: Callable[[FeatureTensors], Tensor]


# The conditions of `Extractor.create_probe`, in its order.
GATES = (
    Gate(
        "finger_logit",
        "log odds",
        finger_detector.MIN_FINGER_LOGIT,
        Reason.NO_FINGER,
        lambda features: features.finger_logit,
    ),
    Gate(
        "finger_width",
        "pixels of the downscaled frame",
        quality.MIN_WIDTH_PX,
        Reason.MISPLACED,
        lambda features: features.pose.width,
    ),
    Gate(
        "finger_length",
        "finger widths",
        quality.MIN_LENGTH_TO_WIDTH_RATIO,
        Reason.MISPLACED,
        lambda features: features.pose.length / features.pose.width.clip(1),
    ),
    Gate(
        "tilt_cosine",
        "cosine",
        math.cos(quality.MAX_TILT_RAD),
        Reason.MISPLACED,
        lambda features: features.pose.tilt_cosine,
    ),
    Gate(
        "feature_energy",
        "squared norm of the vein map",
        quality.MIN_FEATURE_ENERGY,
        Reason.BLURRED,
        lambda features: (features.vein_map * features.vein_map).reduce_sum(1, 2, 3, keepdims=False),
    ),
)


def create_extractor_graph(model: Model, frame_shape: tuple[int, int]) -> bytes:
    """Build `extractor.onnx`.

    Args:
        model: Provides the detector and the encoder.
        frame_shape: (height, width) of the raw frames.

    Returns:
        The serialized ONNX model.
    """
    graph = GraphBuilder("extractor")
    raw_frame = graph.add_input("frame", np.uint8, (1, 1, *frame_shape))
    frame = FixedSizeFrame.from_raw_frame(raw_frame, frame_shape)
    finger_logit, outline = add_detection(frame, model)
    features = add_extraction(frame, model, finger_logit, outline)
    texture = add_texture(frame, outline, _get_texture_shape(frame_shape))
    measurements = concatenate_tensors([gate.measure(features) for gate in GATES])
    has_passed = measurements.apply_operator("Greater", np.array([gate.minimum for gate in GATES], np.float32))
    # The first failed gate has the highest rank.
    failure_rank = has_passed.select(0, np.arange(len(GATES), 0, -1, dtype=np.float32)).reduce_max(0)
    is_acquired = failure_rank < 0.5
    vein_map = quantize_vein_map(features.vein_map) / MAP_SCALE
    template = concatenate_tensors([vein_map.reshape(1, -1), features.pad_features, texture], axis=1)
    for name, tensor, shape in (
        ("template", template, (_get_template_size(frame_shape),)),
        ("vein_map", vein_map, MAP_SHAPE),
        ("embedding", features.embedding, (EMBEDDING_SIZE,)),
        ("pad_features", features.pad_features, (PAD_FEATURE_COUNT,)),
    ):  # Zeros match nothing, so a program that ignores `status` still cannot accept a rejected frame.
        graph.add_output(name, is_acquired.select(tensor, 0), np.float32, (1, *shape))
    graph.add_output("status", is_acquired.select(0, len(GATES) + 1 - failure_rank).cast(np.int32), np.int32, (1,))
    graph.add_output("measurements", measurements.reshape(1, -1), np.float32, (1, len(GATES)))
    return graph.serialize_model()


def create_comparator_graph() -> bytes:
    """Return the serialized `comparator.onnx`, which does not depend on the model."""
    graph = GraphBuilder("comparator")
    probe_map = graph.add_input("probe_map", np.float32, (1, *MAP_SHAPE))
    reference_maps = graph.add_input("reference_maps", np.float32, ("N", *MAP_SHAPE))
    graph.add_output("score", _compute_scores(add_comparison(probe_map, reference_maps)), np.float32, ("N",))
    return graph.serialize_model()


def create_verifier_graph(frame_shape: tuple[int, int]) -> bytes:
    """Build `verifier.onnx`: `verify_templates`, then `passes_print_check`.

    Args:
        frame_shape: (height, width) of the raw frames.

    Returns:
        The serialized ONNX model.
    """
    graph, template_size = GraphBuilder("verifier"), _get_template_size(frame_shape)
    probe = graph.add_input("probe_template", np.float32, (1, template_size))
    references = graph.add_input("reference_templates", np.float32, ("N", template_size))
    templates = probe, references
    vein_maps = [template.take_slice(0, axis=1, count=_MAP_SIZE).reshape(-1, *MAP_SHAPE) for template in templates]
    texture_start = _MAP_SIZE + PAD_FEATURE_COUNT
    textures = (template.take_slice(texture_start, axis=1, count=template_size) for template in templates)
    similarities = add_pattern_discount(add_comparison(*vein_maps), *textures)

    # False for the zeros of a rejected frame, which would falsify the PAD baseline, and for NaN.
    is_acquired = (references * references).reduce_sum(1, keepdims=False) > 0
    reference_count = is_acquired.select(1, 0).reduce_sum(0)
    count_penalty = (reference_count / NOMINAL_CAPTURE_COUNT).clip(1).apply_operator("Log") / math.log(10)
    score = _compute_scores(similarities.reduce_max(0)) - count_penalty
    probe_likeness, reference_likeness = (
        (template.take_slice(_MAP_SIZE, axis=1, count=PAD_FEATURE_COUNT) * PRINT_WEIGHTS)
        .reduce_sum(1, keepdims=False)
        .reduce_mean(0)
        for template in templates
    )
    print_score = probe_likeness - reference_likeness
    accepted = is_acquired.select(0, 1).reduce_max(0) < 0.5
    for condition in (score > SCORE_THRESHOLD, print_score < MAX_PRINT_SCORE):
        accepted = accepted.apply_operator("And", condition)
    graph.add_output("accepted", accepted.cast(np.int32), np.int32, (1,))
    graph.add_output("score", score, np.float32, (1,))
    graph.add_output("print_score", print_score, np.float32, (1,))
    return graph.serialize_model()


def _compute_scores(similarities: Tensor) -> Tensor:
    return (similarities - WORST_CASE_CALIBRATION.offset) / WORST_CASE_CALIBRATION.decade_width


def _get_texture_shape(frame_shape: tuple[int, int]) -> tuple[int, int]:
    return get_texture_shape(downscale_frame(np.zeros(frame_shape, np.uint8)).shape)


def _get_template_size(frame_shape: tuple[int, int]) -> int:
    return _MAP_SIZE + PAD_FEATURE_COUNT + math.prod(_get_texture_shape(frame_shape))
