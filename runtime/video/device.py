"""A connection to a V4L2 device."""

import time

import cv2

from fvedge.runtime.errors import CameraError
from fvedge.runtime.video import v4l2
from fvedge.runtime.video.capture import open_capture
from fvedge.runtime.video.connection import STALL_TIMEOUT_S, Connection, ReceivedFrame, create_disconnection_error
from fvedge.runtime.video.discovery import is_usable_device, list_cameras
from fvedge.runtime.video.settings import CameraSettings
from fvedge.runtime.video.source_names import get_device_path

_V4L2_MANUAL_EXPOSURE = 1
_GRAYSCALE_FORMATS = ("GREY", "Y10", "Y12", "Y16")


class DeviceConnection(Connection):
    """Reads a device through OpenCV. Each setting is read back, because a driver may silently ignore it.

    Args:
        source: A device index or a device path.
        settings: The requested values.

    Raises:
        CameraError: The device cannot be opened, is not a camera, or pads its rows.
    """

    def __init__(self, source: int | str, settings: CameraSettings) -> None:
        self._source = source
        self._path = get_device_path(source)
        info = v4l2.query_device(self._path)
        if info and not is_usable_device(info):
            hint = ", ".join(list_cameras()) or "rpicam:0 or argus:0 for a CSI camera"
            raise CameraError(f"Device {source} ({info.driver}) delivers no decodable camera frames; use {hint}.")
        self._capture = open_capture(source)
        # OpenCV selects any color format before GREY.
        default_format = "GREY" if info and "GREY" in info.pixel_formats else None
        self._format_warnings = self._apply_format(settings.pixel_format or default_format, settings.resolution)
        if padded_width := v4l2.get_padded_width(self._path):  # OpenCV ignores the stride, and would shear the image
            self.close()
            raise CameraError(
                f"Camera {source} pads its rows to {padded_width} pixels; set the resolution to that width, or use "
                f"the source 'gstreamer:v4l2src device={self._path}'."
            )
        self.update_controls(settings)

    def read_frame(self) -> ReceivedFrame:
        has_frame, image = self._capture.read()
        if not has_frame:
            raise create_disconnection_error(str(self._source))
        now = time.monotonic()
        buffer_time = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000  # CLOCK_MONOTONIC in most drivers
        return ReceivedFrame(image, buffer_time if 0 <= now - buffer_time <= STALL_TIMEOUT_S else now)

    def update_controls(self, settings: CameraSettings) -> bool:
        warnings = []
        if settings.exposure is not None:
            self._capture.set(cv2.CAP_PROP_AUTO_EXPOSURE, _V4L2_MANUAL_EXPOSURE)
            warnings += self._set_control("exposure", cv2.CAP_PROP_EXPOSURE, v4l2.CID_EXPOSURE, settings.exposure)
        if settings.gain is not None:
            warnings += self._set_control("gain", cv2.CAP_PROP_GAIN, v4l2.CID_ANALOGUE_GAIN, settings.gain)
        self.warnings = self._format_warnings + warnings
        return True

    def close(self) -> None:
        self._capture.release()

    def _apply_format(self, pixel_format: str | None, resolution: tuple[int, int] | None) -> list[str]:
        """Set the pixel format and the frame size, and return a warning for each value that differs."""
        capture = self._capture
        if pixel_format:
            capture.set(cv2.CAP_PROP_FOURCC, int.from_bytes(pixel_format.upper().ljust(4).encode(), "little"))
        if resolution:
            capture.set(cv2.CAP_PROP_FRAME_WIDTH, resolution[0])
            capture.set(cv2.CAP_PROP_FRAME_HEIGHT, resolution[1])
        actual_format = v4l2.decode_fourcc(capture.get(cv2.CAP_PROP_FOURCC))
        if actual_format in _GRAYSCALE_FORMATS:
            capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)  # OpenCV's conversion to 8-bit BGR discards the extra bit depth
        warnings = []
        if pixel_format and actual_format != pixel_format.upper().strip():
            warnings.append(_format_warning("pixel format", actual_format, pixel_format.upper().strip()))
        if resolution:
            warnings += _compare_values("width", capture.get(cv2.CAP_PROP_FRAME_WIDTH), resolution[0])
            warnings += _compare_values("height", capture.get(cv2.CAP_PROP_FRAME_HEIGHT), resolution[1])
        return warnings

    def _set_control(self, name: str, property_id: int, sensor_control_id: int, value: float) -> list[str]:
        """Set the UVC control that OpenCV uses, or else the control that sensor drivers have in its place."""
        is_set = self._capture.set(property_id, round(value))
        actual_value = None if is_set else v4l2.set_control(self._path, sensor_control_id, round(value))
        return _compare_values(name, self._capture.get(property_id) if actual_value is None else actual_value, value)


def _compare_values(name: str, actual_value: float, requested_value: float) -> list[str]:
    is_applied = abs(actual_value - requested_value) <= 0.5
    return [] if is_applied else [_format_warning(name, f"{actual_value:g}", f"{requested_value:g}")]


def _format_warning(name: str, actual_value: str, requested_value: str) -> str:
    return (
        f"The camera's {name} is {actual_value}, not the requested {requested_value}; specify a value that the driver "
        "supports."
    )
