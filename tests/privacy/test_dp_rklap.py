import math

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist

from fvedge.privacy import protect, validate_fingerprint
from fvedge.privacy.dp_rklap import (
    Region,
    add_band_noise,
    cluster_minutiae,
    compute_noise_scale,
    compute_union_mask,
    enhance_ridges,
    extract_minutiae,
    fit_bands,
    order_bands,
    thin_ridges,
)
from fvedge.privacy.dp_rklap.budget import allocate_budget
from fvedge.privacy.dp_rklap.regions import compute_box
from fvedge.simulator import Fingerprint

IMAGE_SHAPE = (200, 160)
RIDGE_PERIOD = 9
POINTS = st.tuples(st.integers(0, IMAGE_SHAPE[1] - 1), st.integers(0, IMAGE_SHAPE[0] - 1))


def create_band(minutia_count, top, height):
    return Region(np.zeros((minutia_count, 2), int), np.s_[top : top + height, 0:100], np.ones((height, 100), bool))


@pytest.mark.parametrize(
    ("dpi", "shape"), [(250, (190, 160)), (500, (380, 320)), (569, (560, 340)), (1000, (760, 640))]
)
def test_extract_minutiae_matches_ground_truth(dpi, shape):
    finger = Fingerprint(2)
    minutiae = extract_minutiae(validate_fingerprint(finger.capture(0, shape, dpi)))
    is_near = cdist(finger.get_minutiae(0, shape, dpi), minutiae) < dpi / 50
    assert is_near.any(axis=1).mean() > 0.9
    assert is_near.any(axis=0).mean() > 0.8


def test_extract_minutiae_matches_nbis(fingerprint):
    pytest.importorskip("nbis")
    from fvedge.evaluation.privacy_audit import NbisTemplate

    nbis_minutiae = NbisTemplate(fingerprint).minutiae
    is_near = cdist(nbis_minutiae[:, :2], extract_minutiae(validate_fingerprint(fingerprint))) < 10
    assert is_near[nbis_minutiae[:, 3] > 0.5].any(axis=1).mean() > 0.85
    assert is_near.any(axis=0).mean() > 0.8


def test_skeleton_is_one_pixel_wide(fingerprint):
    field = validate_fingerprint(fingerprint)
    skeleton = thin_ridges(field, enhance_ridges(field))
    assert skeleton.sum() > 5000
    assert cv2.erode(skeleton, np.ones((2, 2), np.uint8)).sum() < 5


@given(st.lists(POINTS, max_size=40, unique=True))
@example([])
@example([(0, 0)])
@example([(80, y) for y in range(10, 190, 15)])
@example([(x, 199) for x in range(0, 160, 15)])
@example([(x, x) for x in range(0, 160, 15)])
def test_bands_cover_all_minutiae(points):
    clusters = cluster_minutiae(np.array(points, int).reshape(-1, 2))
    assert len(clusters) == math.ceil(len(points) / 5)
    assert sorted(tuple(point) for cluster in clusters for point in cluster.tolist()) == sorted(points)
    for cluster in clusters:
        box = compute_box(cluster, IMAGE_SHAPE, RIDGE_PERIOD)
        [band] = fit_bands([box], RIDGE_PERIOD)
        interior = cv2.erode(compute_union_mask([band], IMAGE_SHAPE).astype(np.uint8), np.ones((3, 3), np.uint8))
        assert interior[cluster[:, 1], cluster[:, 0]].all()
        assert band.window == box.window


def test_band_follows_curved_cluster():
    x = np.arange(20, 141, 10)
    box = compute_box(np.column_stack([x, 20 + (x - 80) ** 2 // 25 + x % 20 // 3]), IMAGE_SHAPE, RIDGE_PERIOD)
    [band] = fit_bands([box], RIDGE_PERIOD)
    assert band.pixel_count < box.pixel_count / 4


@given(st.lists(st.integers(1, 50_000), min_size=1, max_size=30), st.floats(1e-3, 1e4))
def test_allocate_budget_sums_to_epsilon(pixel_counts, epsilon):
    band_epsilons = allocate_budget(pixel_counts, epsilon)
    assert min(band_epsilons) > 0
    assert math.fsum(band_epsilons) == pytest.approx(epsilon)


def test_allocate_budget_covers_all_three_cases():
    assert allocate_budget([10, 36, 36, 18], 9) == pytest.approx([1, 4, 8 / 3, 4 / 3])


def test_noise_scale_is_capped_at_256():
    assert [compute_noise_scale(1000, epsilon) for epsilon in (0, 1, 10)] == [256, 256, 100]


@pytest.mark.parametrize("epsilon", [0, 3])
def test_order_bands_prefers_dense_bands(epsilon):
    dense_band, sparse_band = create_band(3, 0, 10), create_band(1, 10, 10)
    weights = [3 * math.exp(epsilon * 3 / 4), math.exp(epsilon / 4)]
    dense_first_count = sum(order_bands([sparse_band, dense_band], epsilon)[0] is dense_band for _ in range(5000))
    assert stats.binomtest(dense_first_count, 5000, weights[0] / sum(weights)).pvalue > 1e-6


def test_band_noise_has_expected_scale_and_extent():
    gray = np.full((200, 100), 128, np.uint8)
    noisy_image = add_band_noise(gray, [create_band(5, 0, 50), create_band(5, 50, 50)], 10_000 / 8)
    assert np.abs(noisy_image[:100] - 128.0).mean() == pytest.approx(8, rel=0.06)
    assert (noisy_image[100:] == 128).all()


def test_protect_covers_foreground_without_minutiae():
    y, x = np.indices((300, 300))
    arcs = (128 + 100 * np.cos(np.hypot(x - 150, y - 380) * 2 * np.pi / RIDGE_PERIOD)).astype(np.uint8)
    assert len(extract_minutiae(validate_fingerprint(arcs))) == 0
    assert (protect(arcs, matchable=True).image != arcs).mean() > 0.9
    assert protect(arcs).report.redrawn
