"""The frame source for cameras, streams, video files and image directories."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fvedge.runtime.errors import CameraError
from fvedge.runtime.source import FrameSource, Tick
from fvedge.runtime.video.live_camera import LiveCamera
from fvedge.runtime.video.recording import Recording
from fvedge.runtime.video.settings import CameraSettings
from fvedge.runtime.video.source_names import is_command, is_device, is_url


class Camera(FrameSource):
    """A source of grayscale frames, each uint8 of shape (height, width).

    A live source (a device, a URL or a child process) yields only its latest frame, and reconnects automatically. A
    recording yields every frame. The keyword arguments apply to a live source.

    >>> with Camera("/dev/v4l/by-id/usb-sensor-video-index0", exposure=150, pixel_format="GREY") as camera:
    ...     frame = camera.read()

    Args:
        source: A device index, a device path, a stream or snapshot URL, "rpicam:INDEX", "argus:INDEX",
            "gstreamer:PIPELINE", "command:PROGRAM ARGUMENTS", a video file or a directory of images.
        exposure: Manual exposure, in the driver's units, or in microseconds for "rpicam:" and "argus:". None keeps the
            camera's setting.
        gain: Gain, in the driver's units, or as a factor for "rpicam:" and "argus:". None keeps the camera's setting.
        resolution: (width, height) in pixels. Defaults to (640, 480).
        pixel_format: A V4L2 FourCC code, such as "GREY", "Y16", "YUYV" or "MJPG". Defaults to "GREY" if it is offered.
        wait: Whether a live source that cannot be opened is reported in `fault` and retried, instead of raising.

    Attributes:
        is_live: Whether the source is a device, a URL or a child process.

    Raises:
        CameraError: The source cannot be opened, or its frames exceed the size limit.
        ConfigurationError: A setting is invalid, or a command is malformed.
    """

    def __init__(
        self,
        source: int | str | os.PathLike[str] = 0,
        *,
        exposure: float | None = None,
        gain: float | None = None,
        resolution: tuple[int, int] | None = None,
        pixel_format: str | None = None,
        wait: bool = False,
    ) -> None:
        settings = CameraSettings(exposure, gain, resolution, pixel_format)
        source = int(source) if isinstance(source, str) and re.fullmatch(r"\d{1,4}", source) else source
        source = source if isinstance(source, int) else os.fspath(source)
        if source == "":
            raise CameraError("The camera source is empty; specify an index, a device, a URL, a video or a directory.")
        source = str(source).strip() if is_url(source) or is_command(source) else source
        self.is_live = is_url(source) or is_command(source) or is_device(source)
        self._source = LiveCamera(source, settings, wait=wait) if self.is_live else Recording(Path(str(source)))

    def ticks(self) -> Iterator[Tick]:
        """Yield timestamped frames until the source ends or is closed."""
        return self._source.ticks()

    @property
    def fault(self) -> str | None:
        """The reason why a live source currently delivers no frames, or None."""
        return self._source.fault

    @property
    def warnings(self) -> list[str]:
        """One message for each setting that the driver did not apply."""
        return self._source.warnings

    def set_exposure(self, exposure: float) -> None:
        """Change the exposure without blocking. It also applies to later connections. A child process is restarted.

        Args:
            exposure: In the units of the constructor's argument. `warnings` reports a value that is not applied.

        Raises:
            ConfigurationError: `exposure` is not a finite number, or the source has no exposure control.
        """
        self._source.set_exposure(exposure)

    def set_gain(self, gain: float) -> None:
        """Change the gain, as `set_exposure` changes the exposure."""
        self._source.set_gain(gain)

    def close(self) -> None:
        """Release the device or file."""
        self._source.close()
