"""Protect each image with each method, and run every attack as a closed-set identification."""

import importlib
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from fvedge.evaluation.privacy_audit.attacks import ATTACKS, NBIS_ATTACKS, AttackFeatures
from fvedge.evaluation.privacy_audit.baselines import BASELINE_METHODS, compute_noise_regions
from fvedge.evaluation.privacy_audit.bozorth import MATCH_THRESHOLD, load_extractor
from fvedge.evaluation.privacy_audit.dataset import CandidateSet, find_candidate_sets
from fvedge.evaluation.privacy_audit.fidelity import compute_minutiae_retention, compute_psnr, compute_ssim
from fvedge.evaluation.privacy_audit.results import (
    BATCH_METHOD,
    OTHER_CAPTURE,
    SAME_CAPTURE,
    SYNTHESIS_METHOD,
    UNPROTECTED_METHOD,
    AuditResult,
    Fidelity,
    MethodResult,
)
from fvedge.privacy import (
    DEFAULT_EPSILON,
    RandomizedResponseConfig,
    protect,
    protect_batch,
    read_print,
    validate_epsilon,
    validate_fingerprint,
)
from fvedge.runtime.errors import FvedgeError, InvalidInputError, require_extra
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import create_progress_bar

# The noise scale of every baseline stays at its maximum until epsilon reaches the hundreds.
DEFAULT_BASELINE_EPSILONS = (1.0, 300.0, 1000.0, 3000.0, 10000.0)
_SYNTHESIS_EPSILONS = (4.0, 10.0, 50.0)


def check_dependencies() -> None:
    """Import the optional packages of the audit and its report, so that a missing one fails before the audit runs.

    Raises:
        MissingDependencyError: NBIS, scikit-image or matplotlib is not installed.
    """
    load_extractor()
    with require_extra("audit", "The privacy audit"):
        for module_name in ("skimage", "matplotlib"):
            importlib.import_module(module_name)


def run_audit(
    dataset_directory: Path, epsilons: Sequence[float] = DEFAULT_BASELINE_EPSILONS, sample_size: int = 40
) -> AuditResult:
    """Attack the default release of every image, a batch of each candidate set, and all other methods on a sample.

    Args:
        dataset_directory: Fingerprint images, in a layout that `find_candidate_sets` supports.
        epsilons: The budgets of the baseline methods. If empty, only the default release and batch are attacked.
        sample_size: The number of images in the sample.

    Returns:
        The counts for each method and epsilon.

    Raises:
        InvalidInputError: An epsilon is out of range, or the dataset has too few valid fingerprints.
        MissingDependencyError: The `audit` extra is not installed.
    """
    epsilons = sorted(set(map(validate_epsilon, epsilons)))
    candidate_sets, result = find_candidate_sets(dataset_directory), AuditResult()
    paths = [path for candidate_set in candidate_sets for captures in candidate_set for path in captures]
    rng = random.Random(0)
    sampled_paths = set(rng.sample(paths, min(sample_size, len(paths))))
    with create_progress_bar("Auditing", "image", len(paths)) as progress:
        for candidate_set in candidate_sets:
            fingers = _load_valid_images(candidate_set, result.rejection_messages)
            references = [[AttackFeatures(gray) for _, gray in captures] for captures in fingers]
            for finger_index, captures in enumerate(fingers):
                for capture_index, (path, gray) in enumerate(captures):
                    for method, epsilon, image in _generate_releases(gray, epsilons if path in sampled_paths else []):
                        method_result = result.get_method_result(method, epsilon)
                        _audit_release(method_result, gray, image, references, finger_index, capture_index, rng)
                    progress.update()
            for finger_index, image in enumerate(_generate_batch_images(fingers)):
                method_result = result.get_method_result(BATCH_METHOD, DEFAULT_EPSILON)
                _audit_release(method_result, fingers[finger_index][0][1], image, references, finger_index, 0, rng)
    if not result.method_results:
        raise InvalidInputError(
            f"{dataset_directory} contains too few valid fingerprints to audit. {result.rejection_messages[0]}"
        )
    return result


def _load_valid_images(candidate_set: CandidateSet, rejection_messages: list[str]) -> list[list[tuple[Path, Array]]]:
    """Return the fingers that have at least 2 valid captures, or an empty list if fewer than 2 fingers do."""
    fingers = []
    for paths in candidate_set:
        captures = []
        for path in paths:
            try:
                gray = read_print(path)
                validate_fingerprint(gray)
                captures.append((path, gray))
            except FvedgeError as error:
                rejection_messages.append(f"{path}: {error}")
        if len(captures) > 1:
            fingers.append(captures)
    return fingers if len(fingers) > 1 else []


def _generate_releases(gray: Array, epsilons: Sequence[float]) -> Iterator[tuple[str, float, Array]]:
    """Yield (method, epsilon, image): the default release, and all other methods unless `epsilons` is empty."""
    yield SYNTHESIS_METHOD, DEFAULT_EPSILON, protect(gray).image
    if epsilons:
        yield UNPROTECTED_METHOD, float("inf"), gray
        regions = compute_noise_regions(validate_fingerprint(gray))
        for method, apply_method in BASELINE_METHODS.items():
            for epsilon in epsilons:
                yield method, epsilon, apply_method(gray, regions, epsilon)
        for epsilon in _SYNTHESIS_EPSILONS:
            yield SYNTHESIS_METHOD, epsilon, protect(gray, epsilon).image


def _generate_batch_images(fingers: list[list[tuple[Path, Array]]]) -> Sequence[Array]:
    """Return the images of one default batch, in which each finger is a subject."""
    fingerprints = {str(index): [gray for _, gray in captures] for index, captures in enumerate(fingers)}
    return protect_batch(fingerprints).images if fingerprints else ()


def _audit_release(
    result: MethodResult,
    original: Array,
    released: Array,
    references: list[list[AttackFeatures]],
    finger_index: int,
    capture_index: int,
    rng: random.Random,
) -> None:
    """Compare a release with its original and with one reference per finger. Ties are broken at random."""
    config = RandomizedResponseConfig.from_epsilon(result.epsilon) if result.method == SYNTHESIS_METHOD else None
    probe, resized = AttackFeatures(released, config), cv2.resize(released, original.shape[::-1])
    original_minutiae = references[finger_index][capture_index].template.minutiae
    retention = compute_minutiae_retention(original_minutiae, probe.template.minutiae)
    result.fidelities.append(Fidelity(retention, compute_psnr(original, resized), compute_ssim(original, resized)))
    result.chance_rates.append(1 / len(references))
    for scenario, capture_offset in ((OTHER_CAPTURE, 1), (SAME_CAPTURE, 0)):
        candidates = [captures[(capture_index + capture_offset) % len(captures)] for captures in references]
        for attack, compute_score in ATTACKS.items():
            scores = np.array([compute_score(probe, candidate) for candidate in candidates])
            predicted_index = rng.choice(np.flatnonzero(scores == scores.max()).tolist())
            result.rank1_counts[scenario][attack] += int(predicted_index == finger_index)
            if attack in NBIS_ATTACKS:
                result.match_counts[scenario][attack] += int(scores[finger_index] >= MATCH_THRESHOLD)
