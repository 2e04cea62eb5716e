"""The TensorRT backend. Strongly typed networks give TensorRT 10, 11 and TensorRT for RTX one code path."""

import importlib
import importlib.util
import math
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from fvedge.runtime.errors import BackendError
from fvedge.runtime.inference.gpu import Buffer, DeviceMemory
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import create_progress_bar

_MODULE_NAMES = ("tensorrt", "tensorrt_rtx")
_WORKSPACE_BYTES = 256 * 2**20  # the default limit is all device memory, which a Jetson shares with its CPU


def find_module_name() -> str | None:
    """Return the name of the installed TensorRT module, or None, without importing it."""
    return next((name for name in _MODULE_NAMES if importlib.util.find_spec(name)), None)


@cache
def import_tensorrt() -> Any:
    """Import and return the TensorRT module.

    Raises:
        BackendError: TensorRT is not installed, or is older than version 10.
    """
    name = find_module_name()
    if name is None:
        raise BackendError("TensorRT is not installed")
    module = importlib.import_module(name)
    if name == "tensorrt" and int(module.__version__.split(".")[0]) < 10:
        raise BackendError(f"TensorRT {module.__version__} is installed, and version 10 or later is required")
    return module


def is_rtx() -> bool:
    """Return whether the module is TensorRT for RTX, which builds portable engines without a GPU."""
    return find_module_name() == "tensorrt_rtx"


@cache
def _get_logger() -> Any:
    """Return the process-wide logger. A failing TensorRT call returns None or False, and logs the cause here."""
    trt = import_tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined, misc]
        first_error = ""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.first_error = self.first_error or " ".join(message.split())

    return Logger()


def _call_checked(action: str, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, or raise BackendError with the logged cause if it fails."""
    logger = _get_logger()
    logger.first_error = ""
    result = function(*args)
    if result is None or result is False:
        raise BackendError(f"TensorRT could not {action} ({logger.first_error or 'no error was logged'})")
    return result


def _create_progress_monitor(progress_bar: Any, stop_event: threading.Event | None) -> Any:
    class ProgressMonitor(import_tensorrt().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, *_: Any) -> None: ...

        def phase_finish(self, *_: Any) -> None: ...

        def step_complete(self, *_: Any) -> bool:
            progress_bar.update()
            return not (stop_event and stop_event.is_set())

    return ProgressMonitor()


def _create_profile(builder: Any, network: Any, dimension_ranges: Mapping[str, tuple[int, int, int]]) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if -1 in tuple(tensor.shape):
            ranges = [
                dimension_ranges[tensor.get_dimension_name(axis)] if size == -1 else (size,) * 3
                for axis, size in enumerate(tensor.shape)
            ]
            profile.set_shape(tensor.name, *zip(*ranges, strict=True))
    return profile


def build_engine(
    onnx_model: bytes,
    stop_event: threading.Event | None = None,
    dimension_ranges: Mapping[str, tuple[int, int, int]] | None = None,
) -> bytes:
    """Build an engine at the precision of the ONNX graph's tensor types.

    Args:
        onnx_model: Serialized ONNX model.
        stop_event: Cancels the build when set.
        dimension_ranges: The minimum, typical and maximum size of each dynamic dimension, by its name.

    Returns:
        The serialized engine (plan).

    Raises:
        BackendError: TensorRT is unavailable, parsing or building failed, or the build was canceled.
    """
    trt = import_tensorrt()
    builder = trt.Builder(_get_logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _get_logger())
    _call_checked("parse the model", parser.parse, onnx_model)
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    if dimension_ranges:
        config.add_optimization_profile(_create_profile(builder, network, dimension_ranges))
    if is_rtx():
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # prevents allocations during CUDA graph capture
    with create_progress_bar("Building the TensorRT engine", "step") as progress_bar:
        config.progress_monitor = monitor = _create_progress_monitor(progress_bar, stop_event)
        plan = _call_checked("build an engine", builder.build_serialized_network, network, config)
    del monitor  # referenced until here because the builder holds no reference to it
    return bytes(plan)


class Engine:
    """A `GraphRunner` for a TensorRT engine, on page-locked buffers.

    Args:
        plan: Serialized engine.
        memory: Device memory. The engine takes ownership of it, and closes it.
        resident_shapes: The shape of each resident input, by name. Only these inputs may have dynamic dimensions.
        use_cuda_graph: Whether to capture the copies and the inference as a CUDA graph.

    Raises:
        BackendError: The engine cannot be loaded or executed.
    """

    name = "tensorrt"

    def __init__(
        self,
        plan: bytes,
        memory: DeviceMemory,
        resident_shapes: Mapping[str, tuple[int, ...]] | None = None,
        use_cuda_graph: bool = True,
    ) -> None:
        self._memory = memory
        self._is_closed = False
        self._inputs: list[Buffer] = []
        self._outputs: list[Buffer] = []
        self._resident_addresses: dict[str, int] = {}
        self._runtime = self._engine = self._runtime_config = self._context = None
        try:
            with memory.activate_context():
                self._bind_tensors(*self._load_plan(plan), resident_shapes or {})
                self._enqueue_inference()  # the first run allocates and compiles, which is invalid during a capture
                memory.synchronize_stream()
                self._launch_inference = (
                    memory.capture_graph(self._enqueue_inference) if use_cuda_graph else self._enqueue_inference
                )
        except BaseException:
            self.close()
            raise

    def __call__(self, *inputs: Array) -> list[Array]:
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer.host_array[...] = values
        self._outputs[0].host_array.flat[0] = np.nan  # if the run writes nothing, the old outputs must not be valid
        with self._memory.activate_context():
            self._launch_inference()
            self._memory.synchronize_stream()
        return [output.host_array.copy() for output in self._outputs]

    def write_rows(self, input_name: str, first_row: int, rows: Array) -> None:
        """See `GraphRunner.write_rows`."""
        address = self._resident_addresses[input_name] + first_row * rows[:1].nbytes
        with self._memory.activate_context():
            self._memory.write_array(address, np.ascontiguousarray(rows))

    def close(self) -> None:
        """Destroy the TensorRT objects in dependency order, and free the device memory. It is idempotent."""
        if self._is_closed:
            return
        self._is_closed = True
        with self._memory.activate_context():
            self._context = None
            self._runtime_config = None
            self._engine = None
            self._runtime = None
        self._memory.close()

    def _load_plan(self, plan: bytes) -> tuple[Any, Any]:
        """Return the engine and its execution context."""
        trt = import_tensorrt()
        self._runtime = runtime = trt.Runtime(_get_logger())
        self._engine = engine = _call_checked("load the engine", runtime.deserialize_cuda_engine, plan)
        arguments = []
        if is_rtx():  # by default it compiles kernels for dynamic shapes later, and a CUDA graph would never use them
            self._runtime_config = config = engine.create_runtime_config()
            config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            arguments.append(config)
        self._context = _call_checked("create an execution context", engine.create_execution_context, *arguments)
        return engine, self._context

    def _bind_tensors(self, engine: Any, context: Any, resident_shapes: Mapping[str, tuple[int, ...]]) -> None:
        trt = import_tensorrt()
        for name, shape in resident_shapes.items():
            _call_checked(f"set the shape of {name} to {shape}", context.set_input_shape, name, shape)
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape, dtype = tuple(context.get_tensor_shape(name)), np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            if name in resident_shapes:
                address = self._memory.allocate_zeros(math.prod(shape) * dtype.itemsize)
                self._resident_addresses[name] = address
            else:
                buffer = self._memory.allocate_buffer(shape, dtype)
                buffer.host_array.fill(1)  # a valid input of every graph, for the first run
                is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
                (self._inputs if is_input else self._outputs).append(buffer)
                address = buffer.device_address
            _call_checked(f"bind tensor {name}", context.set_tensor_address, name, address)

    def _enqueue_inference(self) -> None:
        assert self._context is not None
        for buffer in self._inputs:
            self._memory.copy_to_device(buffer)
        _call_checked("run the engine", self._context.execute_async_v3, self._memory.stream)
        for output in self._outputs:
            self._memory.copy_to_host(output)
