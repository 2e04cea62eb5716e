"""Local contrast normalization, the encoder's first layer."""

import torch
from torch import Tensor, nn

from fvedge.runtime.extraction import ROI_SHAPE


class SeparableResampler(nn.Module):
    """Gaussian downsampling and upsampling as matrix products, which is far cheaper than a wide convolution.

    Args:
        factor: The resampling factor, and the Gaussian's standard deviation in pixels.
    """

    rows_down: Tensor
    rows_up: Tensor
    columns_down: Tensor
    columns_up: Tensor

    def __init__(self, factor: int) -> None:
        super().__init__()
        for axis, size in zip(("rows", "columns"), ROI_SHAPE, strict=True):
            centers = torch.arange(size // factor) * factor + (factor - 1) / 2
            kernel = torch.exp(-0.5 * ((centers[:, None] - torch.arange(size)) / factor) ** 2)
            matrices = {"down": kernel / kernel.sum(1, keepdim=True), "up": (kernel / kernel.sum(0)).T}
            for direction, matrix in matrices.items():
                matrix = matrix.where(matrix > 1e-4, 0)  # smaller weights produce denormals, which are slow
                matrix = matrix / matrix.sum(1, keepdim=True)
                matrix = matrix if axis == "rows" else matrix.T
                self.register_buffer(f"{axis}_{direction}", matrix.contiguous(), persistent=False)

    def downsample(self, images: Tensor) -> Tensor:
        """Reduce (..., *ROI_SHAPE) by the factor along both axes."""
        return self.rows_down @ images @ self.columns_down

    def upsample(self, images: Tensor) -> Tensor:
        """Enlarge a result of `downsample` to (..., *ROI_SHAPE)."""
        return self.rows_up @ images @ self.columns_up


class LocalContrast(nn.Module):
    """Makes the input invariant to illumination and gain: a high-pass of the log, divided by its local RMS."""

    def __init__(self) -> None:
        super().__init__()
        self.illumination, self.contrast = SeparableResampler(4), SeparableResampler(8)

    def forward(self, input_tensor: Tensor) -> Tensor:
        """Normalize float32 (N, C, *ROI_SHAPE), given in gray levels."""
        with torch.autocast(input_tensor.device.type, enabled=False):
            log_input = torch.log(input_tensor + 8)
            detail = log_input - self.illumination.upsample(self.illumination.downsample(log_input))
            gain = 1 / torch.sqrt(self.contrast.downsample(detail * detail) + 1e-4)
            return detail * self.contrast.upsample(gain)
