"""The samplers have no seed, so each goodness-of-fit test fails with probability SIGNIFICANCE_LEVEL."""

import itertools
import math
import os
import random
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from fvedge.privacy.dp_rklap.budget import sample_weighted_index
from fvedge.privacy.dp_rklap.noise import add_laplace_noise, sample_discrete_laplace
from fvedge.privacy.k_norm import sample_geometric, sample_k_norm_noise
from fvedge.privacy.randomized_response import round_stochastically, sample_indices, sample_response

SIGNIFICANCE_LEVEL = 1e-6


def assert_distribution(samples, probabilities):
    counts = np.bincount(samples, minlength=len(probabilities))
    assert stats.chisquare(counts, np.array(probabilities) * len(samples)).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(("scale", "bound"), [(0.7, 4), (20, 100), (256, 255)])
def test_discrete_laplace_distribution(scale, bound):
    samples = sample_discrete_laplace(300_000, scale)
    distribution = stats.dlaplace(1 / scale)
    probabilities = distribution.pmf(np.arange(-bound, bound + 1))
    probabilities[[0, -1]] = distribution.cdf(-bound)
    assert samples.dtype.kind == "i"
    assert_distribution(np.clip(samples, -bound, bound) + bound, probabilities)


def test_discrete_laplace_ignores_global_seeds():
    def sample_after_seeding():
        np.random.seed(0)
        random.seed(0)
        return sample_discrete_laplace(100, 50)

    assert not np.array_equal(sample_after_seeding(), sample_after_seeding())


def test_discrete_laplace_depends_only_on_urandom(monkeypatch):
    monkeypatch.setattr(os, "urandom", lambda count: random.Random(1).randbytes(count))
    assert np.array_equal(sample_discrete_laplace(100, 50), sample_discrete_laplace(100, 50))


def test_laplace_noise_saturates():
    assert add_laplace_noise(np.full(1000, 255, np.uint8), 2).min() > 190
    assert add_laplace_noise(np.zeros(1000, np.uint8), 2).max() < 65


@pytest.mark.parametrize(("true_level", "level_count", "epsilon"), [(0, 2, 1), (1, 3, 2), (4, 5, 0.1)])
def test_randomized_response_distribution(true_level, level_count, epsilon):
    weights = np.where(np.arange(level_count) == true_level, math.exp(epsilon), 1)
    samples = [sample_response(true_level, level_count, epsilon) for _ in range(30_000)]
    assert_distribution(samples, weights / weights.sum())


def test_weighted_index_handles_large_log_weights():
    assert_distribution([sample_weighted_index(np.log([1, 3, 6]) + 1e4) for _ in range(20_000)], [0.1, 0.3, 0.6])


def test_stochastic_rounding_is_unbiased():
    assert_distribution([round_stochastically(2.3) - 2 for _ in range(20_000)], [0.7, 0.3])


def test_sample_indices_is_uniform_without_replacement():
    pairs = [sample_indices(2, 5) for _ in range(10_000)]
    assert all(first != second for first, second in pairs)
    assert_distribution([second for _, second in pairs], [0.2] * 5)


@pytest.mark.parametrize("scale", [Fraction(3, 2), 4 / Fraction(0.7)])
def test_geometric_distribution(scale):
    distribution = stats.geom(-math.expm1(-1 / scale), loc=-1)
    samples = [min(sample_geometric(scale), 8) for _ in range(10_000)]
    assert_distribution(samples, [*distribution.pmf(range(8)), distribution.sf(7)])


def test_k_norm_noise_distribution():
    points = np.array(list(itertools.product(range(-60, 61), repeat=2)))
    weights = np.exp(-np.abs(points).max(axis=1) / 1.5)
    samples = np.array([sample_k_norm_noise(2, Fraction(3, 2)) for _ in range(8000)])
    sample_cells, point_cells = ((np.clip(vectors, -3, 3) + 3) @ [7, 1] for vectors in (samples, points))
    assert_distribution(sample_cells, np.bincount(point_cells, weights / weights.sum()))
