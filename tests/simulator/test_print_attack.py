import numpy as np
import pytest
from helpers import render_frame

from fvedge.simulator.print_attack import ENHANCEMENTS, PrintAttack


@pytest.mark.parametrize("enhancement", ENHANCEMENTS)
def test_print_is_deterministic_and_shows_the_stolen_frame(enhancement):
    frame = np.ascontiguousarray(render_frame(1)[::2, ::2])
    printed = PrintAttack(enhancement).capture(frame, seed=1)
    assert printed.dtype == np.uint8
    assert np.array_equal(printed, PrintAttack(enhancement).capture(frame, seed=1))
    assert 0.6 < np.corrcoef(printed.ravel(), frame.ravel())[0, 1] < 1


def test_backing_finger_illuminates_the_print():
    backing_frame = render_frame(2)
    printed = PrintAttack("none").capture(np.full_like(backing_frame, 60), 0, backing_frame)
    assert np.corrcoef(printed.ravel(), backing_frame.ravel())[0, 1] > 0.9
