import pytest
from helpers import render_enrollment_frames, render_frame

from fvedge.runtime import (
    EnrollmentRejectedError,
    FvedgeError,
    LabelConflictError,
    SimilarNameError,
    UnknownPersonError,
)
from fvedge.runtime.enrollment import EnrollmentOptions


@pytest.mark.parametrize("outlier_seed", [None, 50], ids=["empty_sensor", "other_finger"])
def test_enroll_discards_outlier_capture(recognizer, outlier_seed):
    recognizer.enroll("cy", [render_frame(3, 0), render_frame(outlier_seed), render_frame(3, 1)])
    assert recognizer.identify(render_frame(3)).person == "cy"
    assert not recognizer.identify(render_frame(50))
    assert [len(frames) for finger, frames in recognizer.gallery.captures() if finger.person == "cy"] == [2]


def test_enroll_warns_about_discarded_captures(recognizer, caplog):
    recognizer.enroll("cy", [render_frame(3), render_frame(None), render_frame(None)])
    assert "Capture 3 of cy's finger 1 was discarded. No finger" in caplog.text


def test_enroll_rejects_inconsistent_captures(recognizer):
    with pytest.raises(EnrollmentRejectedError, match="same finger"):
        recognizer.enroll("cy", [render_frame(3), render_frame(4), render_frame(5)])
    assert "cy" not in recognizer.gallery


def test_enroll_rejects_duplicate_under_other_name(recognizer):
    with pytest.raises(EnrollmentRejectedError, match="already enrolled as ada"):
        recognizer.enroll("eve", [render_frame(1, 5), render_frame(1, 6)])
    assert "eve" not in recognizer.gallery


def test_enroll_rejects_duplicate_under_other_label(recognizer):
    with pytest.raises(EnrollmentRejectedError, match="already enrolled as ada's right index"):
        recognizer.enroll("ada", render_enrollment_frames(1), "thumb")


def test_labels_are_case_insensitive(recognizer):
    recognizer.enroll("ada", render_enrollment_frames(1), "Right Index")
    recognizer.remove("ada", "RIGHT INDEX")
    assert not recognizer.identify(render_frame(1))


def test_enroll_without_label_adds_or_replaces_by_match(recognizer):
    recognizer.enroll("ada", render_enrollment_frames(3))
    recognizer.enroll("ada", [render_frame(1, 5)])
    assert [finger.label for finger in recognizer.gallery.fingers("ada")] == ["finger 1", "right index"]
    assert recognizer.identify(render_frame(3)).finger == "finger 1"


def test_enroll_with_report_gives_reason_per_discarded_capture(recognizer):
    frames = [render_frame(None), render_frame(3, 0), render_frame(50), render_frame(3, 1)]
    reasons = recognizer.enroll_with_report("cy", frames).discarded_captures
    assert list(reasons) == [0, 2]
    assert "No finger" in reasons[0]
    assert "different finger" in reasons[2]


def test_enroll_replaces_different_finger_only_on_request(recognizer):
    with pytest.raises(LabelConflictError, match="ada's enrolled right index"):
        recognizer.enroll("ada", render_enrollment_frames(3), "Right Index")
    assert [recognizer.identify(render_frame(seed)).person for seed in (1, 3)] == ["ada", None]
    recognizer.enroll("ada", render_enrollment_frames(3), "right index", replace=True)
    assert [recognizer.identify(render_frame(seed)).person for seed in (1, 3)] == [None, "ada"]


@pytest.mark.parametrize("name", ["Ada", "adá"])
def test_enroll_creates_similar_name_only_on_request(recognizer, name):
    with pytest.raises(SimilarNameError, match="ada"):
        recognizer.enroll(name, render_enrollment_frames(3))
    assert len(recognizer.gallery) == 2
    recognizer.enroll(name, render_enrollment_frames(3), allow_similar_name=True)
    recognizer.enroll(name, render_enrollment_frames(4))
    assert [recognizer.identify(render_frame(seed)).person for seed in (1, 3, 4)] == ["ada", name, name]


def test_enroll_does_not_recreate_removed_person(recognizer):
    person = recognizer.gallery.person("ada")
    recognizer.remove("ada")
    recognizer.enroll("ada", render_enrollment_frames(4))
    with pytest.raises(UnknownPersonError):
        recognizer.enroll(person, render_enrollment_frames(3))
    assert not recognizer.identify(render_frame(3))


def test_enroll_many_skips_removed_people_and_namesakes(recognizer):
    recognizer.remove("bob")
    requests = [("ada", render_enrollment_frames(3), None), ("bob", render_enrollment_frames(2), None)]
    assert all(isinstance(result, EnrollmentRejectedError) for result in recognizer.enroll_many(requests))
    assert [recognizer.identify(render_frame(seed)).person for seed in (3, 2)] == [None, None]
    recognizer.enroll_many(requests, EnrollmentOptions(add_fingers=True, allow_removed=True))
    assert [recognizer.identify(render_frame(seed)).person for seed in (3, 2)] == ["ada", "bob"]


def test_enroll_many_adds_finger_to_person_given_by_record(recognizer):
    recognizer.enroll_many([(recognizer.gallery.person("ada"), render_enrollment_frames(3), None)])
    assert recognizer.identify(render_frame(3)).person == "ada"


def test_enroll_many_returns_error_per_rejected_finger(recognizer):
    results = recognizer.enroll_many(
        [
            ("cy", render_enrollment_frames(3), None),
            ("duplicate", render_enrollment_frames(3), None),
            ("", render_enrollment_frames(4), None),
            ("di", render_enrollment_frames(4), "thumb"),
        ]
    )
    assert [isinstance(result, FvedgeError) for result in results] == [False, True, True, False]
    assert [person.name for person in recognizer.gallery] == ["ada", "bob", "cy", "di"]
