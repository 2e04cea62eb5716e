"""Reuse of the finger detector's result while the scene does not change."""

from typing import NamedTuple

import cv2

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import UnusableFrameError
from fvedge.runtime.extraction import Outline
from fvedge.runtime.presentation.protocol import RecognizerProtocol
from fvedge.runtime.utils.arrays import Array

# In gray levels of any thumbnail pixel. An edge with a contrast of 50 exceeds it by moving 1/200 of the frame height.
MAX_UNCHANGED_DIFFERENCE = 2
MAX_DETECTOR_INTERVAL_S = 0.5


class _Detection(NamedTuple):
    result: Outline | Reason
    frame_shape: tuple[int, ...]
    thumbnail: Array
    time: float


class DetectionCache:
    """Skips the detector on a frame that differs only by noise from the last one on which the detector ran.

    Args:
        recognizer: Provides the detector.
    """

    def __init__(self, recognizer: RecognizerProtocol) -> None:
        self._recognizer = recognizer
        self._last: _Detection | None = None

    def locate_finger(self, gray: Array, thumbnail: Array, timestamp: float) -> Outline | Reason:
        """Return the finger's outline, or the reason why there is none.

        Args:
            gray: The downscaled uint8 frame.
            thumbnail: Its `create_thumbnail`.
            timestamp: Seconds, on the source's clock.
        """
        last = self._last
        if (
            last
            and 0 <= timestamp - last.time < MAX_DETECTOR_INTERVAL_S
            and gray.shape == last.frame_shape
            and cv2.norm(thumbnail, last.thumbnail, cv2.NORM_INF) <= MAX_UNCHANGED_DIFFERENCE
        ):
            return last.result
        result: Outline | Reason
        try:
            result = self._recognizer.locate(gray)
        except UnusableFrameError as error:
            result = error.reason
        self._last = _Detection(result, gray.shape, thumbnail, timestamp)
        return result
