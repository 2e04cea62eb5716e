import cv2
import numpy as np
import pytest
from helpers import render_frame
from scripted_frames import (
    ADA,
    BLACK_FRAME,
    BOB,
    ScriptedSource,
    add_noise,
    get_decided_people,
    get_outcomes,
    render_empty_frames,
    render_presentation,
)

from fvedge.runtime import Watch
from fvedge.runtime.presentation.placement import Placement
from fvedge.runtime.video import downscale_frame


def render_interruption(kind):
    frame = render_frame(ADA)
    half_glare = frame.copy()
    half_glare[:, 200:] = 240
    return {
        "black": [BLACK_FRAME] * 4,
        "long_black": [BLACK_FRAME] * 200,
        "dim": [cv2.convertScaleAbs(frame, alpha=0.15)] * 10,
        "fade": [cv2.convertScaleAbs(frame, alpha=gain) for gain in (0.7, 0.5, 0.3, 0.1, 0, 0, 0, 0.05, 0.1, 0.3, 0.6)],
        "white": [BLACK_FRAME + 255] * 10,
        "glare": [cv2.convertScaleAbs(frame, alpha=4)] * 10,
        "partial_glare": [half_glare] * 10,
        "camera_restart": [None] * 3 + [BLACK_FRAME] * 10,
    }[kind]


@pytest.mark.parametrize("empty_frame_count", [0, 2])
@pytest.mark.parametrize(
    "kind", ["black", "long_black", "dim", "fade", "white", "glare", "partial_glare", "camera_restart"]
)
def test_interruption_gives_no_second_decision(recognizer, kind, empty_frame_count):
    frames = render_empty_frames(empty_frame_count) + add_noise([render_frame(ADA)] * 4, 1)
    frames += render_interruption(kind) + add_noise(render_presentation(ADA, frame_count=4), 2)
    assert get_outcomes(recognizer, frames) == ["ada"]


@pytest.mark.parametrize("empty_level", [0, 255])
def test_new_placement_after_flat_frames_is_new_presentation(recognizer, empty_level):
    frames = []
    for finger_seed, capture_seed in ((ADA, 9), (ADA, 10), (BOB, 9), (ADA, 9)):
        frames += [BLACK_FRAME + empty_level] * 4 + [render_frame(finger_seed, capture_seed)] * 4
    assert get_outcomes(recognizer, add_noise(frames)) == ["ada", "ada", "bob", "ada"]


def test_same_placement_after_empty_sensor_is_new_presentation(recognizer):
    frames = render_empty_frames(2) + render_presentation(ADA, frame_count=4) * 3
    assert get_outcomes(recognizer, add_noise(frames)) == ["ada"] * 3


def test_looped_frames_give_one_decision(recognizer):
    assert get_outcomes(recognizer, add_noise(render_presentation(ADA, frame_count=4)) * 3) == ["ada"]


def test_repeated_image_from_live_source_gives_one_decision(recognizer):
    source = ScriptedSource(render_presentation(ADA, frame_count=4) * 2)
    source.is_live = True
    assert [decision.person for decision in recognizer.watch(source)] == ["ada"]


def test_resting_finger_is_not_decided_again_by_new_watch(recognizer):
    source = ScriptedSource(add_noise([render_frame(ADA)] * 4, 1))
    source.is_live = True
    assert next(recognizer.watch(source)).person == "ada"
    source.frames = add_noise([render_frame(ADA)] * 4, 2) + render_empty_frames(4) + render_presentation(BOB)
    assert [decision.person for decision in recognizer.watch(source)] == ["bob"]


def test_resting_finger_is_not_decided_again_by_next_follow(recognizer):
    watch = Watch(recognizer)
    assert [get_decided_people(watch, [render_frame(ADA)] * 4) for _ in range(2)] == [["ada"], []]


def test_dim_noisy_frame_has_same_placement(recognizer):
    gray = downscale_frame(render_frame(ADA))
    outline = recognizer.locate(gray)
    dim_gray = np.random.default_rng(0).normal(gray * 0.1, 2).clip(0, 255).astype(np.uint8)
    correlation = Placement.from_frame(gray, outline).compute_correlation(Placement.from_frame(dim_gray, outline))
    assert correlation == pytest.approx(1, abs=0.15)
