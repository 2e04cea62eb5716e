"""The fine detail of a frame in frame coordinates, which reveals a pattern that is fixed on the sensor.

Veins are blurred by tissue, and never lie at exactly the same pixels twice. A scratch, a smear or dust is sharp and
does not move, so it makes the fine detail of two frames correlate at zero displacement.
"""

import math
import struct
from dataclasses import dataclass

import cv2
import numpy as np

from fvedge.runtime.extraction.outline import Outline
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import halve_image

TEXTURE_PIXEL_COUNT = 9000  # at most; the grid keeps the frame's aspect ratio

HIGH_PASS_WINDOW = (5, 5)
LOG_OFFSET = 8  # gray levels; limits the amplification of noise in dark regions
EDGE_MARGIN = 3  # grid pixels; the finger's edges are similar for all subjects
_SHAPE = struct.Struct("<2H")


def get_texture_shape(frame_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the (rows, columns) of the texture grid for a downscaled frame of `frame_shape`."""
    scale = math.sqrt(TEXTURE_PIXEL_COUNT / math.prod(frame_shape))
    return max(int(frame_shape[0] * scale), 1), max(int(frame_shape[1] * scale), 1)


@dataclass(frozen=True, eq=False, repr=False)
class FrameTexture:
    """High-pass filtered log intensity on a small grid. Only its signs are stored.

    Attributes:
        shape: (rows, columns) of the grid.
        sign_bits: uint8, one bit for each pixel in row-major order: 1 where the detail is positive.
        detail: float32 vector, zero outside the finger. None for a stored texture.
    """

    shape: tuple[int, int]
    sign_bits: Array
    detail: Array | None = None

    @classmethod
    def from_frame(cls, gray: Array, outline: Outline) -> "FrameTexture":
        """Filter a downscaled uint8 frame, in which the finger has `outline`."""
        rows, columns = get_texture_shape(gray.shape)
        log_intensity = cv2.log(halve_image(cv2.resize(gray, (2 * columns, 2 * rows)).astype(np.float32)) + LOG_OFFSET)
        detail = log_intensity - cv2.blur(log_intensity, HIGH_PASS_WINDOW)
        sign_bits = np.packbits(detail > 0)
        polygon = outline.to_polygon((rows, columns), EDGE_MARGIN)
        finger_mask = cv2.fillPoly(np.zeros((rows, columns), np.float32), [polygon], (1,))
        return cls((rows, columns), sign_bits, cv2.multiply(detail, finger_mask).ravel())

    @classmethod
    def from_majority(cls, textures: list["FrameTexture"]) -> "FrameTexture":
        """Combine the textures that have the first one's shape by a majority vote, which keeps what they share."""
        shape = textures[0].shape
        signs = np.array([np.unpackbits(texture.sign_bits) for texture in textures if texture.shape == shape])
        return cls(shape, np.packbits(2 * signs.sum(axis=0) + signs[0] > len(signs)))

    @classmethod
    def unpack(cls, data: bytes) -> "FrameTexture":
        """Parse the output of `pack`.

        Raises:
            ValueError: `data` is truncated.
        """
        rows, columns = np.frombuffer(data, "<u2", 2).tolist()
        return cls((rows, columns), np.frombuffer(data, np.uint8, math.ceil(rows * columns / 8), _SHAPE.size))

    def pack(self) -> bytes:
        """Return the shape as two little-endian uint16, then the sign bits: at most 1,129 bytes."""
        return _SHAPE.pack(*self.shape) + self.sign_bits.tobytes()

    def measure_correlation(self, other: "FrameTexture") -> float:
        """Correlate this texture's detail with the signs of `other` at zero displacement.

        Returns:
            A value in [-1, 1]. It is 0 if the grids differ, or if this texture has no `detail`.
        """
        if self.detail is None or self.shape != other.shape:
            return 0.0
        is_positive = np.unpackbits(other.sign_bits, count=len(self.detail)).astype(np.float32)
        signed_sum = 2 * float(self.detail @ is_positive) - float(self.detail.sum())
        return signed_sum / (cv2.norm(self.detail, cv2.NORM_L1) + 1e-9)
