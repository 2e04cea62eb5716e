import time
from unittest.mock import Mock

import pytest
from helpers import render_enrollment_frames, render_frame
from scripted_frames import ADA, BOB, NEW_FINGER, feed_frames, render_empty_frames, render_presentation

from fvedge.runtime import InvalidInputError, Pause, Reason, UnknownPersonError, Watch
from fvedge.runtime.matching.matcher import Match


def render_short_presentations(*finger_seeds):
    return [
        frame
        for capture_seed, finger_seed in enumerate(finger_seeds, 9)
        for frame in render_presentation(finger_seed, capture_seed, frame_count=2)
    ]


@pytest.fixture
def watch(recognizer):
    with Watch(recognizer) as watch:
        yield watch


@pytest.fixture
def card_watch(recognizer):
    with Watch(recognizer, Pause(2, 30), require_claim=True) as watch:
        yield watch


def test_claim_applies_to_one_presentation(watch):
    watch.claim_identity("ada")
    assert feed_frames(watch, render_short_presentations(BOB, BOB)) == [Reason.UNKNOWN, "bob"]


def test_required_claim_rejects_finger_alone(card_watch):
    card_watch.claim_identity("ada")
    assert feed_frames(card_watch, render_short_presentations(ADA, ADA)) == ["ada", Reason.NO_CLAIM]


def test_unknown_card_matches_no_finger(recognizer, watch):
    watch.claim_identity(recognizer.gallery.find_by_card(1))
    assert feed_frames(watch, render_short_presentations(ADA)) == [Reason.UNKNOWN]


def test_claim_of_removed_person_matches_no_finger(recognizer, watch):
    watch.claim_identity("ada")
    recognizer.remove("ada")
    recognizer.enroll("ada", render_enrollment_frames(NEW_FINGER))
    assert feed_frames(watch, render_short_presentations(NEW_FINGER)) == [Reason.UNKNOWN]


def test_claim_of_suspended_person_is_denied(recognizer, watch):
    watch.claim_identity("ada")
    recognizer.gallery.suspend("ada")
    assert feed_frames(watch, render_short_presentations(ADA)) == [Reason.SUSPENDED]


@pytest.mark.parametrize(("start_time", "expected_outcome"), [(5, "ada"), (60, Reason.NO_CLAIM)])
def test_claim_expires_by_frame_timestamps(card_watch, start_time, expected_outcome):
    feed_frames(card_watch, render_empty_frames(1))
    card_watch.claim_identity("ada", 30)
    assert feed_frames(card_watch, render_short_presentations(ADA), start_time) == [expected_outcome]


def test_claim_expires_without_frames(card_watch):
    card_watch.claim_identity("ada", 0.1)
    time.sleep(0.11)
    assert feed_frames(card_watch, render_short_presentations(ADA)) == [Reason.NO_CLAIM]


def test_expiry_between_attempts_does_not_enable_identification(watch):
    watch.claim_identity("ada", 30)
    assert feed_frames(watch, [render_frame(BOB)] * 2) == []
    assert feed_frames(watch, render_presentation(BOB), start_time=60) == [Reason.UNKNOWN]


def test_claim_during_decision_applies_to_next_presentation(recognizer):
    watch = Watch(recognizer, require_claim=True, authorize=lambda _: watch.claim_identity("bob") or True)
    watch.claim_identity("ada")
    with watch:
        assert feed_frames(watch, render_short_presentations(ADA, BOB)) == ["ada", "bob"]


def test_failed_verifications_cause_lockout(card_watch):
    outcomes = []
    for index, finger_seed in enumerate((BOB, NEW_FINGER, ADA)):
        card_watch.claim_identity("ada")
        outcomes += feed_frames(card_watch, render_short_presentations(finger_seed), start_time=index)
    assert outcomes == [Reason.UNKNOWN, Reason.UNKNOWN, Reason.PAUSED]


def test_reference_claim_is_logged_with_name(recognizer, card_watch):
    card_watch.claim_identity(recognizer.create_reference(render_enrollment_frames(NEW_FINGER)), name="visitor")
    assert feed_frames(card_watch, render_short_presentations(NEW_FINGER)) == ["visitor"]
    assert next(recognizer.gallery.log.events()).person == "visitor"


def test_reference_attempts_divide_fpir(recognizer, watch, monkeypatch):
    watch.claim_identity(recognizer.create_reference(render_enrollment_frames(NEW_FINGER)))
    monkeypatch.setattr(Match, "meets_threshold", threshold_spy := Mock(return_value=False))
    assert feed_frames(watch, render_presentation(ADA)) == [Reason.UNKNOWN]
    assert sum(call.args[0] for call in threshold_spy.call_args_list) == pytest.approx(recognizer.fpir)


@pytest.mark.parametrize(
    ("arguments", "error_class"),
    [
        ({"who": 4711}, InvalidInputError),
        ({"who": "cy"}, UnknownPersonError),
        ({"who": "ada", "timeout_s": float("nan")}, InvalidInputError),
        ({"who": "ada", "name": "bob"}, InvalidInputError),
    ],
)
def test_invalid_claim_raises(watch, arguments, error_class):
    with pytest.raises(error_class):
        watch.claim_identity(**arguments)
