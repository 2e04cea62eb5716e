from dataclasses import replace

import cv2
import numpy as np
import pytest

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import UnusableFrameError
from fvedge.runtime.extraction.extractor import Extractor
from fvedge.runtime.extraction.outline import KEYPOINT_COUNT, Outline
from fvedge.runtime.extraction.quality import check_features
from fvedge.runtime.matching import compare_templates
from fvedge.runtime.video import read_image
from fvedge.simulator import JUNK_KINDS, Finger, Sensor, junk

SENSOR = Sensor(size=(240, 320))
SENSORS = {
    "default": SENSOR,
    "vertical": replace(SENSOR, vertical=True),
    "bright background": replace(SENSOR, bright_field=True),
    "tip in view": replace(SENSOR, length=3.6, height=2.7, start=-0.4),
    "small in the frame": replace(SENSOR, size=(480, 640), length=5.0, height=3.75, start=-1.0),
    "touching the border": replace(SENSOR, size=(130, 320), height=1.05),
    "pre-cropped": replace(SENSOR, size=(100, 300), length=2.4, height=0.8),
}


@pytest.fixture(scope="module")
def extractor(bundled_model):
    return Extractor(bundled_model, "cpu")


def get_rejection_reason(extractor, frame):
    with pytest.raises(UnusableFrameError) as error:
        extractor.extract(frame)
    return error.value.reason


@pytest.mark.parametrize("sensor", SENSORS.values(), ids=SENSORS)
def test_locate_finds_edges(extractor, sensor):
    capture = sensor.render_capture(Finger(1), 0)
    outline = extractor.locate_finger(capture.frame)
    positions = (np.arange(len(capture.usable)) + 0.5) / len(capture.usable)
    errors = (outline.evaluate_edges(positions) - capture.edges)[:, capture.usable] * sensor.height
    assert outline.vertical == sensor.vertical
    assert abs(errors).mean() < 0.04


@pytest.mark.parametrize("sensor", SENSORS.values(), ids=SENSORS)
def test_templates_separate_mated_from_non_mated(extractor, sensor):
    references = [extractor.extract(sensor.capture(Finger(seed), seed)) for seed in (1, 2)]
    mated_score, non_mated_score = compare_templates(extractor.extract(sensor.capture(Finger(1), 0)), references)
    assert mated_score > 2 > 0.5 > non_mated_score


@pytest.mark.parametrize("kind", JUNK_KINDS)
def test_extract_rejects_non_finger_image(extractor, kind):
    assert Reason.FAULT not in {get_rejection_reason(extractor, junk(kind, seed)) for seed in range(20)}


def test_extract_rejects_empty_sensor(extractor):
    assert get_rejection_reason(extractor, Sensor().empty(0)) is Reason.NO_FINGER
    assert Reason.FAULT not in {get_rejection_reason(extractor, Sensor.random(seed).empty(0)) for seed in range(60)}


def test_extract_reports_quality_failure(extractor):
    frame = SENSOR.capture(Finger(1), 0)
    tilted = cv2.warpAffine(frame, cv2.getRotationMatrix2D((160, 120), 35, 1), (320, 240))
    assert get_rejection_reason(extractor, frame // 60) is Reason.TOO_DARK
    assert get_rejection_reason(extractor, np.zeros_like(frame)) is Reason.TOO_DARK
    assert get_rejection_reason(extractor, np.full_like(frame, 255)) is Reason.TOO_BRIGHT
    assert get_rejection_reason(extractor, replace(SENSOR, exposure=2.5).capture(Finger(1), 0)) is Reason.TOO_BRIGHT
    assert (
        get_rejection_reason(extractor, replace(SENSOR, exposure=2.5).capture(Finger(1), 0) // 2) is Reason.TOO_BRIGHT
    )
    assert get_rejection_reason(extractor, SENSOR.make_defocused().capture(Finger(1), 0)) is Reason.BLURRED
    assert get_rejection_reason(extractor, replace(SENSOR, start=-1.6).capture(Finger(1), 0)) is Reason.MISPLACED
    assert get_rejection_reason(extractor, tilted) in (Reason.MISPLACED, Reason.NO_FINGER)


@pytest.mark.parametrize("output_index", [0, 1])
def test_check_features_rejects_nan(output_index):
    outputs = [np.full(512, 0.04), np.full(4096, 0.015)]
    outputs[output_index][7] = np.nan
    outline = Outline.fit(False, np.array([[0.2], [0.8]]).repeat(KEYPOINT_COUNT, 1), np.ones(KEYPOINT_COUNT))
    with pytest.raises(UnusableFrameError) as error:
        check_features(np.zeros((64, 64), np.uint8), outline, *outputs)
    assert error.value.reason is Reason.FAULT


@pytest.mark.real
@pytest.mark.parametrize("name", ["usm-raw", "mmcbnu", "two-sensors", "bright-field", "vera"])
def test_extract_accepts_real_fingers(extractor, real_data, name):
    paths = [path for path in (real_data / name).rglob("*.*") if "pa" not in path.parts]
    assert len([extractor.extract(read_image(path)) for path in paths]) >= 8


@pytest.mark.real
def test_extract_rejects_real_fingerprints(extractor, real_data):
    assert (
        len([get_rejection_reason(extractor, read_image(path)) for path in (real_data / "fvc").rglob("*.tif")]) == 640
    )
