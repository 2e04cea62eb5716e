"""Playback of a video file or a directory of images."""

import os
from collections.abc import Iterator
from pathlib import Path

import cv2

from fvedge.runtime.errors import CameraError
from fvedge.runtime.source import DEFAULT_FRAME_INTERVAL_S, FrameSource, Tick
from fvedge.runtime.video.capture import open_capture
from fvedge.runtime.video.image_files import get_natural_sort_key, is_image_file
from fvedge.runtime.video.images import convert_to_gray, read_image
from fvedge.runtime.video.source_names import redact_source

DIRECTORY_FRAME_INTERVAL_S = 0.1
_MAX_FRAME_RATE = 1000  # frames per second; a higher value in a video's header is treated as missing


class Recording(FrameSource):
    """Yields every frame once, without delay, with timestamps computed from the frame rate.

    Args:
        path: A video file, or a directory whose images are read in natural sort order.

    Raises:
        CameraError: `path` does not exist, or contains no frames.
    """

    def __init__(self, path: Path) -> None:
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a long name, and quotes it
            raise CameraError(
                f"The source {redact_source(path)} does not exist; specify an index, a device, a URL, a video or a "
                "directory."
            )
        self._is_closed = False
        self._ticks = _open_directory(path) if path.is_dir() else _open_video(path)

    def ticks(self) -> Iterator[Tick]:
        """Yield the remaining frames."""
        while not self._is_closed and (tick := next(self._ticks, None)):
            yield tick

    def close(self) -> None:
        """Stop playback and release the file."""
        self._is_closed = True
        self._ticks = iter(())


def _open_directory(directory: Path) -> Iterator[Tick]:
    paths = sorted(filter(is_image_file, directory.iterdir()), key=get_natural_sort_key)
    if not paths:
        raise CameraError(f"{directory} contains no images; expected BMP, PNG, JPEG, TIFF or PGM files.")
    return (Tick(read_image(path), index * DIRECTORY_FRAME_INTERVAL_S) for index, path in enumerate(paths))


def _open_video(path: Path) -> Iterator[Tick]:
    """Decode the first frame immediately, so that an invalid file fails when it is opened."""
    capture = open_capture(str(path.absolute()))
    frame_rate = capture.get(cv2.CAP_PROP_FPS)
    frame_interval_s = 1 / frame_rate if 0 < frame_rate <= _MAX_FRAME_RATE else DEFAULT_FRAME_INTERVAL_S
    has_first_frame, first_frame = capture.read()
    if not has_first_frame:
        raise CameraError(f"{path} contains no decodable frame; check that the file is not truncated.")

    def generate_ticks() -> Iterator[Tick]:
        index, has_frame, frame = 0, True, first_frame
        while has_frame:
            yield Tick(convert_to_gray(frame), index * frame_interval_s)
            index += 1
            has_frame, frame = capture.read()

    return generate_ticks()
