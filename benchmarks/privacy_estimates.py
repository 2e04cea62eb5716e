"""Measure what a recipient learns: python benchmarks/privacy_estimates.py FVC_DIRECTORY

Reports the error and the interval coverage of both mechanisms, and the success of the optimal attack on a batch.
Each image is measured once and counts as one subject. Only the randomization is repeated, and no image is rendered.
"""

import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fvedge.evaluation.privacy_audit import find_candidate_sets
from fvedge.privacy import (
    DEFAULT_EPSILON,
    RandomizedResponseConfig,
    Traits,
    measure_attributes,
    normalize_attributes,
    randomize_attributes,
    read_print,
)
from fvedge.privacy.attributes import UPPER_BOUNDS
from fvedge.privacy.batch_statistics import randomize_batch_means
from fvedge.privacy.estimation import PartialEstimate, pool_estimates
from fvedge.privacy.release import apply_dp_rklap
from fvedge.runtime.utils.arrays import Array

TRIAL_COUNT = 300
ATTACK_TRIAL_COUNT = 10_000
SUBJECT_COUNTS = (8, 80, 160)
CONFIG = RandomizedResponseConfig.from_epsilon(DEFAULT_EPSILON)


def run_mechanism(mode: str, attributes: Array) -> PartialEstimate:
    """Randomize the (subjects, 5) `attributes` in "batch" or "per-image" `mode`, and return the estimate."""
    if mode == "batch":
        means = randomize_batch_means([[Traits(*row)] for row in attributes], DEFAULT_EPSILON)
        return PartialEstimate.from_batch(means, len(attributes), DEFAULT_EPSILON)
    responses = [normalize_attributes(randomize_attributes(Traits(*row), CONFIG)) for row in attributes]
    return PartialEstimate.from_responses(responses, CONFIG)


def measure_accuracy(mode: str, true_attributes: Array, measured_attributes: Array) -> tuple[Array, Array]:
    """Return the RMS error before clipping and the interval coverage of each attribute, over TRIAL_COUNT trials."""
    true_means = true_attributes.mean(axis=0)
    estimates = [run_mechanism(mode, measured_attributes) for _ in range(TRIAL_COUNT)]
    intervals = [pool_estimates([part]) for part in estimates]
    is_covered = [(result.lower_bounds <= true_means) & (true_means <= result.upper_bounds) for result in intervals]
    return np.sqrt(np.mean([(part.means - true_means) ** 2 for part in estimates], axis=0)), np.mean(is_covered, axis=0)


def measure_attack_rate(attributes: Array, candidate_count: int, rng: np.random.Generator) -> float:
    """Measure the rank-1 rate of the maximum-likelihood attack that knows every other subject of a batch.

    That attacker subtracts the other subjects from the sum, so a batch of one subject is equivalent.

    Args:
        attributes: The measured attributes, shape (sensors, fingers, captures, 5).
        candidate_count: The number of candidate fingers of one sensor, whose exact attributes the attacker knows.
        rng: Selects the candidates.
    """
    correct_count = 0
    for _ in range(ATTACK_TRIAL_COUNT):
        fingers = attributes[rng.integers(len(attributes)), :, rng.integers(attributes.shape[2])]
        candidates, target_index = rng.permutation(fingers)[:candidate_count], rng.integers(candidate_count)
        means = randomize_batch_means([[Traits(*candidates[target_index])]], DEFAULT_EPSILON)
        correct_count += int(np.abs((candidates - means) / UPPER_BOUNDS).max(axis=1).argmin() == target_index)
    return correct_count / ATTACK_TRIAL_COUNT


def main() -> None:
    np.set_printoptions(precision=3, suppress=True)
    rng, paths = np.random.default_rng(0), np.array(find_candidate_sets(Path(sys.argv[1])))
    rows = [
        (measure_attributes(gray), apply_dp_rklap(gray, DEFAULT_EPSILON).measure_attributes())
        for gray in map(read_print, tqdm(paths.ravel(), "Attributes", delay=2))
    ]
    true_attributes, measured_attributes = np.swapaxes(np.array(rows), 0, 1)
    print(*Traits._fields, "\ntrue means:", true_attributes.mean(axis=0))
    sensor_indices = np.arange(paths.size).reshape(len(paths), -1)
    biases = (measured_attributes - true_attributes)[sensor_indices].mean(axis=1)
    print("largest measurement bias of a sensor:", np.abs(biases).max(axis=0))
    for mode in ("per-image", "batch"):
        for subject_count in SUBJECT_COUNTS:
            indices = rng.permutation(paths.size)[:subject_count]
            errors, coverages = measure_accuracy(mode, true_attributes[indices], measured_attributes[indices])
            print(f"{mode}, {len(indices)} subjects: RMS error {errors}, coverage {coverages}")
    sensor_coverages = [
        measure_accuracy("batch", true_attributes[i], measured_attributes[i])[1] for i in sensor_indices
    ]
    print(f"batch, lowest coverage of a sensor: {np.min(sensor_coverages, axis=0)}")
    for candidate_count in (2, paths.shape[1]):
        rate = measure_attack_rate(measured_attributes.reshape(*paths.shape, -1), candidate_count, rng)
        print(f"batch, {candidate_count} candidates: rank-1 {rate:.1%} of {ATTACK_TRIAL_COUNT} attempts")


if __name__ == "__main__":
    main()
