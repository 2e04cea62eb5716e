"""The `onnxruntime-gpu` backend."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fvedge.runtime.errors import BackendError
from fvedge.runtime.inference import onnx_protobuf
from fvedge.runtime.inference.onnxruntime_backend import CUDA_PROVIDER, create_inference_session, import_onnxruntime
from fvedge.runtime.utils.arrays import Array

_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int8)": np.int8,
    "tensor(int32)": np.int32,
    "tensor(uint8)": np.uint8,
}


class BoundSession:
    """A `GraphRunner` that launches a CUDA graph over preallocated device buffers.

    ONNX Runtime keeps a CUDA graph for each thread, so every call is forwarded to one thread that the session owns.

    Args:
        onnx_model: Serialized ONNX model.
        resident_shapes: The shape of each resident input, by name. Only these inputs may have dynamic dimensions.
        provider: The execution provider. The CPU provider runs the same code, without a CUDA graph.

    Raises:
        BackendError: The execution provider did not load.
    """

    name = "onnxruntime-gpu"

    def __init__(self, onnx_model: bytes, resident_shapes: Mapping[str, tuple[int, ...]], provider: str) -> None:
        self._device = "cuda" if provider == CUDA_PROVIDER else "cpu"
        self._session: Any = None
        self._copy_session: Any = None
        self._binding: Any = None
        self._tensors: dict[str, Any] = {}
        self._executor = ThreadPoolExecutor(1, "fvedge-onnxruntime")
        try:
            self._executor.submit(self._open_sessions, onnx_model, resident_shapes, provider).result()
        except BaseException:
            self.close()
            raise

    def __call__(self, *inputs: Array) -> list[Array]:
        return self._executor.submit(self._run_graph, inputs).result()

    def write_rows(self, input_name: str, first_row: int, rows: Array) -> None:
        """See `GraphRunner.write_rows`."""
        address = self._tensors[input_name].data_ptr() + first_row * rows[:1].nbytes
        self._executor.submit(self._copy_bytes, np.ascontiguousarray(rows).reshape(-1).view(np.uint8), address).result()

    def close(self) -> None:
        """Stop the thread, and free the device memory."""
        self._executor.shutdown()
        self._binding = self._session = self._copy_session = None
        self._tensors.clear()

    def _open_sessions(self, onnx_model: bytes, resident_shapes: Mapping[str, tuple[int, ...]], provider: str) -> None:
        onnxruntime = import_onnxruntime()
        if provider == CUDA_PROVIDER and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # loads the CUDA libraries that pip installed
        provider_options = {"enable_cuda_graph": "1"} if provider == CUDA_PROVIDER else {}
        self._session = create_inference_session(onnx_model, (provider, provider_options))
        if provider not in self._session.get_providers():  # ONNX Runtime falls back to the CPU with a warning
            raise BackendError("onnxruntime-gpu could not load CUDA and cuDNN")
        copy_model = onnx_protobuf.create_single_node_model(
            "Identity", {"source": onnx_protobuf.UINT8}, onnx_protobuf.UINT8
        )
        self._copy_session = create_inference_session(copy_model, provider)
        self._binding = self._session.io_binding()
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        for tensor in (*inputs, *outputs):
            zeros: Array = np.zeros(resident_shapes.get(tensor.name, tensor.shape), _DTYPES[tensor.type])
            self._tensors[tensor.name] = onnxruntime.OrtValue.ortvalue_from_numpy(zeros, self._device, 0)
        for tensor in inputs:
            self._binding.bind_ortvalue_input(tensor.name, self._tensors[tensor.name])
        for tensor in outputs:
            self._binding.bind_ortvalue_output(tensor.name, self._tensors[tensor.name])
        self._input_names = [tensor.name for tensor in inputs if tensor.name not in resident_shapes]
        self._output_names = [tensor.name for tensor in outputs]

    def _run_graph(self, inputs: tuple[Array, ...]) -> list[Array]:
        for name, values in zip(self._input_names, inputs, strict=True):
            self._tensors[name].update_inplace(np.ascontiguousarray(values))
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        return [self._tensors[name].numpy().copy() for name in self._output_names]

    def _copy_bytes(self, source: Array, address: int) -> None:
        """Run an Identity node whose output is at `address`: an `OrtValue` can only be updated as a whole."""
        binding = self._copy_session.io_binding()
        binding.bind_cpu_input("source", source)
        binding.bind_output("result", self._device, 0, np.uint8, source.shape, address)
        binding.synchronize_inputs()
        self._copy_session.run_with_iobinding(binding)
