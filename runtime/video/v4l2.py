"""The V4L2 requests that OpenCV does not expose. The constants and layouts are those of linux/videodev2.h."""

import fcntl
import itertools
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CID_EXPOSURE = 0x00980911
CID_ANALOGUE_GAIN = 0x009E0903
CAP_VIDEO_CAPTURE = 0x00000001
CAP_VIDEO_M2M = 0x00008000
CAP_IO_MC = 0x20000000  # the device must be configured through the media controller

_CAP_DEVICE_CAPS = 0x80000000
_BUF_TYPE_VIDEO_CAPTURE = 1
_POINTER_SIZE = struct.calcsize("P")
_CAPABILITY = struct.Struct("16s32s32xIII12x")  # driver, card, version, capabilities, device_caps
_FORMAT_DESCRIPTION = struct.Struct("II36xI16x")  # index, type, pixelformat
_FORMAT = struct.Struct(f"I{_POINTER_SIZE - 4}xI4xI4xI180x")  # type, width, pixelformat, bytesperline
_CONTROL = struct.Struct("Ii")  # id, value
VIDIOC_QUERYCAP = 0x80005600 | _CAPABILITY.size << 16
VIDIOC_ENUM_FMT = 0xC0005602 | _FORMAT_DESCRIPTION.size << 16
VIDIOC_G_FMT = 0xC0005604 | _FORMAT.size << 16
VIDIOC_S_CTRL = 0xC000561C | _CONTROL.size << 16

# In the first plane of each uncompressed format that OpenCV decodes.
_BYTES_PER_PIXEL = {
    **dict.fromkeys(("GREY", "YU12", "YV12", "NV12", "NV21", "411P", "BA81", "GBRG", "GRBG"), 1),
    **dict.fromkeys(("Y10", "Y12", "Y16", "YUYV", "UYVY"), 2),
    **dict.fromkeys(("RGB3", "BGR3"), 3),
    **dict.fromkeys(("XR24", "AR24"), 4),
}
DECODABLE_FORMATS = frozenset({*_BYTES_PER_PIXEL, "MJPG", "JPEG", "S910"})


@dataclass(frozen=True)
class DeviceInfo:
    """The properties of a V4L2 device node.

    Attributes:
        driver: The name of the kernel driver.
        card: The name of the device.
        capabilities: The V4L2_CAP_* flags of this node.
        pixel_formats: The FourCC codes in which it captures.
    """

    driver: str
    card: str
    capabilities: int
    pixel_formats: tuple[str, ...]


def query_device(path: Path) -> DeviceInfo | None:
    """Return the properties of the device node `path`, or None if it cannot be opened or is not a V4L2 device."""
    try:
        driver, card, _, all_flags, node_flags = _send_request(path, VIDIOC_QUERYCAP, _CAPABILITY, b"", b"", 0, 0, 0)
    except OSError:
        return None
    pixel_formats = []
    with suppress(OSError):  # EINVAL follows the last format
        for index in itertools.count():
            fields = _send_request(path, VIDIOC_ENUM_FMT, _FORMAT_DESCRIPTION, index, _BUF_TYPE_VIDEO_CAPTURE, 0)
            pixel_formats.append(decode_fourcc(fields[2]))
    driver, card = (name.partition(b"\0")[0].decode(errors="replace") for name in (driver, card))
    return DeviceInfo(driver, card, node_flags if all_flags & _CAP_DEVICE_CAPS else all_flags, tuple(pixel_formats))


def get_padded_width(path: Path) -> int | None:
    """Return the row stride in pixels of the device `path` if its current format has row padding, otherwise None."""
    try:
        _, width, fourcc, row_bytes = _send_request(path, VIDIOC_G_FMT, _FORMAT, _BUF_TYPE_VIDEO_CAPTURE, 0, 0, 0)
    except OSError:
        return None
    pixel_bytes = _BYTES_PER_PIXEL.get(decode_fourcc(fourcc))
    return row_bytes // pixel_bytes if pixel_bytes and row_bytes > width * pixel_bytes else None


def set_control(path: Path, control_id: int, value: int) -> int | None:
    """Set a control of the device `path`. Return the value that the driver applied, or None if it rejects it."""
    try:
        return int(_send_request(path, VIDIOC_S_CTRL, _CONTROL, control_id, value)[1])
    except OSError:
        return None


def decode_fourcc(code: float) -> str:
    """Return the text of the little-endian FourCC `code`, without padding."""
    return (int(code) & 0xFFFFFFFF).to_bytes(4, "little").decode("ascii", "replace").strip("\0 ") or "unknown"


def _send_request(path: Path, request: int, layout: struct.Struct, *fields: int | bytes) -> tuple[Any, ...]:
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        return layout.unpack(fcntl.ioctl(descriptor, request, layout.pack(*fields)))
    finally:
        os.close(descriptor)
