"""Distinction between a finger's removal and an interruption of the image, such as a lamp dropout or glare."""

import math
from collections import deque

import cv2
import numpy as np

from fvedge.runtime.decision import EXPOSURE_FAILURES
from fvedge.runtime.presentation.frame_analysis import MIN_SCENE_CORRELATION, FrameAnalysis, correlate_thumbnails
from fvedge.runtime.presentation.placement import MIN_PLACEMENT_CORRELATION, Placement
from fvedge.runtime.utils.arrays import Array

MIN_BACKGROUND_CORRELATION = 0.9  # between two thumbnails of the empty sensor
MIN_BACKGROUND_CONTRAST = 2.0  # standard deviation of a thumbnail in gray levels; a flatter frame shows nothing
MAX_GLARE_FRACTION = 0.25  # of a thumbnail that is brighter than the finger; used until the empty sensor is known
# The frames next to an interruption may be fading, and those next to a presentation may show part of the finger.
_SAMPLE_INTERVAL_S = 0.25
_SAMPLE_COUNT = 4


class RemovalVerifier:
    """Remembers the finger of a complete presentation until there is evidence of its removal.

    The evidence is a frame of the empty sensor, or a finger in a different placement. A dark, saturated or unfamiliar
    frame is no evidence, however long it lasts.
    """

    def __init__(self) -> None:
        self._placements: list[Placement] = []  # of the finger whose removal is unverified
        self._finger_thumbnail: Array | None = None
        self._finger_frames: deque[FrameAnalysis] = deque(maxlen=_SAMPLE_COUNT)
        self._last_finger_frame: FrameAnalysis | None = None
        self._backgrounds: deque[Array] = deque(maxlen=2 * _SAMPLE_COUNT)  # thumbnails of the empty sensor
        self._idle_thumbnails: deque[Array] = deque(maxlen=_SAMPLE_COUNT)  # backgrounds, if a new finger follows
        self._last_sample_time = -math.inf
        self._is_resumed = False

    @property
    def is_removal_unverified(self) -> bool:
        """Whether the finger of the last complete presentation may still be on the sensor."""
        return bool(self._placements)

    def record_idle_frame(self, analysis: FrameAnalysis) -> None:
        """Process a frame between two presentations."""
        thumbnail = analysis.thumbnail
        if cv2.meanStdDev(thumbnail)[1][0, 0] < MIN_BACKGROUND_CONTRAST:
            return
        if self._placements and self._is_empty_sensor(analysis):
            self._placements = []
        if not self._idle_thumbnails or abs(analysis.time - self._last_sample_time) >= _SAMPLE_INTERVAL_S:
            self._idle_thumbnails.append(thumbnail)
            self._last_sample_time = analysis.time

    def record_finger_frame(self, analysis: FrameAnalysis) -> None:
        """Process a frame of a presentation that has an outline."""
        self._last_finger_frame = analysis
        if not self._finger_frames or analysis.time - self._finger_frames[-1].time >= _SAMPLE_INTERVAL_S:
            self._finger_frames.append(analysis)

    def detect_resumption(self, analysis: FrameAnalysis) -> bool:
        """Return whether the frame shows the finger of the last complete presentation in the same placement."""
        if not self._placements or analysis.outline is None:
            return False
        placement = Placement.from_frame(analysis.gray, analysis.outline)
        self._is_resumed = any(
            previous.compute_correlation(placement) >= MIN_PLACEMENT_CORRELATION for previous in self._placements
        )
        return self._is_resumed

    def end_presentation(self, *, is_complete: bool) -> None:
        """Release the presentation's frames, and remember its placement if it `is_complete`."""
        if is_complete and (last_frame := self._last_finger_frame):
            frames = dict.fromkeys((*self._finger_frames, last_frame))
            placements = [Placement.from_frame(frame.gray, frame.outline) for frame in frames if frame.outline]
            if self._is_resumed:
                self._placements = self._placements[:_SAMPLE_COUNT] + placements
            else:
                self._placements = placements
                self._finger_thumbnail = self._finger_frames[0].thumbnail
                self._backgrounds.extend(self._idle_thumbnails)
        if is_complete:
            self._idle_thumbnails.clear()
        self._finger_frames.clear()
        self._last_finger_frame = None
        self._is_resumed = False

    def _is_empty_sensor(self, analysis: FrameAnalysis) -> bool:
        assert self._finger_thumbnail is not None
        finger_correlation = abs(correlate_thumbnails(analysis.thumbnail, self._finger_thumbnail))
        if not self._backgrounds:
            has_glare = np.mean(analysis.thumbnail > self._finger_thumbnail.max()) > MAX_GLARE_FRACTION
            is_badly_exposed = has_glare or analysis.reason in EXPOSURE_FAILURES
            return not is_badly_exposed and finger_correlation < MIN_SCENE_CORRELATION
        correlation = max(correlate_thumbnails(analysis.thumbnail, background) for background in self._backgrounds)
        return correlation >= max(MIN_BACKGROUND_CORRELATION, finger_correlation)
