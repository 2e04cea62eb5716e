import numpy as np
import pytest
from PIL import Image

from fvedge.evaluation.privacy_audit import audit, find_candidate_sets, format_summary, run_audit
from fvedge.evaluation.privacy_audit.attacks import ATTACKS, denoise_image
from fvedge.evaluation.privacy_audit.fidelity import compute_minutiae_retention, compute_psnr, compute_ssim
from fvedge.privacy import protect, protect_batch
from fvedge.runtime.errors import InvalidInputError
from fvedge.simulator import Fingerprint

DARK_IMAGE, LIGHT_IMAGE = np.full((40, 40), 50, np.uint8), np.full((40, 40), 101, np.uint8)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    pytest.importorskip("nbis")
    pytest.importorskip("skimage")
    directory = tmp_path_factory.mktemp("fingerprints")
    for finger, capture in np.ndindex(6, 2):
        Image.fromarray(Fingerprint(finger).capture(2 * finger + capture)).save(directory / f"{finger}_{capture}.png")
    return directory


@pytest.fixture(scope="module")
def audit_result(dataset_directory):
    return run_audit(dataset_directory, [1, 3000], sample_size=6)


@pytest.mark.parametrize("attack", sorted({*ATTACKS} - {"traits"}))
def test_attack_identifies_unprotected_images(audit_result, attack):
    assert audit_result.method_results["unprotected", np.inf].rank1_counts["another capture"][attack] >= 5


def test_dp_rklap_release_is_identifiable(audit_result):
    result = audit_result.method_results["dp-rklap", 1]
    assert result.max_match_count >= 3 and result.max_rank1_count >= 5 and not result.is_anonymous


def test_default_release_is_not_identifiable(audit_result):
    result = audit_result.default_result
    assert (result.release_count, result.max_match_count) == (12, 0)
    assert result.max_rank1_count < 11  # By chance, the expected count is 2, and 11 has a probability of about 1e-7.


def test_default_batch_does_not_match(audit_result):
    assert (audit_result.batch_result.release_count, audit_result.batch_result.max_match_count) == (6, 0)


def test_retention_increases_with_smaller_regions_and_larger_epsilon(audit_result):
    retention = {key: result.mean_fidelity.minutiae_retention for key, result in audit_result.method_results.items()}
    assert retention["LAP", 1] < retention["RKLAP", 1] and retention["KLAP", 1] < retention["dp-rklap", 1]
    assert all(retention[method, 1] < retention[method, 3000] for method in ("LAP", "KLAP", "RKLAP", "dp-rklap"))


def test_audit_detects_identifying_default(dataset_directory, monkeypatch):
    monkeypatch.setattr(audit, "protect", lambda gray: protect(gray, matchable=True))
    monkeypatch.setattr(
        audit,
        "protect_batch",
        lambda fingerprints: protect_batch({name: images[:1] for name, images in fingerprints.items()}, matchable=True),
    )
    assert format_summary(run_audit(dataset_directory, [])).count("An attack succeeds") == 2


def test_denoise_image_improves_psnr():
    gray = Fingerprint(1).capture(0)
    noisy_image = protect(gray, matchable=True).image
    assert compute_psnr(gray, denoise_image(noisy_image)) > compute_psnr(gray, noisy_image) + 2


def test_psnr_matches_definition():
    assert compute_psnr(DARK_IMAGE, DARK_IMAGE) == np.inf
    assert compute_psnr(DARK_IMAGE, LIGHT_IMAGE) == pytest.approx(20 * np.log10(5))


def test_ssim_matches_definition():
    pytest.importorskip("skimage")
    expected = (2 * 50 * 101 + 6.5) / (50**2 + 101**2 + 6.5)
    assert compute_ssim(DARK_IMAGE, DARK_IMAGE) == pytest.approx(1)
    assert compute_ssim(DARK_IMAGE, LIGHT_IMAGE) == pytest.approx(expected, abs=1e-3)


def test_retention_pairs_minutiae_one_to_one_within_tolerance():
    original = np.array([[10, 10, 355], [12, 10, 0], [50, 50, 0], [90, 90, 0]])
    assert compute_minutiae_retention(original, np.array([[11, 10, 5], [50, 50, 180], [90, 120, 0]])) == 0.25
    assert compute_minutiae_retention(original, np.empty((0, 3))) == 0


@pytest.mark.parametrize("layout", ["{}/{}/{}.tif", "{}/{}_{}.tif", "{0}/{1}/{1}_{2}.BMP", "{}/{}/scan_{}.png"])
def test_find_candidate_sets_groups_by_sensor(tmp_path, layout):
    for sensor, finger, capture in np.ndindex(2, 3, 4):
        path = tmp_path / layout.format(10 + sensor, 20 + finger, 30 + capture)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert [[len(captures) for captures in fingers] for fingers in find_candidate_sets(tmp_path)] == [[4, 4, 4]] * 2


def test_find_candidate_sets_rejects_empty_directory(tmp_path):
    with pytest.raises(InvalidInputError, match="at least 2 fingers"):
        find_candidate_sets(tmp_path)
