"""OpenCV backends for the Sobel enhancement."""

from typing import Any

import cv2

from fvedge.runtime.sobel import GRADIENT_LIMIT, enhance, stack_channels
from fvedge.runtime.utils.arrays import Array

cuda: Any = getattr(cv2, "cuda", None)


def has_cuda() -> bool:
    """Return whether OpenCV has CUDA filters and a device. CPU-only builds also define `cv2.cuda`."""
    return hasattr(cuda, "createSobelFilter") and cuda.getCudaEnabledDeviceCount() > 0


class CpuSobel:
    """A `SobelBackend` that calls `sobel.enhance`."""

    name = "opencv"

    def __call__(self, roi: Array) -> Array:
        return enhance(roi)

    def close(self) -> None:
        """Do nothing: this backend has no state."""


class CudaSobel:
    """A `SobelBackend` that computes the gradient on the GPU, bit-identical to `CpuSobel`."""

    name = "opencv-cuda"

    def __init__(self) -> None:
        self._filter = cuda.createSobelFilter(cv2.CV_8UC1, cv2.CV_32FC1, 0, 1)  # uint8 output would lose the sign
        self._roi, self._signed_gradient, self._magnitude, self._thresholded = (cuda.GpuMat() for _ in range(4))

    def __call__(self, roi: Array) -> Array:
        self._roi.upload(roi)
        self._signed_gradient = self._filter.apply(self._roi, self._signed_gradient)
        self._magnitude = cuda.abs(self._signed_gradient, self._magnitude)
        _, self._thresholded = cuda.threshold(
            self._magnitude, GRADIENT_LIMIT, 0, cv2.THRESH_TOZERO_INV, self._thresholded
        )
        return stack_channels(roi, self._thresholded.download())

    def close(self) -> None:
        """Do nothing: OpenCV frees the device matrices on garbage collection."""
