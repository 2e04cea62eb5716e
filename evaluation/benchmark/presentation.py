"""Latency of the deciding frame of a presentation through `Watch`."""

import sys
import time
from collections.abc import Sequence
from itertools import count

import cv2
import numpy as np

from fvedge.evaluation.benchmark.timing import LatencyPercentiles
from fvedge.runtime import Recognizer, Watch
from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.presentation.lockout import Pause
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress
from fvedge.simulator import Sensor

_FRAME_RATE = 30
_EMPTY_FRAME_COUNT, _MAX_FINGER_FRAME_COUNT = 10, 30  # in each presentation
_SETTLING_DISPLACEMENT = 0.01  # as a fraction of the frame height; without motion, `Watch` skips the detector


def measure_presentations(
    recognizer: Recognizer, probes: Sequence[Array], presentation_count: int
) -> LatencyPercentiles:
    """Measure the `Watch.process_frame` call that returns each presentation's decision, including its log write.

    Args:
        recognizer: Its event log receives the decisions.
        probes: uint8 grayscale frames, which are presented cyclically.
        presentation_count: Number of timed presentations, which follow one warm-up presentation.

    Raises:
        FvedgeError: No timed presentation produced a decision, or the log write failed.
    """
    rng, empty_frame = np.random.default_rng(0), Sensor().empty(0)
    timestamps = count(step=1 / _FRAME_RATE)
    durations_s: list[float] = []
    with Watch(recognizer, Pause(after=sys.maxsize)) as watch:
        for index in track_progress(range(presentation_count + 1), "Measuring watch", "presentation"):
            for scene in _create_scenes(probes[index % len(probes)], empty_frame):
                # Noise makes each frame unique, as the replay detector requires.
                frame = cv2.add(scene, rng.integers(0, 2, scene.shape, np.uint8))
                start_time = time.perf_counter()
                if watch.process_frame(frame, next(timestamps)).decision is not None:
                    if index > 0:
                        durations_s.append(time.perf_counter() - start_time)
                    break
            if message := watch.log_error_message:
                raise FvedgeError(f"The watch benchmark cannot write the event log: {message}")
    if not durations_s:
        raise FvedgeError(f"None of {presentation_count} presentations produced a decision; use other frames.")
    return LatencyPercentiles.from_samples(durations_s)


def _create_scenes(probe: Array, empty_frame: Array) -> list[Array]:
    """Return the noiseless frames of one presentation: the empty sensor, the settling finger, the resting finger."""
    height, width = probe.shape
    empty_frames: list[Array] = [cv2.resize(empty_frame, (width, height))] * _EMPTY_FRAME_COUNT
    settling_frame = np.roll(probe, round(_SETTLING_DISPLACEMENT * height), axis=0)
    return [*empty_frames, settling_frame, *[probe] * (_MAX_FINGER_FRAME_COUNT - 1)]
