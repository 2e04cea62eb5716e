import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import det_curve, roc_curve

from fvedge.evaluation.metrics import Rate, ScoreSet, format_percent


def create_score_set(genuine, impostor):
    """Return independent trials: each score has its own subject."""
    return ScoreSet(np.array(genuine), np.arange(len(genuine)), np.array(impostor), np.arange(len(impostor)))


@pytest.fixture(params=[1, 6], ids=["many_ties", "few_ties"])
def gaussian_scores(request):
    """A score set, and the same data as scikit-learn's labels and scores."""
    rng = np.random.default_rng(0)
    genuine, impostor = rng.normal(3, 1, 2_000).round(request.param), rng.normal(0, 1, 50_000).round(request.param)
    return create_score_set(genuine, impostor), np.r_[np.ones(2_000), np.zeros(50_000)], np.r_[genuine, impostor]


def test_eer_matches_sklearn(gaussian_scores):
    score_set, labels, scores = gaussian_scores
    fpr, fnr, _ = det_curve(labels, scores)
    index = np.argmin(abs(fpr - fnr))
    assert score_set.compute_eer().rate == pytest.approx((fpr[index] + fnr[index]) / 2)


@pytest.mark.parametrize("target_fmr", [1e-2, 1e-3, 1e-4])
def test_operating_point_matches_sklearn(gaussian_scores, target_fmr):
    score_set, labels, scores = gaussian_scores
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    point = score_set.find_operating_point(target_fmr)
    assert point.false_accepts.rate <= target_fmr
    assert point.false_rejects.rate == pytest.approx(1 - tpr[fpr <= target_fmr].max())


@pytest.mark.parametrize("event_count", [0, 1, 30, 1000])
def test_interval_is_clopper_pearson_for_independent_trials(event_count):
    rate = Rate.from_events(np.arange(1000) < event_count, np.arange(1000))
    assert (rate.low, rate.high) == pytest.approx(tuple(binomtest(event_count, 1000).proportion_ci()), rel=0.01)


def test_interval_widens_for_clustered_errors():
    errors = np.arange(1000) < 10
    clustered_rate = Rate.from_events(errors, np.arange(1000) // 10)
    assert clustered_rate.high > 1.1 * Rate.from_events(errors, np.arange(1000) % 100).high


@pytest.mark.parametrize("true_rate", [0.002, 0.01, 0.03])
@pytest.mark.parametrize("correlation", [0.01, 0.3, 0.99])
def test_interval_covers_rare_clustered_errors(true_rate, correlation):
    """Beta-binomial errors of 106 subjects with 18 attempts each. Many of these samples have no error."""
    rng, subject_indices, concentration = np.random.default_rng(0), np.arange(1908) // 18, 1 / correlation - 1
    subject_rates = rng.beta(true_rate * concentration, (1 - true_rate) * concentration, (400, 106))
    samples = rng.random((400, 1908)) < subject_rates[:, subject_indices]
    rates = [Rate.from_events(errors, subject_indices) for errors in samples]
    assert np.mean([rate.low <= true_rate <= rate.high for rate in rates]) >= 0.95


def test_zero_errors_are_bounded_by_subject_count():
    rate = Rate.from_events(np.zeros(1000, bool), np.arange(1000) // 10)
    assert rate.high == pytest.approx(binomtest(0, 100).proportion_ci().high)


def test_fnmr_excludes_failures_to_acquire():
    rate = create_score_set([5.0, 0.0, -np.inf], [0.0]).compute_fnmr(1.0)
    assert (rate.count, rate.total) == (1, 2)


def test_failure_to_acquire_counts_as_false_reject():
    score_set = create_score_set([5.0, 5.0, 5.0, -np.inf], np.linspace(-1, 1, 200))
    assert score_set.find_operating_point(0.5).false_rejects.rate == 0.25
    assert score_set.compute_eer().rate == 0.25


def test_metrics_are_none_with_insufficient_trials():
    assert create_score_set([5.0] * 100, np.linspace(-1, 1, 999)).find_operating_point(1e-3) is None
    assert create_score_set([], [1.0]).compute_eer() is None


def test_zero_rate_is_formatted_as_upper_bound():
    score_set = create_score_set([5.0] * 100, np.linspace(-1, 1, 999))
    assert str(score_set.find_operating_point(1e-2).false_rejects) == "under 3.62% (0 of 100)"
    assert str(score_set.compute_eer()).startswith("under 3.62%")


def test_format_percent_does_not_round_to_bounds():
    assert (format_percent(3.5e-6), format_percent(1 - 2e-5)) == ("0.00035%", "99.9980%")
