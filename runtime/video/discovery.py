"""Enumeration of the cameras of this machine."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fvedge.runtime.utils.board import is_raspberry_pi
from fvedge.runtime.video import v4l2
from fvedge.runtime.video.commands import RPICAM_PROGRAM
from fvedge.runtime.video.image_files import get_natural_sort_key

DEVICE_DIRECTORY = Path("/dev")
_LIST_TIMEOUT_S = 10
# The nodes of the Raspberry Pi's CSI receivers and image processors report the capture capability.
_LIBCAMERA_DRIVERS = ("bcm2835-isp", "pispbe", "rp1-cfe")
_TEGRA_DRIVER = "tegra-video"


@dataclass(frozen=True)
class CameraInfo:
    """A camera of this machine.

    Attributes:
        source: The `source` argument of `Camera` that opens it.
        description: Its name and its formats, or None if this user cannot open the device.
    """

    source: str
    description: str | None


def find_cameras() -> list[CameraInfo]:
    """Return the CSI cameras, then the V4L2 capture devices, then the device nodes that this user cannot open."""
    links = sorted((DEVICE_DIRECTORY / "v4l/by-id").glob("*"), reverse=True)
    persistent_paths = {link.resolve(): link for link in links}
    csi_cameras = _find_rpicam_cameras() if is_raspberry_pi() else []
    devices, tegra_count = [], 0
    for path in sorted(DEVICE_DIRECTORY.glob("video[0-9]*"), key=get_natural_sort_key):
        source = str(persistent_paths.get(path.resolve(), path))
        if (info := v4l2.query_device(path)) is None:
            devices.append(CameraInfo(source, None))
            continue
        description = f"{info.card}; {', '.join(info.pixel_formats)}"
        if is_usable_device(info):
            devices.append(CameraInfo(source, description))
        elif info.driver == _TEGRA_DRIVER and info.pixel_formats:  # a Bayer sensor, which requires the ISP
            csi_cameras.append(CameraInfo(f"argus:{tegra_count}", description))
        tegra_count += info.driver == _TEGRA_DRIVER
    return csi_cameras + sorted(devices, key=lambda camera: camera.description is None)


def list_cameras() -> list[str]:
    """Return the source of each camera, with the persistent path in /dev/v4l/by-id where there is one."""
    return [camera.source for camera in find_cameras()]


def is_usable_device(info: v4l2.DeviceInfo) -> bool:
    """Return whether OpenCV can read a camera's frames from the node. Codec, metadata and raw CSI nodes fail."""
    return (
        info.capabilities & (v4l2.CAP_VIDEO_CAPTURE | v4l2.CAP_VIDEO_M2M | v4l2.CAP_IO_MC) == v4l2.CAP_VIDEO_CAPTURE
        and info.driver not in _LIBCAMERA_DRIVERS
        and not v4l2.DECODABLE_FORMATS.isdisjoint(info.pixel_formats)
    )


def _find_rpicam_cameras() -> list[CameraInfo]:
    command = [RPICAM_PROGRAM, "--list-cameras"]
    try:
        process = subprocess.run(command, capture_output=True, errors="replace", timeout=_LIST_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return []
    matches = re.findall(r"^(\d+) : (\S+(?: \[.*?\])?)", f"{process.stdout}\n{process.stderr}", re.MULTILINE)
    return [CameraInfo(f"rpicam:{index}", description) for index, description in matches]
