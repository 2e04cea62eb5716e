"""Selection of the connection type of a live source."""

import re
import threading

from fvedge.runtime.video.clocks import FrameRateEstimator
from fvedge.runtime.video.commands import has_control
from fvedge.runtime.video.connection import Connection
from fvedge.runtime.video.device import DeviceConnection
from fvedge.runtime.video.http_camera import open_http_camera
from fvedge.runtime.video.process import ProcessConnection
from fvedge.runtime.video.settings import CameraSettings
from fvedge.runtime.video.source_names import is_command, is_url
from fvedge.runtime.video.stream import StreamConnection

# These are not probed for MJPEG, because their server may accept only one connection.
_VIDEO_URL = re.compile(r"[^?]*\.(?:ts|flv|m3u8|mkv|mp4|webm|h264|h265)(?:$|\?)", re.IGNORECASE)


class Connector:
    """Opens the successive connections of one source.

    Args:
        source: A device index, a device path, a URL or a command.
        closed: Setting it aborts a blocked read of a child process.
    """

    def __init__(self, source: int | str, closed: threading.Event) -> None:
        self._source = source
        self._closed = closed
        self._frame_rate = FrameRateEstimator()

    def has_control(self, name: str) -> bool:
        """Return whether the source can apply the setting `name`, which is "exposure" or "gain"."""
        return has_control(str(self._source), name) if is_command(self._source) else not is_url(self._source)

    def open_connection(self, settings: CameraSettings) -> Connection:
        """Open a new connection with `settings`.

        Raises:
            CameraError: The source cannot be opened.
            ConfigurationError: A command is malformed, or does not support `settings`.
        """
        if is_command(self._source):
            return ProcessConnection(str(self._source), settings, self._closed)
        if not is_url(self._source):
            return DeviceConnection(self._source, settings)
        url = str(self._source)
        may_be_jpeg = url.lower().startswith(("http:", "https:")) and not _VIDEO_URL.match(url)
        connection = open_http_camera(url, self._frame_rate) if may_be_jpeg else None
        connection = connection or StreamConnection(url, self._frame_rate)
        connection.warnings = [
            f"The camera's {name} cannot be set through a URL; set it in the camera."
            for name, value in vars(settings).items()
            if value is not None
        ]
        return connection
