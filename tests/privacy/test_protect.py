import itertools
import math
import subprocess
import sys
from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image

from fvedge.privacy import (
    RandomizedResponseConfig,
    Traits,
    decode_attributes,
    denormalize_attributes,
    estimate,
    measure_attributes,
    normalize_attributes,
    protect,
    randomize_attributes,
    read_print,
)
from fvedge.privacy import release as release_module
from fvedge.privacy.synthesis import synthesize_fingerprint
from fvedge.runtime.errors import FvedgeError, InvalidInputError, MissingDependencyError
from fvedge.simulator import JUNK_KINDS, Finger, Fingerprint, Sensor, junk

DEFAULT_CONFIG = RandomizedResponseConfig.from_epsilon(1)


def test_default_release_is_synthesized(fingerprint, release):
    assert (release.image.shape, release.image.dtype) == ((320, 320), np.uint8)
    assert (release.report.epsilon, release.report.true_epsilon) == (1, 1)
    assert release.report.redrawn and not release.report.identifying
    assert "Redrawn" in release.report.guarantee


def test_default_release_depends_only_on_responses(monkeypatch):
    responses = Traits(0.4, 0.6, 100, 30, 0.7)
    fingerprints = [Fingerprint(1).capture(1), Fingerprint(2).capture(2, (371, 307))]
    monkeypatch.setattr(release_module, "randomize_attributes", lambda attributes, config: responses)
    monkeypatch.setattr(np.random, "default_rng", lambda: np.random.Generator(np.random.PCG64(0)))
    first, second = map(protect, fingerprints)
    assert np.array_equal(first.image, second.image)
    assert first.report == second.report


@pytest.mark.parametrize("matchable", [False, True])
def test_protect_applies_dp_rklap_in_both_modes(fingerprint, monkeypatch, matchable):
    monkeypatch.setattr(release_module, "add_band_noise", lambda gray, bands, epsilon: gray // 4)
    assert measure_attributes(protect(fingerprint, 50, matchable=matchable).image).brightness < 70


def test_matchable_release_is_identifying(fingerprint):
    release = protect(fingerprint, matchable=True)
    assert 0.05 < (release.image != fingerprint).mean() < 0.5
    assert release.report.identifying and not release.report.redrawn
    assert (release.report.epsilon, release.report.true_epsilon) == (1, math.inf)


def test_response_log_likelihood_ratio_equals_epsilon():
    extremes = [denormalize_attributes(np.full(5, position)) for position in (-9, 9)]
    low_counts, high_counts = (
        Counter(randomize_attributes(attributes, DEFAULT_CONFIG) for _ in range(20_000)) for attributes in extremes
    )
    assert low_counts.keys() == high_counts.keys()
    log_ratios = [abs(math.log(low_counts[response] / high_counts[response])) for response in low_counts]
    assert log_ratios == pytest.approx([1] * 10, abs=0.2)


@pytest.mark.parametrize("epsilon", [1e-6, 0.3, 1, 3.9, 4, 7, 10, 49, 1e6])
def test_true_epsilon_equals_spent_budget(fingerprint, epsilon):
    config = RandomizedResponseConfig.from_epsilon(epsilon)
    true_epsilon = protect(fingerprint, epsilon).report.true_epsilon
    assert true_epsilon == pytest.approx(config.attribute_count * config.epsilon_per_attribute)
    assert true_epsilon <= epsilon


@pytest.mark.parametrize("shape", [(300, 300), (480, 640), (560, 296)])
def test_decode_attributes_inverts_synthesis(shape):
    for attribute_index, position in itertools.product(range(5), (0, 1)):
        expected = np.where(np.arange(5) == attribute_index, position, 0.5)
        image = synthesize_fingerprint(denormalize_attributes(expected), shape)
        assert decode_attributes(image, DEFAULT_CONFIG).tolist() == expected.tolist()


@pytest.mark.parametrize("epsilon", [1, 4])
def test_estimate_recovers_means(epsilon):
    expected = denormalize_attributes(np.array([0.1, 0.8, 0.95, 0.05, 0.6]))
    config = RandomizedResponseConfig.from_epsilon(epsilon)
    images = (synthesize_fingerprint(randomize_attributes(expected, config), (280, 280)) for _ in range(400))
    means, standard_errors = estimate(images, epsilon)
    assert (np.abs(np.subtract(means, expected)) < 5 * np.array(standard_errors)).all()
    assert standard_errors.brightness < 25 / epsilon**0.5


def test_estimate_rejects_single_image(release):
    with pytest.raises(InvalidInputError, match="at least 2"):
        estimate([release.image], 1)


def test_large_epsilon_preserves_attributes(fingerprint):
    dark_off_center_image = np.pad(fingerprint // 2, ((0, 0), (0, 300)), "edge")
    released_images = [protect(dark_off_center_image, 50).image for _ in range(5)]
    positions = np.median([normalize_attributes(measure_attributes(image)) for image in released_images], axis=0)
    assert positions == pytest.approx(normalize_attributes(measure_attributes(dark_off_center_image)), abs=0.3)
    assert positions[0] < 0.35 and positions[2] < 0.35


@pytest.mark.parametrize("epsilon", [0, -1, math.nan, math.inf, "1", None])
def test_protect_rejects_invalid_epsilon(fingerprint, epsilon):
    with pytest.raises(InvalidInputError, match="epsilon"):
        protect(fingerprint, epsilon)


def test_protect_rejects_non_boolean_matchable(fingerprint):
    with pytest.raises(InvalidInputError, match="True or False"):
        protect(fingerprint, matchable="false")


@pytest.mark.parametrize("kind", sorted({*JUNK_KINDS} - {"fingerprint"}))
def test_protect_rejects_non_fingerprint(kind):
    for seed in range(40):
        with pytest.raises(InvalidInputError, match=r"blank|no fingerprint|stripes"):
            protect(junk(kind, seed), matchable=True)


def test_protect_rejects_finger_vein_image():
    for seed in range(10):
        with pytest.raises(InvalidInputError, match="finger-vein"):
            protect(Sensor.random(seed).capture(Finger(seed), seed), matchable=True)


def test_protect_rejects_oversized_image():
    with pytest.raises(InvalidInputError, match="pixels"):
        protect(np.zeros((3000, 3000), np.uint8))


def test_protect_rejects_multiple_fingerprints(fingerprint):
    with pytest.raises(InvalidInputError, match="one finger"):
        protect(np.tile(fingerprint[70:310, 70:250], (6, 8)))


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("bmp", "L"), ("png", "RGBA"), ("png", "P"), ("tif", "L"), ("pgm", "L"), ("jpg", "RGB"), ("wsq", "L")],
)
def test_read_print_supports_format(fingerprint, tmp_path, suffix, mode):
    if suffix == "wsq":
        pytest.importorskip("wsq")
    image, path = Image.fromarray(fingerprint), tmp_path / f"thumb.{suffix}"
    (image.convert("RGB").quantize() if mode == "P" else image.convert(mode)).save(path)
    gray = read_print(path)
    assert cv2.absdiff(gray, fingerprint).mean() < (10 if suffix in ("jpg", "wsq") else 1)
    assert protect(gray).report.redrawn


@pytest.mark.parametrize("length", [2, 100, 3000])
def test_read_print_rejects_truncated_wsq(fingerprint, tmp_path, length):
    pytest.importorskip("wsq")
    Image.fromarray(fingerprint).save(path := tmp_path / "thumb.wsq")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(FvedgeError, match=r"thumb\.wsq"):
        read_print(path)


def test_read_print_names_missing_wsq_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wsq", None)
    with pytest.raises(MissingDependencyError, match=r"fvedge\[wsq\]"):
        read_print("thumb.WSQ")


def test_import_loads_no_optional_dependency():
    program = "import sys, fvedge.privacy; assert not {'torch', 'nbis', 'skimage'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.real
def test_protect_accepts_real_fingerprints(real_data):
    paths = sorted(real_data.glob("fvc/**/*.tif"))
    assert paths
    assert all(protect(read_print(path)).report.redrawn for path in paths[::5])


@pytest.mark.real
def test_protect_rejects_real_finger_vein_images(real_data):
    paths = sorted(real_data.glob("[smt]*/**/*.bmp"))
    assert paths
    for path in paths[::20]:
        with pytest.raises(FvedgeError):
            protect(read_print(path), matchable=True)
