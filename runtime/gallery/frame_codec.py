"""JPEG encoding of enrollment frames, which are stored so that templates can be extracted again."""

import cv2
import numpy as np

from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import downscale_frame

# A 320x240 frame takes about 15 KB. A noisier or larger frame is encoded at a lower quality to stay near that size.
_JPEG_QUALITIES = (95, 90, 85, 80)
_TARGET_SIZE_BYTES = 20_000


def encode_frame(frame: Array) -> bytes:
    """Downscale and compress a frame for storage.

    Args:
        frame: A gray, BGR or BGRA image.

    Returns:
        An 8-bit grayscale JPEG.
    """
    gray_frame = downscale_frame(frame)
    for quality in _JPEG_QUALITIES:
        jpeg = cv2.imencode(".jpg", gray_frame, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        if jpeg.size <= _TARGET_SIZE_BYTES:
            break
    return jpeg.tobytes()


def decode_frame(jpeg: bytes) -> Array:
    """Decompress a stored frame.

    Args:
        jpeg: The output of `encode_frame`.

    Returns:
        A uint8 array of shape (height, width).
    """
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE))
