"""Measure effects that are too small for the audit: python benchmarks/privacy_margins.py FVC_DIRECTORY

Reports minutiae agreement with NBIS, and the rank-1 rate of the maximum-likelihood attack on per-image releases.
All fingers must have the same number of captures, and all candidate sets the same size.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from tqdm import tqdm

from fvedge.evaluation.privacy_audit import NbisTemplate, find_candidate_sets
from fvedge.privacy import (
    DEFAULT_EPSILON,
    DEFAULT_EPSILON_LIMIT,
    DEFAULT_POSITION,
    RandomizedResponseConfig,
    denormalize_attributes,
    measure_attributes,
    normalize_attributes,
    randomize_attributes,
    read_print,
    validate_fingerprint,
)
from fvedge.privacy.dp_rklap import extract_minutiae
from fvedge.runtime.utils.arrays import Array

REPEAT_COUNT = 50
DEFAULT_CONFIG = RandomizedResponseConfig.from_epsilon(DEFAULT_EPSILON)


def count_matching_minutiae(gray: Array) -> tuple[int, int, int, int]:
    """Compare the minutiae of dp-rklap and NBIS, with a tolerance of 10 pixels.

    Returns:
        The number of reliable NBIS minutiae and how many of them dp-rklap detects, then the number of dp-rklap
        minutiae and how many of them NBIS detects.
    """
    nbis_minutiae = NbisTemplate(gray).minutiae
    is_near = cdist(nbis_minutiae[:, :2], extract_minutiae(validate_fingerprint(gray))) < 10
    reliable_rows = is_near[nbis_minutiae[:, 3] > 0.5]
    return len(reliable_rows), reliable_rows.any(axis=1).sum(), is_near.shape[1], is_near.any(axis=0).sum()


def measure_rank1_rate(probes: Array, references: Array, release_count: int) -> float:
    """Measure the rank-1 identification rate of the maximum-likelihood attack.

    Args:
        probes: The normalized attributes of the released captures, shape (fingers, 5).
        references: The normalized attributes of the attacker's captures, of the same shape.
        release_count: The number of default releases of each probe that the attacker observes.

    Returns:
        The rate over REPEAT_COUNT attempts per finger.
    """
    correct_count = 0
    response_bias = np.tanh(DEFAULT_CONFIG.epsilon_per_attribute / 2)
    for finger_index in list(range(len(probes))) * REPEAT_COUNT:
        attributes = denormalize_attributes(probes[finger_index])
        responses = [randomize_attributes(attributes, DEFAULT_CONFIG) for _ in range(release_count)]
        offsets = np.array([normalize_attributes(response) for response in responses]) - DEFAULT_POSITION
        likelihood = (1 + 4 * response_bias * offsets @ (references - DEFAULT_POSITION).T).prod(axis=0)
        correct_count += likelihood.argmax() == finger_index
    return correct_count / (len(probes) * REPEAT_COUNT)


def main() -> None:
    paths = np.array(find_candidate_sets(Path(sys.argv[1])))  # Shape (candidate sets, fingers, captures).
    images = [read_print(path) for path in paths.flat]
    counts = [count_matching_minutiae(gray) for gray in tqdm(images, "Minutiae")]
    reliable_count, recalled_count, detected_count, confirmed_count = np.sum(counts, axis=0)
    print(f"Recall: {recalled_count} of {reliable_count} reliable NBIS minutiae")
    print(f"Precision: NBIS confirms {confirmed_count} of {detected_count} detected minutiae")

    positions = np.array([normalize_attributes(measure_attributes(gray)) for gray in tqdm(images, "Attributes")])
    positions = positions.reshape(*paths.shape, -1)
    indices = [np.s_[set_index, :, capture] for set_index, capture in np.ndindex(len(paths), paths.shape[2])]
    scenarios = {"another capture": np.roll(positions, 1, axis=2), "the same capture": positions}
    attempt_count = REPEAT_COUNT * paths.size
    for release_count in (1, int(DEFAULT_EPSILON_LIMIT)):
        for scenario, references in scenarios.items():
            rate = np.mean(
                [
                    measure_rank1_rate(positions[index], references[index], release_count)
                    for index in tqdm(indices, delay=2)
                ]
            )
            print(f"{release_count} release(s), reference is {scenario}: rank-1 {rate:.1%} of {attempt_count} attempts")


if __name__ == "__main__":
    main()
