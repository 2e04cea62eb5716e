"""Detection of a dirty, obstructed or dark sensor. The result is a warning, and never affects a decision."""

import statistics
from collections import deque

import cv2
import numpy as np

from fvedge.runtime.extraction import Template
from fvedge.runtime.matching import DEFAULT_FPIR, verify_templates
from fvedge.runtime.utils.arrays import Array

SAMPLE_INTERVAL_S = 1.0
MIN_CONDITION_DURATION_S = 60.0

DARK_WARNING = "The sensor image has been black for a minute; check the lamp and the camera exposure."
OBSTRUCTED_WARNING = "The sensor has been obstructed for a minute; remove the object and clean the sensor."
DIRTY_WARNING = "The empty sensor shows spots that were absent at startup; clean the sensor."
PATTERN_WARNING = "Different fingers show the same scratch or smear; clean the sensor, or replace its cover."

_THUMBNAIL_SIZE = (32, 24)  # width, height
_DARK_LEVEL = 4
# A thumbnail pixel is a spot if its deviation from the baseline exceeds both of these thresholds.
_SPOT_ABSOLUTE_THRESHOLD = 12
_SPOT_RELATIVE_THRESHOLD = 0.2
_MAX_SPOT_FRACTION = 0.02
_MAX_TEXTURE_CORRELATION = 0.3  # between different fingers; the 90th percentile on clean real sensors is 0.22
_CORRELATION_HISTORY_LENGTH = 3


class SensorMonitor:
    """Compares sampled frames with a baseline: the first sample of the empty, illuminated sensor.

    It also compares the textures of consecutive fingers, because an empty sensor is often too dark to show dirt.
    """

    def __init__(self) -> None:
        self._frame_warning: str | None = None
        self._previous_template: Template | None = None
        self._texture_correlations = deque([0.0] * _CORRELATION_HISTORY_LENGTH, _CORRELATION_HISTORY_LENGTH)
        self._baseline: Array | None = None
        self._previous_thumbnail: Array | None = None
        self._last_sample_time = float("-inf")
        self._pending_warning: str | None = None
        self._pending_start_time = float("-inf")

    @property
    def warning(self) -> str | None:
        """The message for a condition that has lasted `MIN_CONDITION_DURATION_S` or three fingers, or None."""
        has_pattern = statistics.median(self._texture_correlations) > _MAX_TEXTURE_CORRELATION
        return self._frame_warning or (PATTERN_WARNING if has_pattern else None)

    def process_template(self, template: Template) -> None:
        """Update `warning` with the probe of a completed presentation."""
        previous, self._previous_template = self._previous_template, template
        if not (previous and previous.texture and template.texture):
            return
        if not verify_templates(template, [previous]).meets_threshold(DEFAULT_FPIR):
            self._texture_correlations.append(template.texture.measure_correlation(previous.texture))

    def process_frame(self, frame: Array, timestamp: float, has_finger: bool) -> None:
        """Update `warning`. Call it for every frame; it uses two frames in each `SAMPLE_INTERVAL_S`.

        Args:
            frame: Grayscale image, uint8 of shape (height, width).
            timestamp: Capture time in seconds, on the clock of the frame source.
            has_finger: Whether a presentation is in progress.
        """
        if timestamp - self._last_sample_time < SAMPLE_INTERVAL_S:
            return
        thumbnail = cv2.resize(frame, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
        if self._previous_thumbnail is None:
            self._previous_thumbnail = thumbnail
            return
        # The lamp may blink, so a sample is the maximum of two consecutive frames.
        sample = np.maximum(thumbnail, self._previous_thumbnail)
        self._previous_thumbnail, self._last_sample_time = None, timestamp
        warning = self._classify_sample(sample, has_finger)
        if warning != self._pending_warning:
            self._pending_warning, self._pending_start_time = warning, timestamp
        self._frame_warning = warning if timestamp - self._pending_start_time >= MIN_CONDITION_DURATION_S else None

    def _classify_sample(self, sample: Array, has_finger: bool) -> str | None:
        if has_finger:
            return OBSTRUCTED_WARNING
        if sample.max() < _DARK_LEVEL:
            return DARK_WARNING
        if self._baseline is None:
            self._baseline = sample
        return DIRTY_WARNING if _has_spots(sample, self._baseline) else None


def _has_spots(sample: Array, baseline: Array) -> bool:
    """Detect local changes, after compensating for a global gain such as daylight or exposure."""
    expected = baseline * np.median((sample + 1) / (baseline + 1))
    spot_mask = abs(sample - expected) > np.maximum(_SPOT_ABSOLUTE_THRESHOLD, _SPOT_RELATIVE_THRESHOLD * expected)
    return bool(spot_mask.mean() > _MAX_SPOT_FRACTION)
