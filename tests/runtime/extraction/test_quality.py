import numpy as np
import pytest
from helpers import render_frame

from fvedge.runtime import Reason


def expose_frame(frame, gain, clipping_level=255):
    return np.rint(frame * float(gain)).clip(0, clipping_level).astype(np.uint8)


@pytest.mark.parametrize(
    ("gain", "clipping_level", "expected_reason"),
    [
        (0.06, 255, Reason.TOO_DARK),
        (0.15, 255, Reason.TOO_DARK),
        (0.5, 255, Reason.UNKNOWN),
        (1, 255, Reason.UNKNOWN),
        (2.6, 255, Reason.TOO_BRIGHT),
        (4, 255, Reason.TOO_BRIGHT),
        (2, 180, Reason.TOO_BRIGHT),
    ],
)
def test_rejection_reason_reflects_exposure(recognizer, gain, clipping_level, expected_reason):
    frame = expose_frame(render_frame(3), gain, clipping_level)
    assert recognizer.identify(frame).reason is expected_reason
    assert recognizer.verify("ada", frame).reason is expected_reason


def test_underexposed_finger_can_still_match(recognizer):
    frame = expose_frame(render_frame(1), 0.2)
    assert recognizer.create_probe(frame).find_exposure_failure() is Reason.TOO_DARK
    assert recognizer.identify(frame).person == "ada"
