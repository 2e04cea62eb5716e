import time

import cv2
import pytest
from helpers import render_frame
from scripted_frames import (
    ADA,
    IMPOSTOR,
    get_outcomes,
    render_empty_frames,
    render_presentation,
)

from fvedge.runtime import Decision, Event, Pause, Reason, Recognizer
from fvedge.runtime.presentation.lockout import FAILURE_WINDOW_S, LockoutPolicy


@pytest.fixture
def policy():
    """A policy with a limit of two failures, and one failure recorded at time 0."""
    policy = LockoutPolicy(Pause(after=2, seconds=30))
    policy.record_decision(Decision(Reason.UNKNOWN), 0)
    return policy


def test_lockout_expires_after_duration(policy):
    policy.record_decision(Decision(Reason.UNKNOWN), 1)
    assert policy.is_locked_out(30.9)
    assert not policy.is_locked_out(31)


def test_lockout_ignores_failure_outside_window(policy):
    policy.record_decision(Decision(Reason.UNKNOWN), FAILURE_WINDOW_S)
    assert not policy.is_locked_out(FAILURE_WINDOW_S)


def test_lockout_ignores_quality_failure(policy):
    policy.record_decision(Decision(Reason.BLURRED), 1)
    assert not policy.is_locked_out(1)


def test_lockout_survives_new_watch_and_restart(recognizer, home):
    for _ in range(2):
        assert get_outcomes(recognizer, render_presentation(IMPOSTOR), pause=Pause(2, 600)) == [Reason.UNKNOWN]
    assert get_outcomes(recognizer, render_presentation(ADA), pause=Pause(2, 600)) == [Reason.PAUSED]
    with Recognizer(home) as restarted:
        assert get_outcomes(restarted, render_presentation(ADA), pause=Pause(2, 600)) == [Reason.PAUSED]


@pytest.mark.parametrize(("age_s", "outcome"), [(1, Reason.PAUSED), (31, "ada"), (-86400, "ada")])
def test_restored_lockout_depends_on_age(recognizer, age_s, outcome):
    for _ in range(5):
        recognizer.gallery.log.record(Event("denied", reason="unknown", time=time.time() - age_s))
    assert get_outcomes(recognizer, render_presentation(ADA)) == [outcome]


def test_attempt_before_camera_loss_counts(recognizer):
    frames = [render_frame(IMPOSTOR)] * 2 + [None] + render_empty_frames(4)
    outcomes = get_outcomes(recognizer, frames * 2 + render_presentation(ADA), pause=Pause(2, 30))
    assert outcomes == [Reason.UNKNOWN, Reason.UNKNOWN, Reason.PAUSED]


@pytest.mark.parametrize("gain", [0.03, 0.05, 0.08, 3.0, 4.0])
def test_badly_exposed_finger_does_not_count(recognizer, gain):
    frames = [cv2.convertScaleAbs(render_frame(IMPOSTOR), alpha=gain)] * 6 + render_empty_frames(4)
    assert get_outcomes(recognizer, frames + render_presentation(ADA), pause=Pause(1, 30))[-1] == "ada"
