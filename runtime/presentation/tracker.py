"""Detection of a finger's arrival, motion and removal across frames."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from fvedge.runtime.decision import Reason
from fvedge.runtime.extraction import Outline
from fvedge.runtime.presentation.detection_cache import DetectionCache
from fvedge.runtime.presentation.frame_analysis import FrameAnalysis, LazyProbe, create_thumbnail
from fvedge.runtime.presentation.protocol import RecognizerProtocol
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import downscale_frame

# (frame count, duration in seconds) of consecutive frames without a finger; either pair confirms a removal.
# Flickering illumination or an intermittent detection produces shorter gaps.
REMOVAL_THRESHOLDS = ((3, 0.06), (2, 0.09))
UNLIT_BRIGHTNESS_RATIO = 0.4  # below this fraction of the finger's mean brightness, the illumination is off
MAX_STILL_DISPLACEMENT = 0.03  # of the outline between two frames, as a fraction of the frame size

_ABSENCE_REASONS = (Reason.NO_FINGER, Reason.TOO_DARK, Reason.TOO_BRIGHT)
_LANDMARK_POSITIONS = (0.25, 0.5, 0.75)  # fractions of the frame length


class FingerTracker:
    """Analyzes consecutive frames, and debounces the detector's output.

    Args:
        recognizer: Provides the finger detector and the encoder.

    Attributes:
        is_finger_present: Whether a finger has been detected and its removal is not yet confirmed.
    """

    def __init__(self, recognizer: RecognizerProtocol) -> None:
        self.is_finger_present = False
        self._recognizer = recognizer
        self._outline: Outline | None = None
        self._finger_brightness = 0.0
        self._detection_cache = DetectionCache(recognizer)
        self._absence_times: list[float] = []  # timestamps of the frames since the last detection

    def analyze_frame(self, frame: Array, timestamp: float) -> FrameAnalysis:
        """Detect the finger in the next frame, and update the tracking state.

        Args:
            frame: A grayscale, BGR or BGRA image of any bit depth.
            timestamp: Seconds, on the source's clock.

        Returns:
            The frame's analysis. The encoder has not run yet.

        Raises:
            InvalidInputError: `frame` is not a valid image.
        """
        gray = downscale_frame(frame)
        if np.may_share_memory(gray, frame):  # a callback API reuses its buffer, and an analysis outlives the call
            gray = gray.copy()
        analysis = FrameAnalysis(gray, create_thumbnail(gray), timestamp)
        brightness = cv2.mean(analysis.thumbnail)[0]
        if self.is_finger_present and brightness < UNLIT_BRIGHTNESS_RATIO * self._finger_brightness:
            return self._record_absence(analysis, Reason.TOO_DARK)
        outline = self._detection_cache.locate_finger(gray, analysis.thumbnail, timestamp)
        if isinstance(outline, Reason):
            if outline in _ABSENCE_REASONS:
                return self._record_absence(analysis, outline)
            self._record_presence(outline=None)
            return replace(analysis, reason=outline)
        is_still = self._outline is not None and _is_same_position(outline, self._outline)
        self._record_presence(outline)
        self._finger_brightness = brightness
        lazy_probe = LazyProbe(partial(self._recognizer.create_probe, gray, outline))
        return FrameAnalysis(gray, analysis.thumbnail, timestamp, outline, is_still=is_still, lazy_probe=lazy_probe)

    def _record_presence(self, outline: Outline | None) -> None:
        self.is_finger_present = True
        self._outline = outline
        self._absence_times.clear()

    def _record_absence(self, analysis: FrameAnalysis, reason: Reason) -> FrameAnalysis:
        if not self.is_finger_present:
            return replace(analysis, reason=reason)
        self._absence_times.append(analysis.time)
        frame_count, duration_s = len(self._absence_times), analysis.time - self._absence_times[0]
        if not any(frame_count >= min_count and duration_s >= min_s for min_count, min_s in REMOVAL_THRESHOLDS):
            return replace(analysis, reason=reason, is_unlit=reason is Reason.TOO_DARK)
        self.is_finger_present = False
        self._outline = None
        self._finger_brightness = 0.0
        self._absence_times.clear()
        return replace(analysis, reason=reason, is_removal=True)


def _is_same_position(first: Outline, second: Outline) -> bool:
    if first is second:
        return True
    landmark_pairs = zip(_get_landmarks(first), _get_landmarks(second), strict=True)
    return all(abs(a - b) <= MAX_STILL_DISPLACEMENT for a, b in landmark_pairs)


def _get_landmarks(outline: Outline) -> list[float]:
    heights = [height for position in _LANDMARK_POSITIONS for height in outline.evaluate_edges_at_point(position)]
    return [*heights, outline.start, outline.end, outline.vertical]
