from typing import NamedTuple

import cv2
import numpy as np
import pytest
from helpers import add_smear, render_frame

from fvedge.runtime import Recognizer
from fvedge.runtime.video import downscale_frame
from fvedge.service.sensor_monitor import (
    DARK_WARNING,
    DIRTY_WARNING,
    OBSTRUCTED_WARNING,
    PATTERN_WARNING,
    SensorMonitor,
)
from fvedge.simulator import Sensor

FRAMES_PER_SECOND = 10
CLEAN_FRAME = downscale_frame(Sensor().empty(0))
BLACK_FRAME = np.zeros_like(CLEAN_FRAME)
DIRTY_FRAME = cv2.circle(CLEAN_FRAME.copy(), (160, 120), 40, 255 if CLEAN_FRAME[120, 160] < 128 else 0, -1)


class Segment(NamedTuple):
    """A part of a video, in which `frames` repeat cyclically."""

    duration_s: int
    frames: list
    has_finger: bool = False


CLEAN_SEGMENT = Segment(5, [CLEAN_FRAME])


def collect_warnings(*segments):
    """Return the monitor's warning at the end of each segment."""
    monitor, frame_index, warnings = SensorMonitor(), 0, []
    for duration_s, frames, has_finger in segments:
        for _ in range(duration_s * FRAMES_PER_SECOND):
            monitor.process_frame(frames[frame_index % len(frames)], frame_index / FRAMES_PER_SECOND, has_finger)
            frame_index += 1
        warnings.append(monitor.warning)
    return warnings


@pytest.mark.parametrize(
    ("frame", "has_finger", "expected_warning"),
    [(DIRTY_FRAME, False, DIRTY_WARNING), (BLACK_FRAME, False, DARK_WARNING), (CLEAN_FRAME, True, OBSTRUCTED_WARNING)],
    ids=["dirty", "dark", "obstructed"],
)
def test_monitor_warns_after_one_minute_until_condition_clears(frame, has_finger, expected_warning):
    segments = [CLEAN_SEGMENT, Segment(30, [frame], has_finger), Segment(40, [frame], has_finger), CLEAN_SEGMENT]
    assert collect_warnings(*segments) == [None, None, expected_warning, None]


def test_monitor_ignores_global_gain_and_blinking_lamp():
    bright_frame = cv2.convertScaleAbs(CLEAN_FRAME, alpha=1.2)
    segments = [CLEAN_SEGMENT, Segment(70, [bright_frame]), Segment(70, [CLEAN_FRAME, BLACK_FRAME])]
    assert collect_warnings(*segments) == [None] * 3


def test_pattern_shared_by_different_fingers_warns_until_cleaned():
    monitor = SensorMonitor()
    with Recognizer() as recognizer:

        def present_frames(frames):
            for frame in frames:
                monitor.process_template(recognizer.extract(frame))
            return monitor.warning

        frames = [render_frame(seed, seed) for seed in range(1, 5)]
        assert present_frames(frames) is None
        assert present_frames([frames[0]] * 4) is None
        assert present_frames(add_smear(frame, 0, 0.2) for frame in frames) == PATTERN_WARNING
        assert present_frames(frames) is None
