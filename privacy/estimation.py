"""The recipient's side: estimate the mean attributes of the original captures, with confidence intervals."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fvedge.privacy.attributes import (
    MAX_MEASUREMENT_BIAS,
    MAX_VALUES,
    MIN_VALUES,
    UPPER_BOUNDS,
    Traits,
    denormalize_attributes,
    measure_attributes,
    normalize_attributes,
)
from fvedge.privacy.batch_statistics import MAX_BATCH_EPSILON, compute_batch_standard_errors
from fvedge.privacy.epsilon import validate_epsilon
from fvedge.privacy.image_files import read_print
from fvedge.privacy.manifest import MANIFEST_PATTERN, read_manifest
from fvedge.privacy.randomized_response import DEFAULT_POSITION, RandomizedResponseConfig
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress
from fvedge.runtime.video import convert_to_gray, is_image_file

# Both noise distributions are close to normal. The margin over 1.96 keeps the exact coverage above 95%.
_CRITICAL_VALUE = 2.0


@dataclass(frozen=True)
class SensorStatistics:
    """The estimated mean attributes of the shared captures.

    Attributes:
        means: The estimates, clipped to the possible values.
        standard_errors: Upper bounds on their standard deviations, which follow from the mechanism alone.
        lower_bounds: The lower ends of the 95% confidence intervals.
        upper_bounds: The upper ends.
        sample_count: The number of per-image releases plus the number of subjects in batches.
        matchable_count: The number of matchable images, which were excluded.
    """

    means: Traits
    standard_errors: Traits
    lower_bounds: Traits
    upper_bounds: Traits
    sample_count: int
    matchable_count: int = 0


@dataclass(frozen=True)
class PartialEstimate:
    """The unbiased estimate from one batch, or from the per-image releases of one budget.

    Attributes:
        means: float64 (5,), not clipped.
        standard_errors: float64 (5,).
        sample_count: The number of subjects or images.
        step_sizes: float64 (5,), the spacing of the possible `means` of per-image releases. None for a batch.
    """

    means: Array
    standard_errors: Array
    sample_count: int
    step_sizes: Array | None = None

    @classmethod
    def from_batch(cls, means: Traits, subject_count: int, epsilon: float) -> "PartialEstimate":
        """Create the estimate from the noisy `means` of a batch with the requested budget `epsilon`."""
        standard_errors = compute_batch_standard_errors(subject_count, min(epsilon, MAX_BATCH_EPSILON))
        return cls(np.array(means), standard_errors, subject_count)

    @classmethod
    def from_responses(cls, responses: Sequence[Array], config: RandomizedResponseConfig) -> "PartialEstimate":
        """Create the estimate from the results of `decode_attributes`."""
        positions = DEFAULT_POSITION + (np.mean(responses, axis=0) - DEFAULT_POSITION) / config.debias_factor
        gain = (MAX_VALUES - MIN_VALUES) / config.debias_factor
        # The sample variance is zero for an attribute that no image reports, so it cannot be used.
        standard_errors = gain * np.sqrt(config.compute_max_variance() / len(responses))
        step_sizes = gain / config.interval_count / len(responses)
        return cls(np.array(denormalize_attributes(positions)), standard_errors, len(responses), step_sizes)


def estimate(images: Iterable[Array], epsilon: float) -> tuple[Traits, Traits]:
    """Estimate the mean attributes of the original captures from per-image releases, as `protect` creates them.

    Args:
        images: Released images, grayscale, BGR or BGRA. For the images of a batch, use `estimate_directory`.
        epsilon: The budget with which every image was protected.

    Returns:
        The debiased means, and upper bounds on their standard errors.

    Raises:
        InvalidInputError: `epsilon` is out of range, an image is invalid, or there are fewer than 2 distinct images.
    """
    config = RandomizedResponseConfig.from_epsilon(epsilon)
    responses = _decode_distinct_images(images, config)
    if len(responses) < 2:
        raise InvalidInputError(
            f"images must contain at least 2 distinct images, got {len(responses)}; "
            "pass several hundred that were protected with the same epsilon."
        )
    result = PartialEstimate.from_responses(responses, config)
    return Traits(*result.means.tolist()), Traits(*result.standard_errors.tolist())


def estimate_directory(directory: str | os.PathLike[str], epsilon: float | None = None) -> SensorStatistics:
    """Estimate the mean attributes of the original captures from all deliveries in a directory and its subdirectories.

    Args:
        directory: Contains images and manifests as `share` delivered them. Duplicate deliveries count once.
        epsilon: The budget of the per-image releases that no manifest lists, if there are any.

    Returns:
        The estimates and their confidence intervals.

    Raises:
        InvalidInputError: A manifest or image is invalid or missing, or there is no synthetic release.
        OSError: A manifest cannot be read.
    """
    directory, matchable_count = Path(directory), 0
    listed_names, batches = set(), set()
    paths_by_epsilon: dict[float, list[Path]] = defaultdict(list)
    for manifest_path in sorted(directory.rglob(MANIFEST_PATTERN)):
        manifest = read_manifest(manifest_path)
        listed_names.update(manifest.files)
        if manifest.mode == "matchable":
            matchable_count += len(manifest.files)
        elif manifest.mode == "batch" and manifest.means:
            batches.add((Traits(**manifest.means), len(manifest.files), manifest.epsilon))
        else:
            paths_by_epsilon[manifest.epsilon] += [manifest_path.with_name(name) for name in manifest.files]
    png_paths = (path for path in sorted(directory.rglob("*")) if is_image_file(path, frozenset({".png"})))
    if unlisted_paths := [path for path in png_paths if path.name not in listed_names]:
        if epsilon is None:
            raise InvalidInputError(
                f"No manifest lists {len(unlisted_paths)} image(s), such as {unlisted_paths[0]}; restore the manifest, "
                "or pass --epsilon if they are per-image releases that were delivered without one."
            )
        paths_by_epsilon[validate_epsilon(epsilon)] += unlisted_paths
    estimates = [PartialEstimate.from_batch(*batch) for batch in sorted(batches)]
    for image_epsilon, paths in paths_by_epsilon.items():
        config = RandomizedResponseConfig.from_epsilon(image_epsilon)
        responses = _decode_distinct_images(map(read_print, track_progress(paths, "Decoding", "image")), config)
        estimates.append(PartialEstimate.from_responses(responses, config))
    if not estimates:
        raise InvalidInputError(
            f"{directory} contains no synthetic release ({matchable_count} matchable images); "
            "pass a directory to which `fvedge share` delivered without --matchable."
        )
    return pool_estimates(estimates, matchable_count)


def pool_estimates(estimates: Sequence[PartialEstimate], matchable_count: int = 0) -> SensorStatistics:
    """Average independent estimates, weighted by sample count, and compute the confidence intervals.

    Args:
        estimates: At least one estimate.
        matchable_count: The number of excluded images, which is copied to the result.

    Returns:
        The statistics. Each interval includes a continuity correction and the bias of measuring after dp-rklap.
    """
    sample_count = sum(part.sample_count for part in estimates)
    weighted_parts = [(part.sample_count / sample_count, part) for part in estimates]
    means = np.sum([weight * part.means for weight, part in weighted_parts], axis=0)
    standard_errors = np.linalg.norm([weight * part.standard_errors for weight, part in weighted_parts], axis=0)
    step_sizes = [weight * part.step_sizes for weight, part in weighted_parts if part.step_sizes is not None]
    half_widths = _CRITICAL_VALUE * standard_errors + MAX_MEASUREMENT_BIAS + np.max(step_sizes, axis=0, initial=0) / 2
    is_per_image_only = len(step_sizes) == len(estimates)
    means = np.clip(means, MIN_VALUES, MAX_VALUES) if is_per_image_only else np.clip(means, 0, UPPER_BOUNDS)
    lower_bounds, upper_bounds = np.maximum(means - half_widths, 0), np.minimum(means + half_widths, UPPER_BOUNDS)
    if step_sizes:  # A per-image release does not distinguish the end of a range from the values beyond it.
        lower_bounds = np.where(lower_bounds <= MIN_VALUES, 0, lower_bounds)
        upper_bounds = np.where(upper_bounds >= MAX_VALUES, UPPER_BOUNDS, upper_bounds)
    return SensorStatistics(
        Traits(*means.tolist()),
        Traits(*standard_errors.tolist()),
        Traits(*lower_bounds.tolist()),
        Traits(*upper_bounds.tolist()),
        sample_count,
        matchable_count,
    )


def decode_attributes(image: Array, config: RandomizedResponseConfig) -> Array:
    """Recover the randomized responses from which an image was synthesized.

    Args:
        image: A per-image release, uint8 (height, width).
        config: The configuration with which it was randomized.

    Returns:
        float64 (5,), the normalized attributes, rounded to the nearest possible response.
    """
    positions = normalize_attributes(measure_attributes(image))
    responses: Array = np.rint(positions * config.interval_count) / config.interval_count
    return responses


def _decode_distinct_images(images: Iterable[Array], config: RandomizedResponseConfig) -> list[Array]:
    """Decode each image once: copies of a release have the same noise, so they do not reduce the standard error."""
    grays = map(convert_to_gray, images)
    return list({hashlib.sha256(gray.tobytes()).digest(): decode_attributes(gray, config) for gray in grays}.values())
