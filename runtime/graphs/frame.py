"""The downscaled frame in a graph, and bilinear sampling from it with a replicated border."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fvedge.runtime.graphs.builder import Tensor, concatenate_tensors
from fvedge.runtime.video import downscale_frame


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame whose size is data, so that one graph with static shapes serves every camera.

    Attributes:
        pixels: float32 gray levels in row-major order, shape (N,). Elements after the last row are never read.
        height: float32, shape (1,).
        width: float32, shape (1,).
    """

    pixels: Tensor
    height: Tensor
    width: Tensor

    def sample_points(self, x: Tensor, y: Tensor, shape: tuple[int, int]) -> Tensor:
        """`cv2.remap`, before rounding. The pixel coordinates `x` and `y` and the result have `shape`."""
        top, bottom, bottom_weight = _find_neighbors(y, self.height)
        upper, lower = self._interpolate_rows((top, bottom), x)
        return upper + (lower - upper) * bottom_weight

    def resize_pixels(self, shape: tuple[int, int]) -> Tensor:
        """`cv2.resize` of a uint8 image, to `shape`.

        It truncates as OpenCV's fixed-point arithmetic does. With exact arithmetic, 7% of the detector's input pixels
        differ by one level, which moves the outline enough to change a score by 0.3.
        """
        row_centers, column_centers = ((np.arange(size) + 0.5) / size for size in shape)
        top, bottom, bottom_weight = _find_neighbors(self.height * row_centers[:, None] - 0.5, self.height)
        rows = self._interpolate_rows((top, bottom), self.width * column_centers[None] - 0.5)
        upper, lower = (
            ((row * 128).apply_operator("Floor") * (weight / 32)).apply_operator("Floor")
            for row, weight in zip(rows, (1 - bottom_weight, bottom_weight), strict=True)
        )
        return round_half_up((upper + lower) / 4)

    def _interpolate_rows(self, row_indices: tuple[Tensor, Tensor], x: Tensor) -> Iterator[Tensor]:
        left, right, right_weight = _find_neighbors(x, self.width)
        for row_index in row_indices:
            first, second = (self._gather_pixels(row_index, column_index) for column_index in (left, right))
            yield first + (second - first) * right_weight

    def _gather_pixels(self, row_index: Tensor, column_index: Tensor) -> Tensor:
        return self.pixels.apply_operator("Gather", (row_index * self.width + column_index).cast(np.int32))


@dataclass(frozen=True, eq=False)
class FixedSizeFrame(Frame):
    """A frame whose `pixels` have the shape (1, 1, height, width), for GridSample, which is faster on a CPU."""

    @classmethod
    def from_raw_frame(cls, raw_frame: Tensor, shape: tuple[int, int]) -> "FixedSizeFrame":
        """Apply `downscale_frame` to a uint8 `raw_frame` of shape (1, 1, *`shape`)."""
        pixels, current_height = raw_frame.cast(np.float32), shape[0]
        height, width = downscale_frame(np.zeros(shape, np.uint8)).shape
        while current_height > height:
            pixels, current_height = round_half_up(halve_image(pixels)), current_height // 2
        return cls(pixels, *(raw_frame.graph.add_constant(np.array([size], np.float32)) for size in (height, width)))

    def sample_points(self, x: Tensor, y: Tensor, shape: tuple[int, int]) -> Tensor:
        """See `Frame.sample_points`."""
        normalized = [((x + 0.5) / self.width * 2 - 1), ((y + 0.5) / self.height * 2 - 1)]
        grid = concatenate_tensors([coordinate.reshape(1, *shape, 1) for coordinate in normalized], axis=3)
        return self.pixels.apply_operator("GridSample", grid, padding_mode="border").reshape(*shape)

    def _gather_pixels(self, row_index: Tensor, column_index: Tensor) -> Tensor:
        """Only `resize_pixels` calls this, so the indices are the two axes of a grid."""
        rows = self.pixels.apply_operator("Squeeze", [0, 1]).apply_operator(
            "Gather", row_index.reshape(-1).cast(np.int32)
        )
        return rows.apply_operator("Gather", column_index.reshape(-1).cast(np.int32), axis=1)


def halve_image(image: Tensor) -> Tensor:
    """Average each 2x2 block of an `image` of shape (1, 1, height, width)."""
    return image.apply_operator("AveragePool", kernel_shape=(2, 2), strides=(2, 2))


def round_half_up(image: Tensor) -> Tensor:
    """Round as OpenCV does when it resizes a uint8 image."""
    return (image + 0.5).apply_operator("Floor")


def _find_neighbors(coordinate: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pixel index before `coordinate`, the index after it, and the weight of the latter."""
    index, last_index = coordinate.apply_operator("Floor"), size - 1
    return index.clip(0, last_index), (index + 1).clip(0, last_index), coordinate - index
