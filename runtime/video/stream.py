"""A connection to a stream that FFmpeg decodes."""

import time

import cv2

from fvedge.runtime.errors import CameraError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video.capture import open_capture
from fvedge.runtime.video.clocks import FrameCountClock, FrameRateEstimator, TimestampClock
from fvedge.runtime.video.connection import (
    FIRST_FRAME_TIMEOUT_S,
    Connection,
    Encoding,
    ReceivedFrame,
    create_disconnection_error,
)
from fvedge.runtime.video.source_names import redact_source
from fvedge.runtime.video.v4l2 import decode_fourcc

_MAX_FAILED_READ_COUNT = 600  # OpenCV can return an error for a packet that it cannot decode


class StreamConnection(Connection):
    """Reads an RTSP, MPEG-TS or other stream through OpenCV.

    Args:
        url: The stream's URL.
        frame_rate: The source's frame rate, which is used if the stream has no timestamps.

    Raises:
        CameraError: The stream cannot be opened.
    """

    def __init__(self, url: str, frame_rate: FrameRateEstimator) -> None:
        start_time = time.monotonic()
        self._display_name = redact_source(url)
        self._capture = open_capture(url)
        if not self._capture.get(cv2.CAP_PROP_FRAME_WIDTH):  # OpenCV cannot decode any later frame either
            self.close()
            raise CameraError(
                f"Camera {self._display_name} sent no key frame while it was probed; set its key frame interval to "
                "4 s or less."
            )
        is_jpeg = decode_fourcc(self._capture.get(cv2.CAP_PROP_FOURCC)).upper() in ("MJPG", "JPEG")
        self.encoding = Encoding.JPEG if is_jpeg else Encoding.INTERFRAME
        # Outside RTSP, FFmpeg assigns JPEG frames the timestamps of 25 frames per second.
        self._has_timestamps = not is_jpeg or url.lower().startswith("rtsp")
        self._timestamp_clock = TimestampClock(start_time)
        self._frame_count_clock = FrameCountClock(frame_rate)
        # FFmpeg buffers the frames that it receives while probing. They decode much faster than real time.
        self._backlog_duration_s = (time.monotonic() - start_time) / 2
        self._first_frame_time: float | None = None
        self._has_key_frame = False

    def read_frame(self) -> ReceivedFrame:
        image = self._decode_frame()
        now = time.monotonic()
        self._first_frame_time = self._first_frame_time or now
        # Before the first key frame, an H.265 decoder outputs gray frames.
        is_first_key_frame = not self._has_key_frame and self._capture.get(cv2.CAP_PROP_FRAME_TYPE) == ord("I")
        self._has_key_frame |= is_first_key_frame
        timestamp = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000  # always 0 in an elementary stream
        self.is_age_exact = self._has_timestamps and timestamp != 0
        if self.is_age_exact:
            capture_time = self._timestamp_clock.estimate_capture_time(timestamp, now)
        elif now > self._first_frame_time + self._backlog_duration_s:
            capture_time = self._frame_count_clock.estimate_capture_time(now)
        else:
            capture_time = None
        return ReceivedFrame(image, capture_time, is_first_key_frame)

    def close(self) -> None:
        self._capture.release()

    def _decode_frame(self) -> Array:
        deadline = time.monotonic() + FIRST_FRAME_TIMEOUT_S
        for _ in range(_MAX_FAILED_READ_COUNT):
            has_frame, image = self._capture.read()
            if has_frame:
                return image
            if time.monotonic() >= deadline:
                break
        raise create_disconnection_error(self._display_name)
