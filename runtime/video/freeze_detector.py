"""Detection of a source that repeats one image, which may show a finger."""

import math

import cv2
import numpy as np

from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video.connection import Encoding

_GRID_SIZE = (16, 12)  # columns, rows
_MAX_UNIFORM_RANGE = 2  # gray levels
# A clock overlay covers fewer cells than this fraction, and a finger covers more.
_MIN_CHANGED_CELL_FRACTION = 0.1
# In gray levels. On a constant image, H.264 at 32 kbit/s or CRF 40 changed 95% of the cells by at most 2.
_MIN_SCENE_CHANGE = 8


class FreezeDetector:
    """Collects the evidence that the image of one connection is live.

    Sensor noise is evidence only where it is transmitted. An interframe encoder removes it from a live image, and
    changes the pixels of a frozen one at each key frame, so only a change of the scene is evidence there.

    Args:
        encoding: How the frames are transmitted.

    Attributes:
        last_change_time: The time of the last frame that differs from its predecessor or is uniform.
        last_live_time: The time of the last evidence of a live image.
    """

    def __init__(self, encoding: Encoding) -> None:
        self.last_change_time = self.last_live_time = -math.inf
        self._encoding = encoding
        self._previous_frame: Array | None = None
        self._scene: Array = np.zeros(_GRID_SIZE[::-1], np.uint8)  # the cell means at the last scene change

    def process_frame(self, frame: Array, timestamp: float) -> None:
        """Update the attributes with the next frame, uint8 of shape (height, width), and its time in seconds."""
        previous_frame, self._previous_frame = self._previous_frame, frame
        if previous_frame is None or previous_frame.shape != frame.shape:
            self._scene = _compute_cell_means(frame)
            return
        if cv2.norm(frame, previous_frame, cv2.NORM_INF) == 0 and not _is_uniform(frame):
            return
        self.last_change_time = timestamp
        if (
            self._encoding is Encoding.RAW
            or self._detect_scene_change(frame)
            or (self._encoding is Encoding.JPEG and _has_sensor_noise(frame, previous_frame))
        ):
            self.last_live_time = timestamp

    def _detect_scene_change(self, frame: Array) -> bool:
        scene = _compute_cell_means(frame)
        has_changed = np.mean(cv2.absdiff(scene, self._scene) >= _MIN_SCENE_CHANGE) >= _MIN_CHANGED_CELL_FRACTION
        if has_changed:
            self._scene = scene
        return bool(has_changed)


def _compute_cell_means(image: Array) -> Array:
    return cv2.resize(image, _GRID_SIZE, interpolation=cv2.INTER_AREA)


def _has_sensor_noise(frame: Array, previous_frame: Array) -> bool:
    changed_cells = _compute_cell_means(cv2.compare(frame, previous_frame, cv2.CMP_NE)) > 0
    return bool(changed_cells.mean() >= _MIN_CHANGED_CELL_FRACTION)


def _is_uniform(frame: Array) -> bool:
    """Detect an all-black or saturated frame, which has no noise even if the camera works."""
    min_level, max_level = cv2.minMaxLoc(frame)[:2]
    return max_level - min_level <= _MAX_UNIFORM_RANGE
