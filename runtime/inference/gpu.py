"""NVIDIA GPU discovery, and the device memory interface."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from fvedge.runtime.errors import BackendError
from fvedge.runtime.utils.arrays import Array

NO_GPU_REASON = "there is no NVIDIA GPU with a working driver"
TURING_COMPUTE_CAPABILITY = "7.5"
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU.

    Attributes:
        name: Product name.
        compute_capability: For example "8.7".
        cuda_version: Highest CUDA major version that the driver supports.
        cuda_minor_version: Its minor version.
    """

    name: str
    compute_capability: str
    cuda_version: int
    cuda_minor_version: int = 0


@cache
def find_gpu() -> Gpu | None:
    """Return the first visible GPU, or None. Queries the driver through ctypes, so no GPU package is imported."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    error_code = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if error_code:
        return None
    return Gpu(name.value.decode(), f"{major.value}.{minor.value}", *divmod(version.value // 10, 100))


def require_gpu() -> Gpu:
    """Return the first visible GPU.

    Raises:
        BackendError: There is no GPU with a working driver.
    """
    if gpu := find_gpu():
        return gpu
    raise BackendError(NO_GPU_REASON)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A pair of equally sized host and device allocations.

    Attributes:
        host_array: Array in page-locked host memory.
        device_address: Device pointer.
    """

    host_array: Array
    device_address: int


class DeviceMemory(Protocol):
    """Buffers and one stream in the GPU's primary context, which PyTorch and the CUDA runtime also use.

    Every method except `activate_context` and `close` must be called inside `activate_context`.

    Attributes:
        stream: CUDA stream handle.
    """

    stream: int

    def activate_context(self) -> AbstractContextManager[None]:
        """Make the primary context current on this thread, and restore the previous context on exit."""

    def allocate_buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        """Allocate an uninitialized buffer of `shape` and `dtype`, valid until `close`."""

    def allocate_zeros(self, byte_count: int) -> int:
        """Allocate device memory without a host copy, enqueue its zeroing, and return its address."""

    def write_array(self, device_address: int, array: Array) -> None:
        """Copy a contiguous `array` to `device_address`, and block until the copy has completed."""

    def copy_to_device(self, buffer: Buffer) -> None:
        """Enqueue a host-to-device copy of `buffer`."""

    def copy_to_host(self, buffer: Buffer) -> None:
        """Enqueue a device-to-host copy of `buffer`."""

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Return a function that enqueues the same operations as `enqueue`, as one CUDA graph where supported."""

    def synchronize_stream(self) -> None:
        """Block until all enqueued operations have completed."""

    def close(self) -> None:
        """Free the buffers and the stream."""
