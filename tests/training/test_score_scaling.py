import pytest

from fvedge.training.checkpoint import load_checkpoint
from fvedge.training.fedpsfv import score_scaling


@pytest.mark.parametrize(("map_offset", "is_deployable"), [(0.12, True), (2.0, False)])
def test_calibrate_output_gain_corrects_only_small_impostor_score_increase(map_offset, is_deployable):
    encoder = load_checkpoint().encoder
    baseline = score_scaling.compute_impostor_tail_mean(encoder)
    encoder.whitening.mean += map_offset / 64  # a common offset makes all vein maps more similar
    assert score_scaling.compute_impostor_tail_mean(encoder) > baseline
    ratio = score_scaling.compute_impostor_tail_mean(encoder) / baseline
    failure = score_scaling.calibrate_output_gain(encoder)
    assert failure is None if is_deployable else f"{ratio:.3f} times the bundled model's (limit 1.25)" in failure
    assert (score_scaling.compute_impostor_tail_mean(encoder) <= 1.01 * baseline) == is_deployable


def test_bundled_model_rejects_negatives_with_margin():
    accept_rate = score_scaling.compute_negative_accept_rate(load_checkpoint().encoder)
    assert accept_rate < score_scaling.MAX_NEGATIVE_ACCEPT_RATE / 2


def test_calibrate_output_gain_rejects_model_that_accepts_negatives(monkeypatch):
    monkeypatch.setattr(score_scaling, "MIN_FEATURE_ENERGY", 0)
    failure = score_scaling.calibrate_output_gain(load_checkpoint().encoder)
    assert failure == "100.0% of non-finger samples pass its feature energy check (limit 10%)"
