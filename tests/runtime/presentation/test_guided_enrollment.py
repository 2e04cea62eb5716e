import threading
from contextlib import closing

import pytest
from helpers import render_frame
from scripted_frames import (
    ADA,
    BLACK_FRAME,
    FRAME_RATE,
    IMPOSTOR,
    NEW_FINGER,
    ScriptedSource,
    add_noise,
    get_decided_people,
    render_presentation,
)

from fvedge.runtime import ConflictError, Watch
from fvedge.runtime.presentation import EnrollmentState, guided_enrollment


def test_enrollment_consumes_three_presentations(recognizer):
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy", "thumb")
    enrollment_frames = []
    for capture_seed, frame_count in enumerate((40, 15, 40)):
        enrollment_frames += render_presentation(NEW_FINGER, capture_seed, frame_count)
    observations = watch.follow(ScriptedSource(enrollment_frames + render_presentation(NEW_FINGER)))
    decided_people = {
        index: observation.decision.person for index, observation in enumerate(observations) if observation.event
    }
    assert (enrollment.state, enrollment.capture_count, enrollment.enrolled_finger.label) == (
        EnrollmentState.DONE,
        3,
        "thumb",
    )
    assert decided_people == {len(enrollment_frames) + 1: "cy"}


def test_enrollment_rejects_concurrent_start(recognizer):
    watch = Watch(recognizer)
    watch.enroll("eve")
    with pytest.raises(ConflictError, match="eve is being enrolled"):
        watch.enroll("cy")


def test_enrollment_disables_identification(recognizer):
    watch = Watch(recognizer)
    enrollment = watch.enroll("eve")
    assert get_decided_people(watch, render_presentation(ADA) * 3) == []
    assert "already enrolled as ada" in enrollment.error


def test_enrollment_fails_after_capture_timeout(recognizer):
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy")
    frames = [None] * int(FRAME_RATE * guided_enrollment.CAPTURE_TIMEOUT_S + 5) + render_presentation(ADA)
    assert get_decided_people(watch, frames) == ["ada"]
    assert enrollment.state is EnrollmentState.FAILED


def test_enrollment_pauses_and_fails_without_heartbeat(recognizer, monkeypatch):
    def generate_frames():
        yield from render_presentation(NEW_FINGER, 0)
        monkeypatch.setattr(guided_enrollment, "HEARTBEAT_PAUSE_S", 0)
        yield from render_presentation(NEW_FINGER, 1) + render_presentation(NEW_FINGER, 2)
        monkeypatch.setattr(guided_enrollment, "HEARTBEAT_TIMEOUT_S", 0)
        yield from render_presentation(ADA)

    monkeypatch.setattr(guided_enrollment, "HEARTBEAT_PAUSE_S", 3600)
    monkeypatch.setattr(guided_enrollment, "HEARTBEAT_TIMEOUT_S", 3600)
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy", client="terminal")
    assert get_decided_people(watch, generate_frames()) == ["ada"]
    assert (enrollment.capture_count, enrollment.state) == (1, EnrollmentState.FAILED)


def render_enrollment_presentations():
    return [frame for capture_seed in range(3) for frame in render_presentation(NEW_FINGER, capture_seed)]


@pytest.fixture
def captured_enrollment(recognizer, monkeypatch):
    """A client's enrollment of cy in the state `CAPTURED`, and an iterator over the rest: a presentation of ada."""
    monkeypatch.setattr(guided_enrollment, "HEARTBEAT_PAUSE_S", 3600)
    monkeypatch.setattr(guided_enrollment, "HEARTBEAT_TIMEOUT_S", 3600)
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy", client="terminal")
    with closing(watch.follow(render_enrollment_presentations() + render_presentation(ADA))) as observations:
        while enrollment.state is EnrollmentState.CAPTURING:
            next(observations)
        assert enrollment.state is EnrollmentState.CAPTURED
        yield enrollment, observations


def test_client_enrollment_is_stored_once_on_confirmation(recognizer, captured_enrollment):
    enrollment, _ = captured_enrollment
    assert "cy" not in recognizer.gallery
    assert [enrollment.confirm()] == [enrollment.confirm()] == recognizer.gallery.fingers("cy")


@pytest.mark.parametrize("cause", ["cancellation", "lease_expiry"])
def test_ended_enrollment_stores_nothing(recognizer, captured_enrollment, monkeypatch, cause):
    enrollment, observations = captured_enrollment
    if cause == "cancellation":
        enrollment.cancel()
    else:
        monkeypatch.setattr(guided_enrollment, "HEARTBEAT_TIMEOUT_S", 0)
    with pytest.raises(ConflictError, match="start it again"):
        enrollment.confirm()
    assert [observation.decision.person for observation in observations if observation.event] == ["ada"]
    assert "cy" not in recognizer.gallery


def test_confirmation_requires_all_captures(recognizer):
    with pytest.raises(ConflictError, match="0 of 3 captures"):
        Watch(recognizer).enroll("cy", client="terminal").confirm()


def test_enrollment_fails_if_name_was_taken(recognizer, captured_enrollment):
    recognizer.enroll("cy", render_frame(IMPOSTOR))
    with pytest.raises(ConflictError, match="created during this enrollment"):
        captured_enrollment[0].confirm()
    assert len(recognizer.gallery.fingers("cy")) == 1


def test_enrollment_fails_if_person_was_removed(recognizer):
    watch = Watch(recognizer)
    enrollment = watch.enroll("bob")
    recognizer.remove("bob")
    get_decided_people(watch, render_enrollment_presentations())
    assert enrollment.state is EnrollmentState.FAILED
    assert "bob" not in recognizer.gallery


def test_similar_name_is_rejected_at_start(recognizer):
    watch = Watch(recognizer)
    with pytest.raises(ConflictError, match="similar to ada"):
        watch.enroll("Áda")
    assert watch.enroll("Áda", allow_similar_name=True).is_active


def test_lamp_dropout_gives_no_second_capture(recognizer):
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy")
    get_decided_people(watch, add_noise(([render_frame(NEW_FINGER)] * 10 + [BLACK_FRAME] * 4) * 2))
    assert enrollment.capture_count == 1


def test_gallery_error_fails_enrollment_and_not_loop(recognizer, home):
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy")
    (home / "gallery.db").rename(home / "moved.db")
    get_decided_people(watch, render_presentation(NEW_FINGER))
    assert "gallery.db" in enrollment.error


def test_storing_does_not_block_live_identification(recognizer, monkeypatch):
    is_released = threading.Event()
    monkeypatch.setattr(recognizer, "enroll", lambda *_, **__: is_released.wait(60))
    watch = Watch(recognizer)
    enrollment = watch.enroll("cy")
    source = ScriptedSource(render_enrollment_presentations() + render_presentation(ADA))
    source.is_live = True
    with closing(watch.follow(source)) as observations:
        assert next(observation.decision for observation in observations if observation.event).person == "ada"
        assert enrollment.state is EnrollmentState.CAPTURED
        is_released.set()
