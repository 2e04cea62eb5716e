"""Conversion of one connection's frames to ticks, without those that are delayed or frozen."""

import time
from enum import Enum, auto

import cv2
import numpy as np

from fvedge.runtime.source import Tick
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video.clocks import LONG_SYNC_WINDOW_S
from fvedge.runtime.video.connection import STALL_TIMEOUT_S, Encoding, ReceivedFrame
from fvedge.runtime.video.freeze_detector import FreezeDetector
from fvedge.runtime.video.images import convert_to_gray

MAX_FRAME_AGE_S = 0.75
_SYNC_TIMEOUT_S = 2 * LONG_SYNC_WINDOW_S + 0.5


class Rejection(Enum):
    """The reason why a frame is discarded."""

    UNVERIFIED = auto()  # the connection is too new to determine the frame's age, or whether it is frozen
    DELAYED = auto()
    FROZEN = auto()


class FrameFilter:
    """Checks the frames of one connection.

    Args:
        encoding: How the frames are transmitted.
    """

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._freeze_detector = FreezeDetector(encoding)
        self._first_frame_time: float | None = None
        self._peak_value = 0

    def process_frame(self, frame: ReceivedFrame, receive_time: float) -> Tick | Rejection:
        """Check the next frame.

        Args:
            frame: The connection's output.
            receive_time: The current `time.monotonic` time.

        Returns:
            A tick with an 8-bit grayscale frame, or the reason why the frame is discarded.

        Raises:
            InvalidInputError: The frame is outside the size limits.
        """
        if self._first_frame_time is None:
            self._first_frame_time = receive_time
        if frame.is_discontinuous:
            self._freeze_detector = FreezeDetector(self._encoding)
        gray = convert_to_gray(self._reduce_bit_depth(frame.image))
        detector = self._freeze_detector
        detector.process_frame(gray, receive_time if frame.capture_time is None else frame.capture_time)
        connection_age_s = receive_time - self._first_frame_time
        if frame.capture_time is None:
            return Rejection.UNVERIFIED if connection_age_s <= _SYNC_TIMEOUT_S else Rejection.DELAYED
        if receive_time - frame.capture_time > MAX_FRAME_AGE_S:
            return Rejection.DELAYED
        has_changed = frame.capture_time - detector.last_change_time <= STALL_TIMEOUT_S
        if not has_changed and self._encoding is not Encoding.INTERFRAME:
            return Rejection.UNVERIFIED if connection_age_s <= STALL_TIMEOUT_S else Rejection.FROZEN
        may_be_frozen = receive_time - detector.last_live_time > STALL_TIMEOUT_S
        return Tick(gray, receive_time, frame.capture_time, may_be_frozen)

    def get_unchanged_duration_s(self) -> float:
        """Return the time since a pixel last changed, or since the first frame."""
        now = time.monotonic()
        return now - max(self._freeze_detector.last_change_time, self._first_frame_time or now)

    def _reduce_bit_depth(self, image: Array) -> Array:
        if image.dtype != np.uint16:
            return image
        # Infer the bit depth for the connection: a per-frame estimate would brighten dark frames.
        self._peak_value = max(self._peak_value, int(image.max()))
        bit_depth = max(8, (self._peak_value.bit_length() + 1) // 2 * 2)
        return cv2.convertScaleAbs(image, alpha=255 / (2**bit_depth - 1))
