import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import date, timedelta

import numpy as np
import pytest
from helpers import render_enrollment_frames, render_frame
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fvedge.runtime import (
    FvedgeError,
    Gallery,
    InvalidInputError,
    Reason,
    Recognizer,
    StorageError,
    UnknownPersonError,
    UnusableFrameError,
)
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.matching import Match, Matcher
from fvedge.simulator import JUNK_KINDS, junk


def test_identify_accepts_enrolled_finger(recognizer):
    decision = recognizer.identify(render_frame(2))
    assert decision
    assert (decision.person, decision.finger, decision.reason) == ("bob", "right index", Reason.MATCH)


def test_identify_rejects_impostor(recognizer):
    for impostor_seed in range(100, 106):
        decision = recognizer.identify(render_frame(impostor_seed))
        assert not decision
        assert (decision.person, decision.finger, decision.reason) == (None, None, Reason.UNKNOWN)


def test_in_memory_gallery_accepts_only_after_enrollment():
    with Recognizer() as recognizer:
        assert recognizer.identify(render_frame(1)).reason is Reason.UNKNOWN
        recognizer.enroll("ada", render_frame(1, 0))
        assert recognizer.identify(render_frame(1)).person == "ada"


def test_verify_accepts_only_claimed_person(recognizer):
    assert recognizer.verify(" ada ", render_frame(1)).person == "ada"
    assert not recognizer.verify("ada", render_frame(2))


def test_verify_rejects_unknown_name(recognizer):
    with pytest.raises(UnknownPersonError, match="No person named eve"):
        recognizer.verify("eve", render_frame(1))


def test_verify_rejects_none_as_name(recognizer):
    with pytest.raises(InvalidInputError, match="A name"):
        recognizer.verify(None, render_frame(1))


def test_compare_scores_mated_pair_higher(recognizer):
    frames = (render_frame(5), render_frame(5, 0), render_frame(6))
    probe, mated, non_mated = (recognizer.extract(frame) for frame in frames)
    assert recognizer.compare(probe, mated) > recognizer.compare(probe, non_mated)


def test_non_finger_frame_fails_acquisition(recognizer):
    for frame in [render_frame(None), *(junk(kind, 0) for kind in JUNK_KINDS)]:
        assert recognizer.identify(frame).reason not in (Reason.MATCH, Reason.UNKNOWN)
        with pytest.raises(UnusableFrameError):
            recognizer.enroll("eve", [frame] * 3)
    assert len(recognizer.gallery) == 2


@pytest.mark.parametrize("score", [math.nan, math.inf])
def test_identify_rejects_non_finite_score(recognizer, monkeypatch, score):
    finger_id = recognizer.gallery.fingers("ada")[0].id
    monkeypatch.setattr(Matcher, "identify", lambda *_: Match(finger_id, score, 2))
    decision = recognizer.identify(render_frame(1))
    assert not decision
    assert decision.score is None


@pytest.mark.parametrize(
    ("attributes", "expected_reason"),
    [
        ({"suspended": True}, Reason.SUSPENDED),
        ({"valid_until": date.today() - timedelta(1)}, Reason.EXPIRED),
        ({"valid_from": date.today() + timedelta(2)}, Reason.NOT_YET_VALID),
    ],
)
def test_denial_omits_person_name(recognizer, attributes, expected_reason):
    recognizer.gallery.update("ada", **attributes)
    for decision in (recognizer.identify(render_frame(1)), recognizer.verify("ada", render_frame(1))):
        assert (decision.accepted, decision.person, decision.reason) == (False, None, expected_reason)


def test_validity_dates_are_inclusive(recognizer, monkeypatch):
    recognizer.gallery.update("ada", valid_from=date(2031, 5, 6), valid_until=date(2031, 5, 6))
    monkeypatch.setattr(time, "time", lambda: time.mktime((2031, 5, 6, 23, 59, 0, 0, 0, -1)))
    assert recognizer.identify(render_frame(1))


def test_unset_clock_denies_only_people_with_dates(recognizer, monkeypatch):
    recognizer.gallery.update("ada", valid_until=date(2020, 1, 1))
    monkeypatch.setattr(time, "time", lambda: 90_000.0)
    assert recognizer.identify(render_frame(1)).reason is Reason.CLOCK_UNSET
    assert recognizer.identify(render_frame(2))


@pytest.mark.parametrize("fpir", [0, -1, 1, math.nan, "0.001"])
def test_recognizer_rejects_invalid_fpir(fpir):
    with pytest.raises(FvedgeError, match="fpir"):
        Recognizer(fpir=fpir)


def test_identify_fails_after_close(recognizer):
    recognizer.close()
    with pytest.raises(StorageError, match="closed"):
        recognizer.identify(render_frame(1))


@settings(suppress_health_check=list(HealthCheck))
@given(
    arrays(
        st.sampled_from([np.uint8, np.uint16, np.int32, np.float32, np.float64, np.bool_]),
        array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
        | st.tuples(st.integers(30, 90), st.integers(30, 90))
        | st.tuples(st.integers(30, 90), st.integers(30, 90), st.integers(1, 4)),
    )
)
def test_identify_rejects_arbitrary_array(recognizer, frame):
    try:
        assert not recognizer.identify(frame)
    except InvalidInputError as error:
        assert "frame" in str(error)


def test_errors_module_imports_no_native_library():
    program = "import sys, fvedge.runtime.errors; sys.exit(bool({'cv2', 'faiss', 'cryptography'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_identify_is_correct_during_concurrent_changes(recognizer):
    def enroll_and_remove():
        for _ in range(5):
            recognizer.enroll("cy", render_enrollment_frames(3))
            recognizer.remove("cy")

    def collect_names(finger_seed):
        return {recognizer.identify(render_frame(finger_seed)).person for _ in range(40)}

    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(enroll_and_remove)
        ada_names, bob_names, cy_names = pool.map(collect_names, (1, 2, 3))
        writer.result()
    assert (ada_names, bob_names) == ({"ada"}, {"bob"})
    assert cy_names <= {"cy", None}


@pytest.mark.parametrize(
    ("modify_gallery", "expected_reason"), [(Gallery.remove, Reason.UNKNOWN), (Gallery.suspend, Reason.SUSPENDED)]
)
def test_change_during_inference_commits_and_applies(recognizer, monkeypatch, modify_gallery, expected_reason):
    create_probe = Extractor.create_probe

    def modify_and_extract(*arguments):
        pool.submit(modify_gallery, recognizer.gallery, "ada").result(timeout=60)
        return create_probe(*arguments)

    monkeypatch.setattr(Extractor, "create_probe", modify_and_extract)
    with ThreadPoolExecutor(1) as pool:
        assert recognizer.identify(render_frame(1)).reason is expected_reason


@pytest.mark.parametrize("operation", ["remove", "reenroll"])
@pytest.mark.parametrize("is_writer", [False, True], ids=["reader", "writer"])
def test_blocked_change_does_not_block_identify(recognizer, home, operation, is_writer):
    frames = render_enrollment_frames(3)
    with Gallery(home) as other_gallery, ThreadPoolExecutor(1) as pool:
        with other_gallery.store.write_transaction() if is_writer else other_gallery.store.read_transaction():
            if operation == "remove":
                change = pool.submit(recognizer.remove, "ada")
            else:
                change = pool.submit(recognizer.enroll, "ada", frames, "right index", replace=True)
            assert not wait([change], 0.3).done
            assert not recognizer.identify(render_frame(100))
            assert not change.done()
        change.result()
    assert not recognizer.identify(render_frame(1))
    assert len(recognizer.gallery) == (1 if operation == "remove" else 2)
