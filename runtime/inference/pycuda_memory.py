"""Device memory through PyCUDA, for systems without `cuda-bindings`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from pycuda import driver

from fvedge.runtime.inference.gpu import Buffer
from fvedge.runtime.utils.arrays import Array

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


class PyCudaMemory:
    """A `DeviceMemory` that enqueues each operation on every call, because PyCUDA does not support CUDA graphs."""

    def __init__(self) -> None:
        driver.init()
        self._context = driver.Device(0).retain_primary_context()
        self._resources: list[Any] = []  # PyCUDA frees an allocation when its last reference is dropped
        with self.activate_context():
            self._stream = driver.Stream(_NON_BLOCKING)
        self.stream: int = self._stream.handle

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        finally:
            driver.Context.pop()

    def allocate_buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        host_array = driver.pagelocked_empty(shape, np.dtype(dtype))
        self._resources.append(host_array.base)
        return Buffer(host_array, self.allocate_zeros(host_array.nbytes))

    def allocate_zeros(self, byte_count: int) -> int:
        self._resources.append(device_allocation := driver.mem_alloc(byte_count))
        driver.memset_d8_async(device_allocation, 0, byte_count, self._stream)
        return int(device_allocation)

    def write_array(self, device_address: int, array: Array) -> None:
        driver.memcpy_htod_async(device_address, array, self._stream)
        self.synchronize_stream()

    def copy_to_device(self, buffer: Buffer) -> None:
        driver.memcpy_htod_async(buffer.device_address, buffer.host_array, self._stream)

    def copy_to_host(self, buffer: Buffer) -> None:
        driver.memcpy_dtoh_async(buffer.host_array, buffer.device_address, self._stream)

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue

    def synchronize_stream(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        with self.activate_context():
            while self._resources:
                self._resources.pop().free()
            del self._stream
