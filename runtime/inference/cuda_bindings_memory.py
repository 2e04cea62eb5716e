"""Device memory through NVIDIA's `cuda-bindings`, with a CUDA graph."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from fvedge.runtime.errors import BackendError
from fvedge.runtime.inference.gpu import Buffer
from fvedge.runtime.utils.arrays import Array


def _check_result(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call's (status, value) tuple, or raise BackendError for an error status."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


class CudaBindingsMemory:
    """A `DeviceMemory` that launches captured operations as one CUDA graph."""

    def __init__(self) -> None:
        _check_result(driver.cuInit(0))
        self._device = _check_result(driver.cuDeviceGet(0))
        self._context = _check_result(driver.cuDevicePrimaryCtxRetain(self._device))
        self._resources = ExitStack()
        with self.activate_context():
            self._stream = _check_result(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._resources.callback(driver.cuStreamDestroy, self._stream)
        self.stream = int(self._stream)

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        _check_result(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def allocate_buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        host = _check_result(driver.cuMemAllocHost(byte_count))
        self._resources.callback(driver.cuMemFreeHost, host)
        host_bytes = np.ctypeslib.as_array((ctypes.c_uint8 * byte_count).from_address(int(host)))
        return Buffer(host_bytes.view(dtype).reshape(shape), self.allocate_zeros(byte_count))

    def allocate_zeros(self, byte_count: int) -> int:
        device = _check_result(driver.cuMemAlloc(byte_count))
        self._resources.callback(driver.cuMemFree, device)
        _check_result(driver.cuMemsetD8Async(device, 0, byte_count, self._stream))
        return int(device)

    def write_array(self, device_address: int, array: Array) -> None:
        _check_result(driver.cuMemcpyHtoDAsync(device_address, array.ctypes.data, array.nbytes, self._stream))
        self.synchronize_stream()

    def copy_to_device(self, buffer: Buffer) -> None:
        _check_result(
            driver.cuMemcpyHtoDAsync(
                buffer.device_address, buffer.host_array.ctypes.data, buffer.host_array.nbytes, self._stream
            )
        )

    def copy_to_host(self, buffer: Buffer) -> None:
        _check_result(
            driver.cuMemcpyDtoHAsync(
                buffer.host_array.ctypes.data, buffer.device_address, buffer.host_array.nbytes, self._stream
            )
        )

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        # In global mode, an allocation on any other thread of the process would invalidate the capture.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _check_result(driver.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
        finally:
            capture_result = driver.cuStreamEndCapture(self._stream)
        graph = _check_result(capture_result)
        self._resources.callback(driver.cuGraphDestroy, graph)
        executable_graph = _check_result(driver.cuGraphInstantiate(graph, 0))
        self._resources.callback(driver.cuGraphExecDestroy, executable_graph)

        def launch_graph() -> None:
            _check_result(driver.cuGraphLaunch(executable_graph, self._stream))

        return launch_graph

    def synchronize_stream(self) -> None:
        _check_result(driver.cuStreamSynchronize(self._stream))

    def close(self) -> None:
        with self.activate_context():
            self._resources.close()
        driver.cuDevicePrimaryCtxRelease(self._device)
