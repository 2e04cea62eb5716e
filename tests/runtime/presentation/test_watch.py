import itertools
import threading
from contextlib import closing
from dataclasses import replace
from unittest.mock import DEFAULT, Mock

import cv2
import numpy as np
import pytest
from helpers import render_frame, wait_until
from scripted_frames import (
    ADA,
    BLACK_FRAME,
    BOB,
    IMPOSTOR,
    NEW_FINGER,
    OTHER_IMPOSTOR,
    ScriptedSource,
    get_outcomes,
    get_prompts,
    get_state_sequence,
    render_empty_frames,
    render_presentation,
    render_presentations,
)

from fvedge.runtime import (
    Decision,
    InvalidInputError,
    Pause,
    Prompt,
    Reason,
    UnusableFrameError,
    Watch,
)
from fvedge.runtime.extraction import extractor
from fvedge.runtime.matching.matcher import Match
from fvedge.runtime.presentation import WatchState


@pytest.fixture
def misplaced_frames(recognizer, monkeypatch):
    """Frames that the detector reports as a misplaced finger."""
    marker_level = 77
    original_locate = recognizer.locate

    def locate_finger(frame):
        if frame.min() == marker_level:
            raise UnusableFrameError(Reason.MISPLACED)
        return original_locate(frame)

    monkeypatch.setattr(recognizer, "locate", locate_finger)
    return [BLACK_FRAME + marker_level] * 20


@pytest.fixture(params=["outlined", "misplaced"])
def false_detection_frames(request, recognizer, monkeypatch):
    """Frames of the empty sensor in which the detector reports a finger."""
    original_locate = recognizer.locate

    def locate_finger(frame):
        try:
            return original_locate(frame)
        except UnusableFrameError:
            if request.param == "misplaced":
                raise UnusableFrameError(Reason.MISPLACED) from None
            return original_locate(render_frame(ADA))

    monkeypatch.setattr(recognizer, "locate", locate_finger)
    return [cv2.convertScaleAbs(render_frame(None), beta=60)] * 10


def test_watch_decides_once_per_presentation(recognizer):
    frames = render_empty_frames(5) + render_presentation(ADA, frame_count=60)
    frames += render_presentation(IMPOSTOR, frame_count=60) + render_presentations(BOB, BOB)
    assert get_outcomes(recognizer, frames) == ["ada", Reason.UNKNOWN, "bob", "bob"]


def test_watch_logs_each_decision(recognizer):
    get_outcomes(recognizer, render_presentations(ADA, IMPOSTOR, BOB, BOB))
    entries = [(event.event, event.person) for event in recognizer.gallery.log.events(4)]
    assert entries[::-1] == [("granted", "ada"), ("denied", None), ("granted", "bob"), ("granted", "bob")]


def test_watch_accepts_frame_iterable(recognizer):
    assert [decision.person for decision in recognizer.watch(render_presentations(ADA, BOB))] == ["ada", "bob"]


def test_watch_prompts_in_order(recognizer):
    prompts = get_prompts(recognizer, render_empty_frames(1) + render_presentation(ADA, frame_count=3))
    assert prompts[:4] == [Prompt.PLACE, Prompt.HOLD, Prompt.LIFT, Prompt.LIFT]
    assert prompts[-1] is Prompt.PLACE


def test_watch_states_during_identification(recognizer):
    states = get_state_sequence(Watch(recognizer), render_empty_frames(1) + render_presentation(ADA))
    assert states == [WatchState.IDLE, WatchState.IDENTIFYING, WatchState.AWAITING_REMOVAL, WatchState.IDLE]


def test_watch_states_during_enrollment(recognizer):
    watch = Watch(recognizer)
    watch.enroll("cy")
    states = get_state_sequence(watch, render_presentation(NEW_FINGER))
    assert states == [WatchState.ENROLLING, WatchState.AWAITING_REMOVAL, WatchState.IDLE]


@pytest.mark.parametrize(
    ("finger_seed", "frame_count", "is_enrolling"),
    [
        pytest.param(ADA, 4, False, id="accepted"),
        pytest.param(IMPOSTOR, 15, False, id="rejected"),
        pytest.param(ADA, 1, False, id="decided_on_removal"),
        pytest.param(NEW_FINGER, 10, True, id="enrollment_capture"),
    ],
)
def test_watch_runs_each_network_once_per_frame(recognizer, monkeypatch, finger_seed, frame_count, is_enrolling):
    detector_spy = Mock(wraps=extractor.detect_finger)
    encoder_spy = Mock(wraps=recognizer.extractor.create_probe)
    monkeypatch.setattr(extractor, "detect_finger", detector_spy)
    monkeypatch.setattr(recognizer.extractor, "create_probe", encoder_spy)
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy") if is_enrolling else None
    decision_count = encoder_call_count = 0
    for observation in watch.follow(ScriptedSource(render_presentation(finger_seed, frame_count=frame_count))):
        assert detector_spy.call_count <= 1
        assert encoder_spy.call_count == (1 if observation.outline else 0)
        decision_count += observation.decision is not None
        encoder_call_count += encoder_spy.call_count
        detector_spy.reset_mock()
        encoder_spy.reset_mock()
    assert encoder_call_count == frame_count
    assert (enrollment.capture_count if is_enrolling else decision_count) == 1


def test_misplaced_finger_prompts_adjustment(recognizer, misplaced_frames):
    assert get_prompts(recognizer, misplaced_frames[:2]) == [Prompt.ADJUST] * 2


def test_misplaced_finger_is_rejected_unless_adjusted(recognizer, misplaced_frames):
    frames = misplaced_frames + render_presentation(ADA) + misplaced_frames + render_empty_frames(4)
    assert get_outcomes(recognizer, frames) == ["ada", Reason.MISPLACED]


def test_attempts_divide_fpir(recognizer, monkeypatch):
    attempt_fpirs = []
    monkeypatch.setattr(Match, "meets_threshold", lambda _, fpir: attempt_fpirs.append(fpir))
    assert get_outcomes(recognizer, render_presentation(IMPOSTOR, frame_count=200)) == [Reason.UNKNOWN]
    assert len(attempt_fpirs) > 1
    assert sum(attempt_fpirs) <= recognizer.fpir * 1.000001


def test_watch_retries_after_failed_attempt(recognizer):
    assert get_outcomes(recognizer, [render_frame(IMPOSTOR)] * 2 + render_presentation(ADA)) == ["ada"]


def test_watch_decides_short_presentations(recognizer):
    frames = render_presentation(ADA, frame_count=1) + render_presentation(IMPOSTOR, frame_count=2)
    frames += [render_frame(OTHER_IMPOSTOR)] * 3
    assert get_outcomes(recognizer, frames) == ["ada", Reason.UNKNOWN, Reason.UNKNOWN]


def test_watch_decides_at_end_of_stream(recognizer):
    assert get_outcomes(recognizer, [render_frame(ADA)]) == ["ada"]


@pytest.mark.parametrize("unlit_gain", [0, 0.15])
def test_watch_skips_unlit_frames(recognizer, unlit_gain):
    frames = []
    for finger_seed in (ADA, None, BOB):
        frames += [render_frame(finger_seed), (render_frame(finger_seed) * unlit_gain).astype(np.uint8)] * 15
    assert get_outcomes(recognizer, frames) == ["ada", "bob"]


def test_scene_change_starts_new_presentation(recognizer):
    transposed_frame = cv2.resize(render_frame(IMPOSTOR).T, (480, 640))
    assert len(get_outcomes(recognizer, [render_frame(ADA)] * 15 + [transposed_frame] * 30)) == 2


def test_false_detection_does_not_block_presentations(recognizer, false_detection_frames):
    frames = []
    for finger_seed, frame_count in ((ADA, 15), (IMPOSTOR, 3), (BOB, 15), (BOB, 15)):
        frames += [render_frame(finger_seed)] * frame_count + false_detection_frames
    assert get_outcomes(recognizer, frames) == ["ada", Reason.UNKNOWN, "bob", "bob"]


def test_false_detection_times_out(recognizer, false_detection_frames):
    assert get_prompts(recognizer, false_detection_frames * 17)[-1] is Prompt.PLACE


def test_consecutive_failures_cause_temporary_lockout(recognizer):
    frames = render_presentations(IMPOSTOR, OTHER_IMPOSTOR, ADA) + render_empty_frames(60) + render_presentation(ADA)
    outcomes = get_outcomes(recognizer, frames, pause=Pause(2, 2))
    assert outcomes == [Reason.UNKNOWN, Reason.UNKNOWN, Reason.PAUSED, "ada"]


def test_acceptance_resets_failure_count(recognizer):
    frames = render_presentations(IMPOSTOR, ADA, OTHER_IMPOSTOR, ADA)
    assert get_outcomes(recognizer, frames, pause=Pause(2, 30)) == [Reason.UNKNOWN, "ada"] * 2


def test_camera_loss_aborts_presentation(recognizer):
    assert get_outcomes(recognizer, [render_frame(ADA), None, None, *render_presentations(ADA, BOB)]) == ["bob"]


def test_watch_rejects_while_log_is_unwritable(recognizer):
    database = recognizer.gallery.log.access_events.database
    database.execute("PRAGMA query_only = ON")
    assert get_outcomes(recognizer, render_presentation(ADA)) == [Reason.FAULT]
    database.execute("PRAGMA query_only = OFF")
    assert get_outcomes(recognizer, render_presentation(ADA)) == ["ada"]


def test_watch_rejects_stale_frame(recognizer):
    source = ScriptedSource([render_frame(ADA)] * 5, frame_age_s=5)
    assert [decision.reason for decision in recognizer.watch(source)] == [Reason.FAULT]


def test_watch_reports_backend_error_while_idle(recognizer):
    def open_failing_backend():
        raise RuntimeError("engine build failed")

    encoder = recognizer.extractor.pipeline.encoder
    encoder.select_backend({"tensorrt": open_failing_backend}, is_explicit=True, in_background=True)
    encoder.wait_for_selection()
    watch = Watch(recognizer)
    list(watch.follow(ScriptedSource(render_empty_frames(3))))
    assert "engine build failed" in watch.error_message


@pytest.mark.parametrize("malformed_frame", [np.zeros((0, 0), np.uint8), np.zeros(7, np.uint8), "frame"])
def test_malformed_frame_is_temporary_fault(recognizer, malformed_frame):
    watch = Watch(recognizer)
    observations = watch.follow(ScriptedSource([malformed_frame, *render_presentation(ADA)]))
    assert next(observations).prompt is Prompt.NO_CAMERA
    assert watch.error_message
    assert [observation.decision.person for observation in observations if observation.event] == ["ada"]
    assert watch.error_message is None


def test_malformed_frame_in_list_raises(recognizer):
    with pytest.raises(InvalidInputError):
        list(recognizer.watch([render_frame(None), np.zeros(7, np.uint8)]))


def test_detector_error_does_not_end_loop(recognizer, monkeypatch):
    errors = [RuntimeError("detector failed")]
    monkeypatch.setattr(recognizer, "locate", Mock(wraps=recognizer.locate, side_effect=errors + [DEFAULT] * 99))
    assert get_outcomes(recognizer, render_presentation(ADA)) == ["ada"]


def test_pruning_runs_on_worker_that_ends_with_loop(recognizer, monkeypatch):
    is_released, prune_threads = threading.Event(), []

    def prune_until_released(*_):
        prune_threads.append(threading.current_thread())
        assert is_released.wait(60)

    monkeypatch.setattr(recognizer.gallery.log, "prune", prune_until_released)
    decisions = recognizer.watch(render_empty_frames(3) + render_presentation(ADA))
    assert next(decisions).person == "ada"
    is_released.set()
    decisions.close()
    assert [thread.is_alive() for thread in prune_threads] == [False]


def test_missing_log_is_replaced_while_idle(recognizer, home):
    with Watch(recognizer) as watch:
        watch.process_frame(render_frame(None))
        (home / "log.db").rename(home / "moved.db")
        wait_until(lambda: watch.process_frame(render_frame(None)) and (home / "log.db").exists())
    assert next(recognizer.gallery.log.events()).event == "log_lost"


def test_error_message_follows_missing_database(recognizer, home):
    file_name = "gallery.db"
    watch = Watch(recognizer)
    with closing(watch.follow(itertools.repeat(render_frame(None)))) as observations:
        next(observations)
        (home / file_name).rename(home / "moved.db")
        assert file_name in wait_until(lambda: next(observations) and watch.error_message)
        (home / "moved.db").rename(home / file_name)
        wait_until(lambda: next(observations) and watch.error_message is None)


def test_badly_exposed_comparisons_count_as_attempts(recognizer, monkeypatch):
    match_spy = Mock(return_value=Decision(Reason.TOO_DARK, score=1.0))
    monkeypatch.setattr(recognizer, "match_probe", match_spy)
    assert get_outcomes(recognizer, render_presentation(ADA, frame_count=30)) == [Reason.TOO_DARK]
    assert match_spy.call_count == 3


@pytest.mark.parametrize(("frozen_frame_count", "expected_people"), [(99, []), (10, ["ada"])])
def test_possibly_frozen_frames_are_not_matched(recognizer, frozen_frame_count, expected_people):
    class FrozenSource(ScriptedSource):
        def ticks(self):
            for index, tick in enumerate(super().ticks()):
                yield replace(tick, may_be_frozen=index < frozen_frame_count)

    assert [decision.person for decision in recognizer.watch(FrozenSource(render_presentation(ADA)))] == expected_people
