import asyncio
import itertools
import threading
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from helpers import render_frame, wait_until
from scripted_frames import (
    ADA,
    BOB,
    FRAME_RATE,
    IMPOSTOR,
    ScriptedSource,
    add_noise,
    feed_frames,
    get_outcomes,
    render_empty_frames,
    render_presentation,
    render_presentations,
)

from fvedge.runtime import InvalidInputError, Pause, Prompt, Reason, Watch
from fvedge.runtime.video import downscale_frame


def get_worker_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("fvedge-")}


def test_process_frame_decides_like_follow(recognizer):
    frames = render_presentations(ADA, IMPOSTOR, BOB)
    with Watch(recognizer) as watch:
        assert feed_frames(watch, frames) == get_outcomes(recognizer, frames) == ["ada", Reason.UNKNOWN, "bob"]


def test_process_frame_tolerates_reused_buffer(recognizer):
    buffer = downscale_frame(render_frame(None))

    def fill_buffer(frame):
        buffer[:] = downscale_frame(frame)
        return buffer

    with Watch(recognizer) as watch:
        assert feed_frames(watch, map(fill_buffer, render_presentation(ADA, frame_count=1))) == ["ada"]


def test_process_frame_reports_lost_camera(recognizer):
    with Watch(recognizer) as watch:
        observation = watch.process_frame(None)
    assert (observation.prompt, observation.quality) == (Prompt.NO_CAMERA, None)


@pytest.mark.parametrize(
    ("frame", "timestamp"),
    [("frame", 0), (render_frame(None), float("nan")), (render_frame(None), 86400 * 10**9), (render_frame(None), "0")],
)
def test_process_frame_rejects_invalid_argument(recognizer, frame, timestamp):
    with Watch(recognizer) as watch:
        with pytest.raises(InvalidInputError):
            watch.process_frame(frame, timestamp)
        assert feed_frames(watch, render_presentation(ADA, frame_count=2)) == ["ada"]


def test_lockout_ends_after_clock_restart(recognizer):
    with Watch(recognizer, Pause(1, 1)) as watch:
        assert feed_frames(watch, render_presentation(IMPOSTOR), start_time=5000) == [Reason.UNKNOWN]
        frames = render_presentation(ADA, frame_count=2) + render_empty_frames(30) + render_presentation(BOB, 9, 2)
        assert feed_frames(watch, frames) == [Reason.PAUSED, "bob"]


def test_close_logs_failed_attempt_and_ends_threads(recognizer):
    previous_threads = get_worker_threads()
    with Watch(recognizer) as watch:
        assert feed_frames(watch, [render_frame(IMPOSTOR)] * 2) == []
    assert next(recognizer.gallery.log.events()).reason == "unknown"
    assert get_worker_threads() <= previous_threads


def test_unchanged_sensor_runs_detector_twice_per_second(recognizer, monkeypatch):
    monkeypatch.setattr(recognizer, "locate", Mock(wraps=recognizer.locate))
    with Watch(recognizer) as watch:
        feed_frames(watch, add_noise(render_empty_frames(FRAME_RATE)))
        assert recognizer.locate.call_count == 2
        assert watch.process_frame(render_frame(ADA), 0.99).outline


def test_moved_finger_runs_detector(recognizer, monkeypatch):
    monkeypatch.setattr(recognizer, "locate", Mock(wraps=recognizer.locate))
    with Watch(recognizer) as watch:
        feed_frames(watch, [np.roll(render_frame(ADA), shift_px, axis=0) for shift_px in (0, 4, 8)])
    assert recognizer.locate.call_count == 3


def test_observation_quality_follows_exposure(recognizer):
    frames = [cv2.convertScaleAbs(render_frame(ADA), alpha=gain) for gain in (0.1, 1, 2.5)]
    dark, normal, bright = (next(Watch(recognizer).follow([frame])).quality for frame in frames)
    assert dark.mean_level == pytest.approx(normal.mean_level / 10, rel=0.2)
    assert bright.saturated_fraction > normal.saturated_fraction + 0.1
    assert max(dark.score, bright.score) < 50 < normal.score


def test_observation_quality_of_empty_sensor_covers_frame(recognizer):
    quality = next(Watch(recognizer).follow(render_empty_frames(1))).quality
    assert (quality.pose, quality.score) == (None, 0)
    assert quality.mean_level == pytest.approx(render_frame(None).mean(), abs=0.5)


def test_watch_async_processes_frames_off_event_loop(recognizer):
    authorizing_threads = []

    def authorize(decision):
        authorizing_threads.append(threading.current_thread())
        return decision.person == "ada"

    async def collect_outcomes():
        decisions = recognizer.watch_async(ScriptedSource(render_presentations(ADA, BOB)), authorize=authorize)
        return [decision.person or decision.reason async for decision in decisions]

    assert asyncio.run(collect_outcomes()) == ["ada", Reason.NOT_AUTHORIZED]
    assert threading.current_thread() not in authorizing_threads


def test_cancelled_watch_async_ends_threads(recognizer):
    async def wait_for_decision():
        await asyncio.wait_for(anext(recognizer.watch_async(itertools.repeat(render_frame(None)))), 0.05)

    previous_threads = get_worker_threads()
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(wait_for_decision())
    wait_until(lambda: get_worker_threads() <= previous_threads)


def test_follow_async_propagates_error(recognizer):
    async def read_observation():
        await anext(Watch(recognizer).follow_async(["frame"]))

    with pytest.raises(InvalidInputError):
        asyncio.run(read_observation())
