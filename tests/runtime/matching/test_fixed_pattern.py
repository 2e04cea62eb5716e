import numpy as np
import pytest
from helpers import add_smear, render_enrollment_frames, render_frame

from fvedge.runtime import Recognizer, Reference
from fvedge.runtime.extraction import FrameTexture
from fvedge.runtime.matching.fixed_pattern import discount_fixed_pattern

IMPOSTOR_SEEDS = range(10, 16)
SMEAR_SEED = 1


@pytest.fixture(scope="module")
def smeared_gallery(tmp_path_factory):
    """A gallery in which only the last person was enrolled after the sensor became dirty."""
    home = tmp_path_factory.mktemp("home")
    with Recognizer(home) as recognizer:
        for seed in range(1, 5):
            recognizer.enroll(f"person {seed}", render_enrollment_frames(seed))
        recognizer.enroll("bob", [add_smear(frame, SMEAR_SEED) for frame in render_enrollment_frames(5)])
    with Recognizer(home) as recognizer:
        yield recognizer


@pytest.mark.parametrize("impostor_seed", IMPOSTOR_SEEDS)
def test_smear_does_not_admit_impostor(smeared_gallery, impostor_seed):
    frame = add_smear(render_frame(impostor_seed, impostor_seed), SMEAR_SEED)
    assert not smeared_gallery.identify(frame)
    assert not smeared_gallery.verify("bob", frame)


def test_correction_removes_similarity_of_shared_pattern(smeared_gallery):
    frames = [render_frame(seed, seed) for seed in (2, 3)]
    clean_probe, clean_reference = map(smeared_gallery.extract, frames)
    probe, reference = (smeared_gallery.extract(add_smear(frame, SMEAR_SEED)) for frame in frames)
    assert discount_fixed_pattern(clean_probe, [clean_reference], [0.55]) == pytest.approx(0.55)
    assert discount_fixed_pattern(probe, [reference], [0.55]) < 0.4


def test_smear_does_not_admit_impostor_to_reference(smeared_gallery):
    reference = smeared_gallery.create_reference(
        [add_smear(frame, SMEAR_SEED) for frame in render_enrollment_frames(5)]
    )
    reference = Reference.from_bytes(reference.to_bytes())
    frames = [add_smear(render_frame(seed, seed), SMEAR_SEED) for seed in IMPOSTOR_SEEDS]
    assert not any(smeared_gallery.verify_reference(reference, frame) for frame in frames)


def test_light_smear_still_admits_enrolled_person(smeared_gallery):
    assert smeared_gallery.identify(add_smear(render_frame(1), 0, 0.1)).person == "person 1"


def test_unmoved_finger_is_accepted(smeared_gallery):
    noise = np.random.default_rng(0).normal(0, 1, render_frame(2, 0).shape)
    assert smeared_gallery.identify(np.clip(render_enrollment_frames(2)[0] + noise, 0, 255).astype(np.uint8))


def test_texture_round_trip_preserves_correlation(smeared_gallery):
    texture = smeared_gallery.extract(render_frame(1)).texture
    assert texture.measure_correlation(FrameTexture.unpack(texture.pack())) == pytest.approx(1, abs=1e-3)
    with pytest.raises(ValueError, match="buffer"):
        FrameTexture.unpack(texture.pack()[:-1])
