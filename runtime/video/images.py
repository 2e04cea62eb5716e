"""Image decoding, conversion to 8-bit grayscale, and downscaling."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.utils.arrays import Array

MIN_SIDE_LENGTH = 32  # pixels
MAX_SIDE_LENGTH = 16_384  # pixels; cv2.remap addresses them with int16
MAX_PIXEL_COUNT = 4096 * 4096
# At this frame size, a finger is still wider than the 64 rows of the encoder's input.
MAX_DOWNSCALED_PIXEL_COUNT = 140_000

# An allowlist, because Pillow decodes some other formats by running external programs.
IMAGE_FORMATS = ("BMP", "PNG", "JPEG", "TIFF", "PPM", "WEBP")

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)


def read_image(path: str | os.PathLike[str] | IO[bytes], formats: tuple[str, ...] = IMAGE_FORMATS) -> Array:
    """Read an image file as 8-bit grayscale. The dimensions are validated before the pixels are decoded.

    Args:
        path: The path of the file, or a binary file object.
        formats: The accepted Pillow format names.

    Returns:
        A uint8 array of shape (height, width), with the EXIF orientation applied.

    Raises:
        InvalidInputError: The file is unreadable, corrupt, in another format, or outside the size limits.
    """
    try:
        # Given a file name, Pillow 12 memory-maps an uncompressed TIFF with the dimensions that it has after rotation.
        with Path(path).open("rb") if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            return _decode_image(file, formats, str(path))
    except Image.DecompressionBombError as error:
        raise InvalidInputError(f"{path} has more than {MAX_PIXEL_COUNT:,} pixels; scale it down.") from error
    except (OSError, ValueError, SyntaxError, cv2.error) as error:
        if cause := getattr(error, "strerror", None):
            raise InvalidInputError(f"Cannot read {path} ({cause.lower()}); check the path.") from error
        raise InvalidInputError(
            f"{path} is not a valid image; expected a complete BMP, PNG, JPEG, TIFF or PGM file."
        ) from error


def convert_to_gray(frame: Array) -> Array:
    """Convert an image to 8-bit grayscale.

    Args:
        frame: An integer or float array of shape (height, width), or with 1, 3 (BGR) or 4 (BGRA) trailing channels.

    Returns:
        A contiguous uint8 array of shape (height, width). It may share memory with `frame`.

    Raises:
        InvalidInputError: `frame` has an unsupported type, dtype or shape, or is outside the size limits.
    """
    if not isinstance(frame, np.ndarray):
        raise InvalidInputError(f"frame must be a NumPy array, got {type(frame).__name__}; read files with read_image.")
    if frame.ndim < 2 or frame.shape[2:] not in ((), (1,), (3,), (4,)) or frame.dtype.kind not in "uif":
        raise InvalidInputError(
            f"frame must be a grayscale, BGR or BGRA image, got a {frame.dtype} array of shape {frame.shape}."
        )
    _validate_size(frame.shape[0], frame.shape[1], "The frame")
    frame = np.ascontiguousarray(frame if frame.dtype == np.uint8 else _convert_to_uint8(frame))
    if frame.shape[2:] in ((3,), (4,)):
        return cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
    return frame.reshape(frame.shape[:2])


def downscale_frame(frame: Array) -> Array:
    """Convert a frame to grayscale, and halve it until it has at most `MAX_DOWNSCALED_PIXEL_COUNT` pixels.

    The operation is idempotent, and never reduces a side below `MIN_SIDE_LENGTH`.

    Args:
        frame: Any image that `convert_to_gray` accepts.

    Returns:
        A uint8 array of shape (height, width).

    Raises:
        InvalidInputError: `frame` is not a valid image.
    """
    gray = convert_to_gray(frame)
    while gray.size > MAX_DOWNSCALED_PIXEL_COUNT and min(gray.shape) >= 2 * MIN_SIDE_LENGTH:
        gray = halve_image(gray)
    return gray


def halve_image(gray: Array) -> Array:
    """Downscale an image by averaging each 2x2 block.

    Args:
        gray: An array of shape (height, width).

    Returns:
        An array of the same dtype, of shape (height // 2, width // 2).
    """
    height, width = gray.shape[0] // 2, gray.shape[1] // 2
    # Cropping to even dimensions gives an exact factor of two, for which OpenCV has a fast path.
    return cv2.resize(gray[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)


def _decode_image(file: IO[bytes], formats: tuple[str, ...], image_name: str) -> Array:
    with Image.open(file, formats=formats) as image:
        _validate_size(image.height, image.width, image_name)
        if image.mode[0] not in "IF" and _has_16_bit_samples(image):
            return convert_to_gray(_decode_deep_color(file))
        oriented_image = ImageOps.exif_transpose(image) or image
        has_high_bit_depth = oriented_image.mode[0] in "IF"
        return convert_to_gray(np.asarray(oriented_image if has_high_bit_depth else oriented_image.convert("L")))


def _has_16_bit_samples(image: ImageFile.ImageFile) -> bool:
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8)
    if image.format not in ("PNG", "PPM") or not image.tile:
        return False
    decoder_arguments = image.tile[0][3]  # the raw mode for PNG, and (raw mode, maximum value) for a deep PPM
    return ";16" in str(decoder_arguments) or (isinstance(decoder_arguments, tuple) and decoder_arguments[-1] == 65535)


def _decode_deep_color(file: IO[bytes]) -> Array:
    """Decode with OpenCV, because Pillow keeps only the high byte of each sample: 4 bits of a 12-bit image."""
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if pixels is None:
        raise ValueError("OpenCV cannot decode the image.")
    return pixels


def _convert_to_uint8(frame: Array) -> Array:
    """Infer the bit depth from the peak value, because cameras store 10-bit and 12-bit samples in uint16."""
    if frame.ndim == 3:
        frame = frame[..., :3]  # exclude the alpha channel from the peak
    values = np.nan_to_num(frame.astype(np.float32), nan=0, posinf=0, neginf=0)
    peak_value = float(cv2.medianBlur(values[::2, ::2], 3).max())  # the median filter excludes hot pixels
    if frame.dtype.kind == "f" and peak_value <= 1:
        full_scale = 1.0
    else:
        full_scale = next((2.0**depth - 1 for depth in _SENSOR_BIT_DEPTHS if peak_value < 2**depth), peak_value)
    return cv2.convertScaleAbs(np.maximum(values, 0), alpha=255 / full_scale)


def _validate_size(height: int, width: int, image_name: str) -> None:
    if height * width > MAX_PIXEL_COUNT:
        raise InvalidInputError(
            f"{image_name} is {width}x{height}, more than {MAX_PIXEL_COUNT:,} pixels; scale it down."
        )
    if min(height, width) < MIN_SIDE_LENGTH or max(height, width) > MAX_SIDE_LENGTH:
        raise InvalidInputError(
            f"{image_name} is {width}x{height}; expected {MIN_SIDE_LENGTH} to {MAX_SIDE_LENGTH:,} pixels per side."
        )
