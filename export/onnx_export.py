"""Export of a PyTorch checkpoint to a float32 ONNX model, validated against PyTorch."""

import base64
import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from fvedge.export.calibration_data import render_input
from fvedge.export.graph import store_weights_as_float16
from fvedge.runtime.errors import ModelError
from fvedge.runtime.extraction import make_thumbnail
from fvedge.runtime.graphs import IR_VERSION, OPSET
from fvedge.runtime.inference import (
    DETECTOR_KEY,
    FORMAT_KEY,
    FP32_TOLERANCE,
    MODEL_FORMAT,
    TEST_VECTOR_KEY,
    Session,
    TestVector,
    compute_relative_errors,
)
from fvedge.runtime.utils.arrays import Array
from fvedge.simulator import Sensor
from fvedge.training.checkpoint import load_checkpoint

VALIDATION_FRAME_COUNT = 4
MAX_EXPORT_ERROR = FP32_TOLERANCE / 2

# Tensor names are part of the model file format.
_ENCODER_INPUT_NAMES = ("planes",)
_ENCODER_OUTPUT_NAMES = ("embedding", "vein_map")
_DETECTOR_INPUT_NAMES = ("thumbnail", "aspect")
_DETECTOR_OUTPUT_NAMES = ("verdict", "stations")  # class logits and edge keypoints


def export_network(
    network: torch.nn.Module,
    examples: Sequence[Sequence[Array]],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> tuple[onnx.ModelProto, list[Array]]:
    """Export a network to ONNX. Weights are stored as float16 if the error stays within `MAX_EXPORT_ERROR`.

    Args:
        network: The network, which is switched to evaluation mode.
        examples: The float32 inputs of each validation example. The first example is used for tracing.
        input_names: ONNX names of the inputs.
        output_names: ONNX names of the outputs.

    Returns:
        The ONNX model, and the PyTorch outputs for the first example.

    Raises:
        ModelError: The ONNX outputs differ from those of PyTorch by more than `MAX_EXPORT_ERROR`.
    """
    torch_examples = [tuple(map(torch.from_numpy, example)) for example in examples]
    with torch.no_grad():
        expected_outputs = [[output.numpy() for output in network.eval()(*example)] for example in torch_examples]
    program = torch.onnx.export(
        network,
        torch_examples[0],
        input_names=list(input_names),
        output_names=list(output_names),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # the metadata has stack traces, with the paths of this machine
    model = program.model_proto
    model.ir_version = IR_VERSION
    del model.graph.value_info[:]
    for value_info in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        del value_info.metadata_props[:]

    def compute_max_error(candidate: onnx.ModelProto) -> float:
        session = Session(candidate.SerializeToString())
        actual_outputs = (session(**dict(zip(input_names, example, strict=True))) for example in examples)
        return float(max(map(max, map(compute_relative_errors, actual_outputs, expected_outputs))))

    compressed_model = copy.deepcopy(model)
    store_weights_as_float16(compressed_model)
    if compute_max_error(compressed_model) <= MAX_EXPORT_ERROR:
        return compressed_model, expected_outputs[0]
    if (max_error := compute_max_error(model)) > MAX_EXPORT_ERROR:
        raise ModelError(
            f"The ONNX outputs differ from PyTorch by {max_error:.1%}, expected at most {MAX_EXPORT_ERROR:.1%};"
            " check that the checkpoint's training converged."
        )
    return model, expected_outputs[0]


def export_checkpoint(path: Path) -> bytes:
    """Export the encoder, with the finger detector and a test vector embedded in its metadata.

    Args:
        path: A checkpoint file or its directory.

    Returns:
        The serialized float32 ONNX model, without a CPU graph.

    Raises:
        ModelError: The checkpoint is invalid, or the ONNX outputs differ from those of PyTorch.
    """
    networks = load_checkpoint(path)
    encoder_examples, detector_examples = [], []
    for seed in range(VALIDATION_FRAME_COUNT):
        frame, input_tensor = render_input(Sensor(), seed, seed)
        thumbnail, aspect_ratio = make_thumbnail(frame)
        encoder_examples.append([input_tensor])
        detector_examples.append([thumbnail.astype(np.float32)[None, None], np.array([[aspect_ratio]], np.float32)])
    encoder, encoder_outputs = export_network(
        networks.encoder, encoder_examples, _ENCODER_INPUT_NAMES, _ENCODER_OUTPUT_NAMES
    )
    detector, detector_outputs = export_network(
        networks.detector, detector_examples, _DETECTOR_INPUT_NAMES, _DETECTOR_OUTPUT_NAMES
    )
    test_vector = TestVector(*encoder_examples[0], *encoder_outputs, *detector_examples[0], *detector_outputs)
    metadata = {
        FORMAT_KEY: str(MODEL_FORMAT),
        DETECTOR_KEY: base64.b64encode(detector.SerializeToString()).decode(),
        TEST_VECTOR_KEY: test_vector.to_text(),
    }
    onnx.helper.set_model_props(encoder, networks.get_metadata() | metadata)
    serialized_model: bytes = encoder.SerializeToString()
    return serialized_model
