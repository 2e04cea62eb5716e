import zlib
from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import render_enrollment_frames, render_frame
from hypothesis import given
from hypothesis import strategies as st

from fvedge.runtime import (
    EnrollmentRejectedError,
    FvedgeError,
    InvalidInputError,
    ModelError,
    Reason,
    Recognizer,
    Reference,
    Template,
    UnusableFrameError,
    Watch,
)
from fvedge.runtime.extraction import MAX_CONTAINER_SIZE
from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE

HOLDER, IMPOSTOR = 3, 100


@pytest.fixture(scope="module")
def reader(bundled_model):
    with Recognizer(model=bundled_model) as recognizer:
        yield recognizer


@pytest.fixture(scope="module")
def reference(reader):
    return reader.create_reference(render_enrollment_frames(HOLDER))


def append_checksum(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def test_reference_round_trip_is_exact(reader, reference):
    parsed = Reference.from_bytes(bytearray(reference.to_bytes()))
    assert parsed == reference
    assert reader.verify_reference(parsed, render_frame(HOLDER)) == reader.verify_reference(
        reference, render_frame(HOLDER)
    )


@pytest.mark.parametrize(
    ("finger_seed", "expected_reason"), [(HOLDER, Reason.MATCH), (IMPOSTOR, Reason.UNKNOWN), (None, Reason.NO_FINGER)]
)
def test_verify_reference_decides_without_gallery(reader, reference, finger_seed, expected_reason):
    assert reader.verify_reference(reference, render_frame(finger_seed)).reason is expected_reason


def test_verify_reference_applies_fpir(reader, reference, monkeypatch):
    score = reader.verify_reference(reference, render_frame(HOLDER)).score
    monkeypatch.setattr(reader, "fpir", 10 ** -(score + 0.1))
    assert reader.verify_reference(reference, render_frame(HOLDER)).reason is Reason.UNKNOWN


def test_compression_preserves_vein_maps(reader, reference):
    for frame, template in zip(render_enrollment_frames(HOLDER), reference.templates, strict=True):
        original = reader.extract(frame)
        assert np.corrcoef(original.vein_map.ravel(), template.vein_map.ravel())[0, 1] > 0.98
        assert template.feature_energy == pytest.approx(original.feature_energy, rel=0.03)


@pytest.mark.parametrize("capture_count", [1, 3, 10])
def test_incompressible_templates_fit_card(capture_count):
    rng = np.random.default_rng(0)
    pad_features = rng.random(48).astype(np.float16)
    templates = [
        Template(rng.random(EMBEDDING_SIZE), rng.integers(-128, 128, MAP_SHAPE, np.int8), pad_features)
        for _ in range(capture_count)
    ]
    reference = Reference.from_templates(templates, "ab" * 32)
    assert len(reference.to_bytes()) <= MAX_CONTAINER_SIZE
    assert np.array_equal(reference.templates[-1].pad_features, pad_features)


def test_create_reference_applies_enrollment_checks(reader):
    with pytest.raises(EnrollmentRejectedError):
        reader.create_reference([render_frame(HOLDER), render_frame(IMPOSTOR)])
    with pytest.raises(UnusableFrameError):
        reader.create_reference([render_frame(None)])


@given(index=st.integers(0, MAX_CONTAINER_SIZE), mask=st.integers(1, 255))
def test_damaged_reference_raises(reference, index, mask):
    data = bytearray(reference.to_bytes())
    index %= len(data)
    data[index] ^= mask
    for damaged_data in (data, reference.to_bytes()[:index]):
        with pytest.raises(InvalidInputError):
            Reference.from_bytes(damaged_data)


@given(index=st.integers(0, MAX_CONTAINER_SIZE))
def test_truncated_sections_with_valid_checksum_raise(reference, index):
    body = reference.to_bytes()[:-4]
    with pytest.raises(FvedgeError):
        Reference.from_bytes(append_checksum(body[: index % len(body)]))


@pytest.mark.parametrize(("offset", "error_class"), [(4, InvalidInputError), (5, ModelError), (39, InvalidInputError)])
def test_unknown_version_or_section_raises(reference, offset, error_class):
    body = bytearray(reference.to_bytes()[:-4])
    body[offset] = 200
    with pytest.raises(error_class):
        Reference.from_bytes(append_checksum(body))


def test_other_model_rejects_features(reader, reference, other_model):
    template = Template.from_bytes(reader.extract(render_frame(HOLDER)).to_bytes())
    with Recognizer(model=other_model) as other:
        for operation in (
            lambda: other.verify_reference(reference, render_frame(HOLDER)),
            lambda: other.enroll("cy", reference),
            lambda: Watch(other).claim_identity(reference),
            lambda: other.compare(other.extract(render_frame(HOLDER)), template),
        ):
            with pytest.raises(ModelError):
                operation()


def test_enrolled_reference_is_identified_after_reopening(recognizer, reference, home):
    recognizer.enroll("cy", reference)
    with pytest.raises(EnrollmentRejectedError):
        recognizer.enroll("dan", reference)
    with Recognizer(home) as reopened:
        assert reopened.identify(render_frame(HOLDER)).person == "cy"


def test_template_round_trip_is_exact(reader):
    template = reader.extract(render_frame(HOLDER))
    parsed = Template.from_bytes(template.to_bytes())
    assert (parsed.pack(), parsed.quality) == (template.pack(), template.quality)
    with pytest.raises(InvalidInputError, match="not a reference"):
        Reference.from_bytes(template.to_bytes())
    with pytest.raises(InvalidInputError, match="model_digest"):
        replace(template, model_digest=None).to_bytes()


def test_template_quality_measures_blur_and_pose(reader):
    frame = render_frame(HOLDER)
    rotated_frame = cv2.warpAffine(frame, cv2.getRotationMatrix2D((320, 240), -8, 1), (640, 480))
    original, blurred, rotated, shifted = (
        reader.extract(image).quality
        for image in (frame, cv2.GaussianBlur(frame, (0, 0), 4), rotated_frame, np.roll(frame, 24, axis=0))
    )
    assert blurred.sharpness < 0.9 * original.sharpness
    assert rotated.pose.tilt_deg - original.pose.tilt_deg == pytest.approx(8, abs=2.5)
    assert shifted.pose.offset - original.pose.offset == pytest.approx(0.05, abs=0.02)
