"""Real encoded frames, on a simulated clock."""

import itertools
import time

import cv2
import numpy as np
import pytest
from video_streams import EMPTY_FRAME, FRAME_RATE, SENSOR, add_noise, encode_h264, encode_jpeg

from fvedge.runtime import Camera, Recognizer
from fvedge.runtime.source import FrameSource, Tick
from fvedge.runtime.video.connection import Encoding, ReceivedFrame
from fvedge.runtime.video.frame_filter import FrameFilter, Rejection
from fvedge.simulator import Finger

FINGER_FRAME = SENSOR.capture(Finger(1), 10)
ENCODER_OPTIONS = ["-crf 23 -g 15", "-crf 28 -g 150", "-b:v 64k -maxrate 64k -bufsize 64k -g 30"]


class TickSource(FrameSource):
    def __init__(self, ticks):
        self._ticks = ticks

    def ticks(self):
        yield from self._ticks


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    with Recognizer(tmp_path_factory.mktemp("home")) as recognizer:
        recognizer.enroll("ada", [SENSOR.capture(Finger(1), seed) for seed in range(3)])
        yield recognizer


def filter_frames(frames, encoding):
    frame_filter = FrameFilter(encoding)
    capture_times = itertools.count(time.monotonic() + 3600, 1 / FRAME_RATE)  # in the future, so no grant expires
    return [
        frame_filter.process_frame(ReceivedFrame(frame, capture_time), capture_time)
        for frame, capture_time in zip(frames, capture_times, strict=False)
    ]


def filter_h264(frames, options, directory):
    (directory / "stream.ts").write_bytes(encode_h264(frames, options))
    return filter_frames(Camera(directory / "stream.ts"), Encoding.INTERFRAME)


def filter_jpeg(frames):
    decoded_frames = [cv2.imdecode(np.frombuffer(encode_jpeg(frame), np.uint8), 0) for frame in frames]
    return filter_frames(decoded_frames, Encoding.JPEG)


def add_clock_overlay(frame, index):
    return cv2.putText(frame.copy(), f"12:00:{index:02}", (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255)


@pytest.mark.parametrize("options", ENCODER_OPTIONS)
def test_idle_h264_stream_is_delivered_and_finger_is_accepted(recognizer, options, tmp_path):
    scenes = [EMPTY_FRAME] * 80 + [FINGER_FRAME] * 20
    ticks = filter_h264(list(map(add_noise, scenes, range(100))), options, tmp_path)
    assert all(isinstance(tick, Tick) for tick in ticks)
    assert [decision.person for decision in recognizer.watch(TickSource(ticks[70:]))] == ["ada"]


@pytest.mark.parametrize("options", ENCODER_OPTIONS)
def test_frozen_finger_in_h264_stream_is_never_matched(recognizer, options, tmp_path):
    ticks = filter_h264(
        [add_clock_overlay(FINGER_FRAME, index // FRAME_RATE) for index in range(70)], options, tmp_path
    )
    assert all(tick.may_be_frozen for tick in ticks)
    assert list(recognizer.watch(TickSource(ticks[:10]))) == []


def test_h264_finger_expires_after_last_scene_change(tmp_path):
    ticks = filter_h264([EMPTY_FRAME] * 5 + [FINGER_FRAME] * 60, ENCODER_OPTIONS[0], tmp_path)
    assert [index for index, tick in enumerate(ticks) if not tick.may_be_frozen] == list(range(5, 28))


def test_frozen_jpeg_with_clock_overlay_is_never_live():
    results = filter_jpeg(add_clock_overlay(FINGER_FRAME, index) for index in range(30))
    assert all(tick.may_be_frozen for tick in results[1:])


def test_still_jpeg_with_sensor_noise_is_live():
    assert not any(
        tick.may_be_frozen for tick in filter_jpeg(add_noise(FINGER_FRAME, index) for index in range(30))[1:]
    )


def test_identical_jpeg_frames_are_frozen():
    results = filter_jpeg([FINGER_FRAME] * 30)
    assert (results[0], results[-1]) == (Rejection.UNVERIFIED, Rejection.FROZEN)
    assert not any(isinstance(result, Tick) for result in results)


def test_first_key_frame_is_no_scene_change():
    frame_filter = FrameFilter(Encoding.INTERFRAME)
    frame_filter.process_frame(ReceivedFrame(np.full_like(FINGER_FRAME, 128), 0), 0)
    assert frame_filter.process_frame(ReceivedFrame(FINGER_FRAME, 0.1, is_discontinuous=True), 0.1).may_be_frozen
