import pytest
from gallery_helpers import execute_sql
from helpers import render_enrollment_frames, render_frame

from fvedge.runtime import Reason, Recognizer
from fvedge.runtime.enrollment import template_pager

SEEDS = range(1, 5)


@pytest.fixture
def recognizer(tmp_path, monkeypatch):
    monkeypatch.setattr(template_pager, "MAX_RESIDENT_FINGER_COUNT", 1)
    with Recognizer(tmp_path) as recognizer:
        for seed in SEEDS:
            recognizer.enroll(f"person {seed}", render_enrollment_frames(seed))
        yield recognizer


def test_evicted_templates_give_same_decisions(recognizer, tmp_path, monkeypatch):
    frames = [render_frame(seed) for seed in (*SEEDS, 9)]
    with Recognizer(tmp_path) as paged_recognizer:
        decisions = list(map(paged_recognizer.identify, frames))
    assert [decision.person for decision in decisions] == [*(f"person {seed}" for seed in SEEDS), None]
    assert [recognizer.identify(frame).person for frame in frames] == [decision.person for decision in decisions]
    monkeypatch.undo()
    with Recognizer(tmp_path) as resident_recognizer:
        assert list(map(resident_recognizer.identify, frames)) == decisions


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM templates", "UPDATE templates SET sealed = zeroblob(100)"],
)
def test_unreadable_evicted_templates_are_reported_and_extracted_again(recognizer, tmp_path, statement, caplog):
    execute_sql(tmp_path, statement)
    assert [recognizer.identify(render_frame(1)).person for _ in range(2)] == ["person 1"] * 2
    assert caplog.text.count("The templates of person 1's finger 1") == 1


def test_unreadable_evicted_finger_without_frames_matches_nothing(recognizer, tmp_path, caplog):
    for table in ("templates", "frames"):
        execute_sql(tmp_path, f"DELETE FROM {table}")
    assert recognizer.identify(render_frame(1)).reason is Reason.UNKNOWN
    assert "The frames of person 1's finger 1" in caplog.text
