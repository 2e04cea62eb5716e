"""ONNX Runtime sessions, and int8 matrix multiplication."""

import os
from functools import cache
from typing import Any

import cv2
import numpy as np

from fvedge.runtime.inference import onnx_protobuf
from fvedge.runtime.utils.arrays import Array

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
UINT8_ZERO_POINT = np.array(128, np.uint8)
# Without VNNI, pairs of uint8 x int8 products are summed in int16. At this bound the sum, 2 * 255 * 64, still fits.
MAX_SAFE_INT8_WEIGHT = 64
_MAX_OPERAND_BYTES = 250_000  # half of a small L2 cache


def import_onnxruntime() -> Any:
    """Import and return the `onnxruntime` module, with telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import time
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the application imported it first
    return onnxruntime


def has_cuda() -> bool:
    """Return whether the installed ONNX Runtime has the CUDA execution provider."""
    return CUDA_PROVIDER in import_onnxruntime().get_available_providers()


def create_inference_session(onnx_model: bytes, provider: Any) -> Any:
    """Return a single-threaded `InferenceSession` on `provider`, which is a name or a (name, options) tuple."""
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # fatal only: errors are raised as exceptions
    options.add_session_config_entry("session.x64quantprecision", "1")  # prevents int8 overflow without VNNI
    return import_onnxruntime().InferenceSession(onnx_model, options, providers=[provider], enable_fallback=False)


class Session:
    """A single-threaded session for any ONNX graph. For the encoder graph it is the CPU `EncoderBackend`.

    Args:
        onnx_model: Serialized ONNX model.
        provider: ONNX Runtime execution provider.

    Attributes:
        output_names: The names of the graph's outputs, in graph order.
    """

    name = "onnxruntime"

    def __init__(self, onnx_model: bytes, provider: str = CPU_PROVIDER) -> None:
        self._session = create_inference_session(onnx_model, provider)
        self._input_names = [tensor.name for tensor in self._session.get_inputs()]
        self.output_names = [tensor.name for tensor in self._session.get_outputs()]

    def __call__(self, *inputs: Array, **named_inputs: Array) -> list[Array]:
        """Run the graph on inputs given in graph order or by tensor name, and return its outputs in graph order."""
        if inputs:
            named_inputs.update(zip(self._input_names, inputs, strict=False))
        outputs: list[Array] = self._session.run(self.output_names, named_inputs)
        return outputs

    def close(self) -> None:
        """Do nothing: a session can be shared, and is freed on garbage collection."""


@cache
def _get_matmul_session() -> Session:
    input_types = {"left": onnx_protobuf.UINT8, "right": onnx_protobuf.INT8, "zero_point": onnx_protobuf.UINT8}
    return Session(onnx_protobuf.create_single_node_model("MatMulInteger", input_types, onnx_protobuf.INT32))


def multiply_int8_matrices(left_batch: Array, right_batch: Array) -> Array:
    """Compute `(left - UINT8_ZERO_POINT) @ right` exactly for each pair, several times faster than NumPy.

    Args:
        left_batch: uint8, shape (B, ..., K). A strided view is copied in parts that fit in the CPU cache.
        right_batch: int8, shape (B, K, N).

    Returns:
        int32, shape (B, ..., N).
    """
    if cv2.norm(right_batch.reshape(1, -1), cv2.NORM_INF) > MAX_SAFE_INT8_WEIGHT:
        half = right_batch >> 1
        return multiply_int8_matrices(left_batch, half) + multiply_int8_matrices(left_batch, right_batch - half)
    matmul, step = _get_matmul_session(), max(_MAX_OPERAND_BYTES * len(left_batch) // left_batch.size, 1)
    products = []
    for start in range(0, len(left_batch), step):
        right = right_batch[start : start + step]
        left = left_batch[start : start + step].copy().reshape(len(right), -1, right.shape[1])
        products += matmul(left=left, right=right, zero_point=UINT8_ZERO_POINT)
    return np.concatenate(products).reshape(*left_batch.shape[:-1], -1)
