"""Opening of an OpenCV `VideoCapture`."""

import os
from pathlib import Path

import cv2

from fvedge.runtime.errors import CameraError
from fvedge.runtime.video.connection import FIRST_FRAME_TIMEOUT_S, OPEN_TIMEOUT_S
from fvedge.runtime.video.discovery import list_cameras
from fvedge.runtime.video.images import MAX_PIXEL_COUNT
from fvedge.runtime.video.source_names import get_device_path, is_device, is_url, redact_source


def open_capture(source: int | str) -> cv2.VideoCapture:
    """Open a device, a stream or a video file.

    Args:
        source: A device index, a device path, a URL or a file path.

    Returns:
        The open capture.

    Raises:
        CameraError: The source cannot be opened, or its frames exceed `MAX_PIXEL_COUNT`.
    """
    # Disable the FFmpeg log, which includes the credentials of a URL and goes to stdout.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    if is_device(source):
        capture = cv2.VideoCapture(source, cv2.CAP_V4L2 if Path("/sys").is_dir() else cv2.CAP_ANY)
    else:
        options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, OPEN_TIMEOUT_S * 1000, cv2.CAP_PROP_N_THREADS, 1]
        options += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, FIRST_FRAME_TIMEOUT_S * 1000] if is_url(source) else []
        capture = cv2.VideoCapture(str(source), cv2.CAP_FFMPEG, options)
    if not capture.isOpened():
        raise CameraError(_describe_open_error(source))
    width, height = capture.get(cv2.CAP_PROP_FRAME_WIDTH), capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
    if width * height > MAX_PIXEL_COUNT:
        capture.release()
        raise CameraError(
            f"{redact_source(source)} is {width:g}x{height:g}, more than {MAX_PIXEL_COUNT:,} pixels; scale it down."
        )
    return capture


def _describe_open_error(source: int | str) -> str:
    if is_url(source):
        return f"Cannot open the stream {redact_source(source)}; check the URL, the credentials and the server."
    if not is_device(source):
        return f"{source} is not a supported video file; specify a video, a directory of images, a device or a URL."
    if get_device_path(source).exists():
        return f"Cannot open camera {source}; check that no other process uses it and that this user is in group video."
    available_cameras = ", ".join(list_cameras())
    hint = f"use one of {available_cameras}" if available_cameras else "connect one, or specify a video file"
    return f"There is no camera {redact_source(source)}; {hint}."
