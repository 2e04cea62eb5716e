"""Closed-loop control of the finger's brightness."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.presentation import FrameAnalysis, Observation

TOLERANCE = 0.15  # of the finger's mean level, relative to the target
MAX_LATENCY_FRAMES = 4  # between a change of the level and its effect
MIN_STEP = 0.5  # `Watch` treats a larger drop in brightness as a lamp failure
MAX_STEP = 8.0
_MIN_RESPONSE_FRACTION = 0.25  # of a step, in log brightness, that shows that the step has taken effect
# The idle level is raised only while this percentile of the frame is below this gray level, so it cannot oscillate.
_HEADROOM_PERCENTILE, _HEADROOM_LEVEL = 70, 80


class BrightnessController:
    """Holds the mean gray level of a finger at a target, through the exposure, the gain or a lamp.

    Without a finger, the level returns to its initial value, or to a lower one that does not saturate the frame.

    >>> controller = BrightnessController(camera.set_exposure, level=100, min_level=5, max_level=330)
    >>> for observation in watch.follow(camera):
    ...     controller.process_observation(observation)

    Args:
        set_level: Applies a level, to which the light must be about proportional. It is called by the constructor and
            by `process_observation`, which propagate its exceptions.
        level: The initial level, which should suit an average finger.
        min_level: The lowest level.
        max_level: The highest level.
        target_mean_level: The gray level at which to hold the finger, in [20, 200].

    Attributes:
        level: The last value passed to `set_level`.
        is_settled: Whether the last frame showed a finger within 15% of the target.

    Raises:
        ConfigurationError: The levels are not positive, finite and in order, or the target is out of range.
    """

    def __init__(
        self,
        set_level: Callable[[float], object],
        *,
        level: float,
        min_level: float,
        max_level: float,
        target_mean_level: float = 110,
    ) -> None:
        if not 0 < min_level <= level <= max_level < math.inf:
            raise ConfigurationError(
                f"Expected 0 < min_level <= level <= max_level, got {min_level}, {level} and {max_level}."
            )
        if not 20 <= target_mean_level <= 200:
            raise ConfigurationError(f"target_mean_level must be in [20, 200], got {target_mean_level}.")
        self.level = self._idle_level = level
        self.is_settled = False
        self._set_level = set_level
        self._min_level, self._max_level = min_level, max_level
        self._target_mean_level = target_mean_level
        self._pending_frame_count = 0  # frames for which the last step may still be without effect
        self._log_step = self._log_brightness = 0.0  # the last step, and the frame's brightness before it
        set_level(level)

    def process_observation(self, observation: Observation) -> None:
        """Adjust the level. Call it with every observation of `Watch`."""
        analysis, quality = observation.analysis, observation.quality
        if analysis is None or quality is None:
            self.is_settled = False
            return
        ratio = self._target_mean_level / max(quality.mean_level, 1)
        self.is_settled = analysis.outline is not None and abs(1 / ratio - 1) <= TOLERANCE
        log_brightness = math.log1p(cv2.mean(analysis.gray)[0])
        if self._is_step_pending(log_brightness) or self.is_settled:
            return
        if analysis.outline is not None:
            level = self.level * min(max(ratio, MIN_STEP), MAX_STEP)
        elif analysis.reason is Reason.TOO_BRIGHT:  # the detector cannot find a saturated finger
            level = self.level * MIN_STEP
        elif observation.prompt.has_finger or analysis.is_unlit:
            return
        else:
            level = self._get_idle_level(analysis)
        self._apply_level(min(max(level, self._min_level), self._max_level), log_brightness)

    def _is_step_pending(self, log_brightness: float) -> bool:
        """Return whether the frame may precede the last step. Correcting it a second time would overshoot."""
        if not self._pending_frame_count:
            return False
        has_responded = (log_brightness - self._log_brightness) / self._log_step >= _MIN_RESPONSE_FRACTION
        self._pending_frame_count = 0 if has_responded else self._pending_frame_count - 1
        return not has_responded

    def _get_idle_level(self, analysis: FrameAnalysis) -> float:
        if self.level < self._idle_level and np.percentile(analysis.gray, _HEADROOM_PERCENTILE) < _HEADROOM_LEVEL:
            return min(self.level / MIN_STEP, self._idle_level)
        return min(self.level, self._idle_level)

    def _apply_level(self, level: float, log_brightness: float) -> None:
        if math.isclose(level, self.level):
            return
        self._set_level(level)
        self._log_step, self._log_brightness = math.log(level / self.level), log_brightness
        self.level, self._pending_frame_count = level, MAX_LATENCY_FRAMES
