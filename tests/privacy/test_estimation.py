import json
import shutil
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from fvedge.privacy import (
    RandomizedResponseConfig,
    Traits,
    decode_attributes,
    denormalize_attributes,
    estimate,
    estimate_directory,
    estimation,
    measure_attributes,
    normalize_attributes,
    protect,
    protect_batch,
    randomize_attributes,
    share,
)
from fvedge.privacy.estimation import PartialEstimate, pool_estimates
from fvedge.privacy.synthesis import synthesize_fingerprint
from fvedge.runtime.errors import InvalidInputError


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def manifest_path(release, output_directory):
    return output_directory / share(release, output_directory, subject="ada").manifest_names[0]


@pytest.mark.parametrize("epsilon", [1, 4, 50])
def test_response_probabilities_match_sampler(epsilon):
    config, attributes = RandomizedResponseConfig.from_epsilon(epsilon), denormalize_attributes(np.full(5, 0.8))
    responses = (normalize_attributes(randomize_attributes(attributes, config))[0] for _ in range(3000))
    counts = Counter(round(response * config.interval_count) for response in responses)
    for index, probability in enumerate(config.compute_response_probabilities(0.8)):
        assert stats.binomtest(counts[index], 3000, probability).pvalue > 1e-7


@pytest.mark.parametrize("epsilon", [1, 4, 50])
@pytest.mark.parametrize("image_count", [1, 2, 8, 80])
def test_per_image_interval_has_exact_coverage_above_95_percent(monkeypatch, epsilon, image_count):
    monkeypatch.setattr(estimation, "MAX_MEASUREMENT_BIAS", 0)
    config = RandomizedResponseConfig.from_epsilon(epsilon)
    max_variance = config.compute_max_variance()
    monkeypatch.setattr(RandomizedResponseConfig, "compute_max_variance", lambda _: max_variance)
    intervals = [
        pool_estimates([PartialEstimate.from_responses(np.full((image_count, 5), mean_response), config)])
        for mean_response in np.linspace(0, 1, image_count * config.interval_count + 1)
    ]
    bounds = np.array([(result.lower_bounds.brightness, result.upper_bounds.brightness) for result in intervals])
    for brightness in range(0, 256, 5):
        probabilities = config.compute_response_probabilities(np.clip((brightness - 50) / 160, 0, 1))
        sum_probabilities = np.polynomial.polynomial.polypow(probabilities, image_count, image_count)
        assert sum_probabilities @ ((bounds[:, 0] <= brightness) & (brightness <= bounds[:, 1])) >= 0.95


def test_batch_interval_has_coverage_above_95_percent(monkeypatch):
    monkeypatch.setattr(estimation, "MAX_MEASUREMENT_BIAS", 0)
    result = pool_estimates([PartialEstimate.from_batch(Traits(0.5, 0.5, 128, 64, 0.5), 80, 1)])
    half_width = (result.upper_bounds.across - 0.5) * 80
    # In units of the noise scale, a coordinate is uniform within a radius that has a gamma distribution.
    assert 0.95 < stats.gamma(6).expect(lambda radius: min(1, half_width / radius)) < 0.96


@pytest.mark.parametrize("position", [0, 0.25, 0.5, 0.75, 1])
def test_decode_attributes_recovers_five_levels(position, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(np.random, "default_rng", lambda: rng)
    config = RandomizedResponseConfig.from_epsilon(50)
    for expected in ([position, 1 - position, 0.5, 0.25, position], [0.5, 0.5, position, position, 1 - position]):
        image = synthesize_fingerprint(denormalize_attributes(np.array(expected)))
        assert decode_attributes(image, config).tolist() == expected


def test_standard_error_is_positive_for_unreported_attributes():
    images = [synthesize_fingerprint(denormalize_attributes(np.full(5, 0.5))) for _ in range(4)]
    assert estimate(images, 1)[1].brightness == pytest.approx(194, abs=1)


def test_manifest_describes_each_mode(fingerprint, release, output_directory):
    receipt = share([release, protect(fingerprint, 3, matchable=True)], output_directory, subject="ada")
    manifests = [json.loads((output_directory / name).read_text()) for name in receipt.manifest_names]
    assert sorted(name for manifest in manifests for name in manifest.pop("files")) == receipt.file_names
    assert manifests == [
        {"format": 1, "mode": "per-image", "epsilon": 1, "true_epsilon": 1, "means": None},
        {"format": 1, "mode": "matchable", "epsilon": 3, "true_epsilon": None, "means": None},
    ]


def test_estimate_directory_recovers_batch_means(fingerprint, output_directory):
    batch = protect_batch({str(index): [fingerprint] for index in range(6)}, 10)
    share(batch, output_directory)
    result = estimate_directory(output_directory)
    assert result.standard_errors.brightness == pytest.approx(15.9, abs=0.1)
    assert result.means.across == pytest.approx(np.clip(batch.means.across, 0, 1))
    assert (
        np.abs(np.subtract(result.means, measure_attributes(fingerprint))) < 9 * np.array(result.standard_errors)
    ).all()


def test_estimate_directory_counts_each_synthetic_release_once(fingerprint, release, output_directory):
    batch = protect_batch({"ada": [fingerprint], "bob": [fingerprint]})
    for _ in range(2):
        share(batch, output_directory)
        share(release, output_directory / "device", subject="ada")
    share([protect(fingerprint, 4), protect(fingerprint, matchable=True)], output_directory, subject="cy")
    result = estimate_directory(output_directory)
    assert (result.sample_count, result.matchable_count) == (4, 1)


def test_estimate_directory_requires_epsilon_without_manifest(manifest_path, output_directory):
    expected = estimate_directory(output_directory)
    manifest_path.unlink()
    with pytest.raises(InvalidInputError, match="--epsilon"):
        estimate_directory(output_directory)
    assert estimate_directory(output_directory, 1) == expected


def test_estimate_directory_reads_manifest_with_byte_order_mark(manifest_path, output_directory):
    expected = estimate_directory(output_directory)
    manifest_path.write_text(manifest_path.read_text(), "utf-8-sig", newline="\r\n")
    assert estimate_directory(output_directory) == expected


@pytest.mark.parametrize("changes", [{"format": 2}, {"epsilon": 0}, {"files": ["../a.png"]}, {"mode": "batch"}])
def test_estimate_directory_rejects_invalid_manifest(manifest_path, output_directory, changes):
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | changes))
    with pytest.raises(InvalidInputError, match="not a valid manifest"):
        estimate_directory(output_directory)


def test_estimate_directory_rejects_missing_image(manifest_path, tmp_path):
    (tmp_path / "copy").mkdir()
    shutil.copy(manifest_path, tmp_path / "copy")
    with pytest.raises(InvalidInputError, match=r"\.png"):
        estimate_directory(tmp_path / "copy")


def test_estimate_directory_rejects_empty_directory(tmp_path):
    with pytest.raises(InvalidInputError, match="no synthetic release"):
        estimate_directory(tmp_path)
