import math

import numpy as np
import pytest

from fvedge.runtime.enrollment.consistency import select_consistent_captures
from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.inference import MAP_SHAPE
from fvedge.runtime.matching.calibration import WORST_CASE_CALIBRATION, Calibration, ImpostorComparison
from fvedge.runtime.matching.candidate_index import CandidateIndex
from fvedge.runtime.matching.cross_correlation import MAX_ROLL, MAX_SHIFT, compute_similarities
from fvedge.runtime.matching.matcher import DEFAULT_FPIR, Match, Matcher
from fvedge.simulator import Finger, Sensor

FINGER_COUNT = 60


@pytest.fixture(scope="module")
def templates(bundled_model):
    """Four templates of each synthetic finger, from one sensor."""
    extractor, sensor = Extractor(bundled_model, "cpu"), Sensor(size=(240, 320))
    fingers = [Finger(200 + seed, hand=seed // 3) for seed in range(FINGER_COUNT)]
    return [
        [extractor.extract(sensor.capture(finger, 4 * index + capture_index)) for capture_index in range(4)]
        for index, finger in enumerate(fingers)
    ]


def create_matcher(templates, keys):
    matcher = Matcher()
    for key in keys:
        matcher.add_finger(key, f"person {key}", templates[key][:3])
    return matcher


@pytest.mark.parametrize("shift", [(0, 0), (MAX_SHIFT, 0), (0, -MAX_ROLL), (-3, 4)])
def test_similarity_tolerates_shift_and_roll(shift):
    vein_map, other_map = np.random.default_rng(0).normal(0, 16, (2, *MAP_SHAPE)).astype(np.int8)
    mated_similarity, non_mated_similarity = compute_similarities(
        vein_map, np.array([np.roll(vein_map, shift, (0, 1)), other_map])
    )
    assert mated_similarity > 0.7
    assert non_mated_similarity < 0.15


@pytest.mark.parametrize("gallery_size", [1, 2, 10, 55])
def test_identify_meets_error_rates(templates, gallery_size):
    matcher = create_matcher(templates, range(gallery_size))
    matches = [matcher.identify(templates[key][3]) for key in range(gallery_size)]
    assert all(match.key == key for key, match in enumerate(matches) if match.meets_threshold(DEFAULT_FPIR))
    assert sum(match.meets_threshold(DEFAULT_FPIR) for match in matches) >= round(0.9 * gallery_size)
    assert not any(
        matcher.identify(probe).meets_threshold(DEFAULT_FPIR) for finger in templates[gallery_size:] for probe in finger
    )


def test_identify_ignores_excluded_person(templates):
    matcher = create_matcher(templates, range(10))
    match = matcher.identify(templates[4][3], excluded_person="person 4")
    assert (match.finger_count, match.meets_threshold(DEFAULT_FPIR)) == (9, False)


def test_matcher_ignores_removed_finger(templates):
    matcher = create_matcher(templates, range(10))
    matcher.remove_finger(4)
    assert not matcher.identify(templates[4][3]).meets_threshold(DEFAULT_FPIR)
    assert matcher.verify(templates[4][3], "person 4") is None


def test_threshold_increases_with_gallery_size():
    assert Match(0, 6.0, 1000).meets_threshold(1e-3)
    assert not Match(0, 6.0, 4000).meets_threshold(1e-3)


@pytest.mark.parametrize("score", [math.nan, math.inf])
def test_match_rejects_non_finite_score(score):
    assert not Match(0, score, 1).meets_threshold(0.1)


@pytest.mark.parametrize("finger_count", [400, 40_000])
@pytest.mark.parametrize("decade_width", [0.02, 0.1])
def test_calibration_meets_target_fpir(finger_count, decade_width):
    # Impostor similarities are exponential above 0.18, so their maximum over a gallery has a Gumbel distribution.
    rng, scale = np.random.default_rng(0), decade_width / math.log(10)
    fpirs = []
    for _ in range(20):
        random_comparisons, top_comparisons = (
            [
                ImpostorComparison(similarity, (str(key), str(key + 1)), (key, key + 1))
                for key, similarity in enumerate(0.18 + scale * excess)
            ]
            for excess in (rng.exponential(1, 300), rng.gumbel(math.log(finger_count), 1, 400))
        )
        calibration = Calibration(random_comparisons, top_comparisons, finger_count)
        threshold = next(
            similarity
            for similarity in np.arange(0.2, 2, 0.002)
            if Match(0, calibration.compute_score(similarity), finger_count).meets_threshold(1e-3)
        )
        fpirs.append(finger_count * math.exp(-(threshold - 0.18) / scale))
    assert np.mean(fpirs) <= 1e-3


def test_calibration_lowers_scores_for_high_impostor_median():
    calibration = Calibration([ImpostorComparison(0.4, ("a", "b"), (0, 1))] * 4)
    assert (
        calibration.compute_score(0.6) < WORST_CASE_CALIBRATION.compute_score(0.6) == Calibration().compute_score(0.6)
    )


def test_capture_selection_drops_other_finger(templates):
    assert select_consistent_captures([templates[0][0], templates[1][0], templates[0][1]]) == [0, 2]
    with pytest.raises(FvedgeError, match="same finger"):
        select_consistent_captures([templates[0][0], templates[1][0]])


def test_candidate_index_follows_removals_and_reused_keys():
    embeddings = np.random.default_rng(0).standard_normal((301, 512), np.float32) / 512**0.5
    index = CandidateIndex()
    for key in range(300):
        index.add_embedding(key, embeddings[key])
    for key in range(50):
        assert index.find_nearest_keys(embeddings[key], 12)[0] == key
        index.remove_embedding(key)
        keys = index.find_nearest_keys(embeddings[key], 12)
        assert len(keys) == 12
        assert min(keys) > key
    index.add_embedding(49, embeddings[300])
    assert index.find_nearest_keys(embeddings[300], 1) == [49]
    assert index.find_nearest_keys(embeddings[49], 1) != [49]
