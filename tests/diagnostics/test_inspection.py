from dataclasses import replace

import pytest
from helpers import render_frame

from fvedge.diagnostics.inspection import inspect_frame
from fvedge.runtime import Reason
from fvedge.runtime.extraction import ROI_SHAPE, Extractor
from fvedge.runtime.inference import Model
from fvedge.simulator import Finger, Sensor


@pytest.fixture(scope="module")
def extractor():
    return Extractor(Model.load(), "cpu")


def test_inspection_shows_roi_of_misplaced_finger(extractor):
    inspection = inspect_frame(extractor, replace(Sensor(size=(240, 320)), start=-1.6).capture(Finger(1), 0))
    assert (inspection.rejection_reason, inspection.template) == (Reason.MISPLACED, None)
    assert inspection.roi.shape == ROI_SHAPE


def test_inspection_image_size_is_independent_of_result(extractor):
    usable, empty = (inspect_frame(extractor, render_frame(seed)) for seed in (1, None))
    assert (usable.rejection_reason, empty.rejection_reason) == (None, Reason.NO_FINGER)
    assert usable.render_stages().shape == empty.render_stages().shape
