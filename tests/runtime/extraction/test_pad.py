from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from helpers import render_enrollment_frames, render_frame
from scripted_frames import ADA, IMPOSTOR, get_outcomes, render_empty_frames, render_presentation

from fvedge.runtime import Pause, Presentation, Reason, Recognizer, Reference, Template, read_image
from fvedge.runtime.extraction import (
    ROI_SHAPE,
    SensorBaseline,
    compute_pad_features,
    compute_print_score,
    passes_print_check,
)
from fvedge.simulator import PrintAttack


@cache
def render_print():
    return PrintAttack("clahe").capture(render_frame(ADA), seed=0)


async def confirm_asynchronously(_):
    yield True


def test_first_enrolled_finger_is_protected():
    with Recognizer() as recognizer:
        recognizer.enroll("ada", render_frame(ADA, 0))
        assert recognizer.identify(render_frame(ADA))
        decision = recognizer.identify(render_print())
        assert (decision.reason, decision.person, decision.denied_person) == (Reason.PRESENTATION_ATTACK, None, "ada")
        recognizer.pad_detectors.clear()
        assert recognizer.identify(render_print())


def test_verify_rejects_print_after_reopening(recognizer, home):
    with Recognizer(home) as reopened:
        assert reopened.verify("ada", render_print()).reason is Reason.PRESENTATION_ATTACK


def test_reference_rejects_print(recognizer):
    reference = Reference.from_bytes(recognizer.create_reference(render_enrollment_frames(ADA)).to_bytes())
    assert recognizer.verify_reference(reference, render_frame(ADA))
    assert recognizer.verify_reference(reference, render_print()).reason is Reason.PRESENTATION_ATTACK


def test_reference_without_pad_features_denies(recognizer):
    template = replace(recognizer.extract(render_frame(ADA, 0)), pad_features=None)
    reference = Reference.from_templates([template], template.model_digest)
    assert recognizer.verify_reference(reference, render_frame(ADA)).reason is Reason.PRESENTATION_ATTACK


def test_attack_ends_presentation_and_counts_toward_lockout(recognizer):
    frames = [render_print()] * 3 + render_presentation(ADA) + render_empty_frames(10) + render_presentation(ADA)
    assert get_outcomes(recognizer, frames, pause=Pause(after=1)) == [Reason.PRESENTATION_ATTACK, Reason.PAUSED]
    (event,) = (event for event in recognizer.gallery.log.events() if event.reason == "presentation_attack")
    assert (event.event, event.person) == ("denied", "ada")


def test_attack_on_suspended_person_is_reported(recognizer):
    recognizer.gallery.update("ada", suspended=True)
    decision = recognizer.identify(render_print())
    assert (decision.reason, decision.denied_person) == (Reason.PRESENTATION_ATTACK, "ada")


@pytest.mark.parametrize(
    ("detector", "expected_reason"),
    [
        (lambda _: True, Reason.MATCH),
        (lambda _: False, Reason.PRESENTATION_ATTACK),
        (lambda _: None, Reason.PRESENTATION_ATTACK),
        (lambda _: 1 / 0, Reason.FAULT),
        (confirm_asynchronously, Reason.FAULT),
    ],
)
def test_custom_detector_must_confirm(recognizer, detector, expected_reason):
    recognizer.pad_detectors.append(detector)
    assert recognizer.identify(render_frame(ADA)).reason is expected_reason


def test_detector_receives_every_compared_frame(recognizer):
    detector = Mock(return_value=True)
    recognizer.pad_detectors[:] = [detector]
    assert get_outcomes(recognizer, [render_frame(IMPOSTOR)] * 3 + render_presentation(ADA)) == ["ada"]
    (presentation,) = (call.args[0] for call in detector.call_args_list)
    assert (len(presentation.probes), len(presentation.references)) == (2, 3)


def test_earlier_frames_raise_but_never_lower_the_score(recognizer):
    finger, printed = map(recognizer.create_probe, (render_frame(ADA), render_print()))

    def compute_score(*probes):
        return compute_print_score(Presentation(probes, [finger.template]))

    assert compute_score(finger, printed) == compute_score(printed) > 0
    assert compute_score(printed, finger) == pytest.approx(compute_score(printed) / 2)


def test_sensor_baseline_follows_removals(recognizer):
    templates = [recognizer.extract(render_frame(seed)) for seed in (1, 2)]
    baseline, expected = SensorBaseline(), SensorBaseline()
    expected.add_finger(0, templates[:1])
    for finger_id, template in enumerate(templates):
        baseline.add_finger(finger_id, [template])
    baseline.remove_finger(1)
    assert baseline.get_mean() == pytest.approx(expected.get_mean())
    baseline.remove_finger(0)
    assert baseline.get_mean() is None


@pytest.mark.parametrize(
    ("enrolled_levels", "expected_threshold"),
    [([0], 0.75), ([-0.1, 0, 0.1], 0.75), ([-0.35, 0, 0.35], 1.08), ([-9, 0, 9], 1.25)],
)
def test_threshold_follows_spread_within_limits(enrolled_levels, expected_threshold):
    def create_template(level):
        return Template(None, None, np.float16([-level, 0, 0, 0, 0]))

    references = list(map(create_template, enrolled_levels))
    probes = [Mock(template=create_template(expected_threshold + offset)) for offset in (-0.02, 0.02)]
    assert [passes_print_check(Presentation([probe], references)) for probe in probes] == [True, False]


def test_blur_lowers_fine_bands_most():
    roi = np.random.default_rng(0).integers(60, 200, ROI_SHAPE, np.uint8)
    changes = compute_pad_features(cv2.GaussianBlur(roi, (0, 0), 1.5)) - compute_pad_features(roi)
    assert changes[0] < changes[1] < changes[2] < changes[3] < 0


@pytest.mark.parametrize("level", [0, 255])
def test_features_of_uniform_roi_are_finite(level):
    assert np.isfinite(compute_pad_features(np.full(ROI_SHAPE, level, np.uint8))).all()


@pytest.mark.parametrize("variant", ["full", "cropped"])
def test_vera_prints_are_rejected(real_data, variant):
    directory = real_data / "vera" / variant
    with Recognizer() as recognizer:
        for hand in "LR":
            recognizer.enroll("029", read_image(directory / f"bf/029_{hand}_1.png"), hand)
        for kind, expected_accept_count in (("bf", 4), ("pa", 0)):
            decisions = [recognizer.identify(read_image(path)) for path in (directory / kind).iterdir()]
            assert (len(decisions), sum(map(bool, decisions))) == (4, expected_accept_count)
