"""Compare the readings of the patent: python benchmarks/privacy_readings.py FVC_DIRECTORY [IMAGE_COUNT]

The text allows two readings each of the boxes, the sensitivity and the order. For all eight combinations, this prints
the minutiae retention of the patent's four methods, and the paired difference of dp-rklap and RKLAP.
"""

import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist
from scipy.stats import sem
from tqdm import tqdm

from fvedge.evaluation.privacy_audit import (
    BASELINE_METHODS,
    NbisTemplate,
    NoiseRegions,
    compute_minutiae_retention,
    compute_noise_regions,
    find_candidate_sets,
)
from fvedge.privacy import read_print, validate_fingerprint
from fvedge.privacy.dp_rklap import (
    NOISE_FRACTION,
    ORDERING_FRACTION,
    Region,
    add_laplace_noise,
    allocate_budget,
    compute_noise_scale,
    fit_bands,
    order_bands,
)
from fvedge.runtime.utils.arrays import Array

EPSILONS = (1, 300, 3000)
BOX_READINGS = ("Euclidean", "per axis")
BAND_READINGS = list(itertools.product(("own", "maximum"), ("sampled", "densest")))


def compute_per_axis_box(box: Region, shape: tuple[int, ...]) -> Region:
    """Pad each axis by its own minimum pairwise distance, as [0086]-[0091] state. One minutia keeps its `box`."""
    if len(box.minutiae) < 2:
        return box
    padding = np.array([pdist(coordinates[:, None]).min() for coordinates in box.minutiae.T], int)
    left, top = np.maximum(box.minutiae.min(axis=0) - padding, 0)
    right, bottom = np.minimum(box.minutiae.max(axis=0) + padding + 1, shape[::-1])
    return Region(box.minutiae, np.s_[top:bottom, left:right], np.ones((bottom - top, right - left), bool))


def apply_reading(gray: Array, bands: list[Region], epsilon: float, sensitivity: str, order: str) -> Array:
    """Run steps 4 and 5. The literal readings are "maximum" ([0212], [0234]) and "densest" ([0184], [0192])."""
    if order == "densest":  # The selection probability increases with the density.
        bands = sorted(bands, key=lambda band: -band.density)
    else:
        bands = order_bands(bands, ORDERING_FRACTION * epsilon)
    pixel_counts = [band.pixel_count for band in bands]
    band_epsilons, noisy_image = allocate_budget(pixel_counts, NOISE_FRACTION * epsilon), gray.copy()
    for band, band_epsilon in reversed(list(zip(bands, band_epsilons, strict=True))):
        scale = compute_noise_scale(max(pixel_counts) if sensitivity == "maximum" else band.pixel_count, band_epsilon)
        noisy_image[band.window][band.mask] = add_laplace_noise(gray[band.window][band.mask], scale)
    return noisy_image


def generate_releases(gray: Array) -> Iterator[tuple[tuple[object, ...], Array]]:
    """Yield ((epsilon, method, *readings), image), extracting the minutiae once."""
    field = validate_fingerprint(gray)
    euclidean_regions = compute_noise_regions(field)
    boxes = [compute_per_axis_box(box, gray.shape) for box in euclidean_regions.boxes]
    per_axis_regions = NoiseRegions(euclidean_regions.minutiae, boxes, fit_bands(boxes, field.period))
    for epsilon in EPSILONS:
        yield (epsilon, "LAP"), BASELINE_METHODS["LAP"](gray, euclidean_regions, epsilon)
        for box_reading, regions in zip(BOX_READINGS, (euclidean_regions, per_axis_regions), strict=True):
            for method in ("KLAP", "RKLAP"):
                yield (epsilon, method, box_reading), BASELINE_METHODS[method](gray, regions, epsilon)
            for readings in BAND_READINGS:
                yield (
                    (epsilon, "dp-rklap", box_reading, *readings),
                    apply_reading(gray, regions.bands, epsilon, *readings),
                )


def main() -> None:
    paths = [path for fingers in find_candidate_sets(Path(sys.argv[1])) for captures in fingers for path in captures]
    retentions = defaultdict(list)
    for path in tqdm(random.Random(0).sample(paths, int(sys.argv[2]) if len(sys.argv) > 2 else 40), delay=2):
        gray = read_print(path)
        original_minutiae = NbisTemplate(gray).minutiae
        for key, image in generate_releases(gray):
            retentions[key].append(100 * compute_minutiae_retention(original_minutiae, NbisTemplate(image).minutiae))
    print(
        "epsilon  boxes      sensitivity  order    retention %: LAP, KLAP, RKLAP, dp-rklap; difference ± standard error"
    )
    for epsilon, box_reading, (sensitivity, order) in itertools.product(EPSILONS, BOX_READINGS, BAND_READINGS):
        samples = np.array(
            [
                retentions[epsilon, "LAP"],
                retentions[epsilon, "KLAP", box_reading],
                retentions[epsilon, "RKLAP", box_reading],
                retentions[epsilon, "dp-rklap", box_reading, sensitivity, order],
            ]
        )
        means, differences = "".join(f"{mean:7.1f}" for mean in samples.mean(axis=1)), samples[3] - samples[2]
        print(
            f"{epsilon:7}  {box_reading:9}  {sensitivity:11}  {order:7}{means}"
            f"{differences.mean():+8.1f} ± {sem(differences):.1f}"
        )


if __name__ == "__main__":
    main()
