"""Conversion of a float32 model to the deployed model: the requested precision, and the CPU graph."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import onnx

from fvedge.export.calibration_data import load_user_inputs, render_synthetic_inputs
from fvedge.export.cpu_optimization import QuantizationScope, optimize_for_cpu
from fvedge.export.drift import DriftEvaluator, ScoreDrift
from fvedge.export.quantization import convert_to_float16, quantize_to_int8, simulate_float16
from fvedge.runtime.errors import ModelError
from fvedge.runtime.inference import CPU_GRAPH_KEY, PRECISION_KEY, Model, Session, merge_weights

# The CPU graph is enabled by default, so its drift must be too small to affect the error rates measurably.
CPU_GRAPH_TOLERANCE_FACTOR = 0.2

T = TypeVar("T")


def convert_model(source: Model, precision: str, frames_directory: Path | None) -> tuple[Model, dict[str, ScoreDrift]]:
    """Convert a model, and validate each new graph against the source.

    Args:
        source: A float32 model.
        precision: "fp32", "fp16" or "int8". An int8 model has no separate CPU graph.
        frames_directory: Frames for calibration and validation, or None to use synthetic frames.

    Returns:
        The new model, and the score drift of each new graph by its description.

    Raises:
        InvalidInputError: `frames_directory` has too few usable frames.
        ModelError: The score drift exceeds the tolerance.
    """
    onnx_model = onnx.load_from_string(source.data)
    metadata = {key: value for key, value in source.metadata.items() if key != CPU_GRAPH_KEY}
    calibration_set, validation_set = (
        load_user_inputs(frames_directory, source) if frames_directory else (None, render_synthetic_inputs(seed=0))
    )
    evaluator = DriftEvaluator(Session(source.data), validation_set)
    drifts = {}

    def select_candidate(candidates: Iterable[tuple[str, bytes, T]], tolerance_factor: float = 1) -> T:
        """Return the result of the first (description, model to validate, result) tuple that is within tolerance."""
        for description, serialized_model, result in candidates:
            drift = evaluator.measure_drift(Session(serialized_model))
            if drift.is_within_tolerance(tolerance_factor):
                drifts[description] = drift
                return result
        raise ModelError(f"Conversion to {description} exceeds the tolerance: {drift}; use a higher --precision.")

    if precision == "int8":
        calibration_inputs = (calibration_set or render_synthetic_inputs(seed=1)).input_tensors
        int8_models = (
            (description, quantize_to_int8(onnx_model, calibration_inputs, embedding_only))
            for description, embedding_only in (("int8", False), (QuantizationScope.EMBEDDING_ONLY.value, True))
        )
        converted_model = select_candidate(
            (description, model.SerializeToString(), model) for description, model in int8_models
        )
    else:
        cpu_graphs = ((f"CPU graph, {scope.value}", optimize_for_cpu(onnx_model, scope)) for scope in QuantizationScope)
        cpu_graph = select_candidate(
            ((description, merge_weights(graph, source.data), graph) for description, graph in cpu_graphs),
            CPU_GRAPH_TOLERANCE_FACTOR,
        )
        metadata[CPU_GRAPH_KEY] = base64.b64encode(cpu_graph).decode()
        converted_model = onnx_model
        if precision == "fp16":
            simulated_model = simulate_float16(onnx_model).SerializeToString()
            converted_model = select_candidate([("fp16", simulated_model, convert_to_float16(onnx_model))])

    onnx.helper.set_model_props(converted_model, metadata | {PRECISION_KEY: precision})
    return Model(converted_model.SerializeToString(), "The exported model"), drifts
