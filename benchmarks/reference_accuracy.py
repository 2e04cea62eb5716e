"""Measure the 1:1 error rates of references, beside those of uncompressed templates, on SDUMLA-HMT's training subjects.

Usage: python benchmarks/reference_accuracy.py SDUMLA_DIRECTORY

Captures 1-3 of each finger form the reference, and captures 4-6 are the mated probes. The non-mated probes are
capture 4 of 20 fingers of other subjects. A failure to acquire counts as a false non-match.
"""

import sys
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fvedge.runtime import Recognizer, Reference, Template, UnusableFrameError, read_image
from fvedge.runtime.matching import DEFAULT_FPIR, verify_templates

TEST_SUBJECT_INTERVAL = 5
IMPOSTOR_COUNT = 20


def extract_templates(directory: Path, recognizer: Recognizer) -> dict[tuple[str, ...], dict[int, Template]]:
    """Return the templates of each (subject, hand, finger), by capture number."""
    fingers = defaultdict(dict)
    for path in tqdm(sorted(directory.glob("*/*/*.bmp")), delay=2, leave=False, disable=None):
        if int(path.parts[-3]) % TEST_SUBJECT_INTERVAL:
            finger_name, capture_number = path.stem.split("_")
            with suppress(UnusableFrameError):
                fingers[(*path.parts[-3:-1], finger_name)][int(capture_number)] = recognizer.extract(read_image(path))
    return fingers


def run_benchmark(directory: Path) -> None:
    """Print the error counts of both forms, and the largest reference size."""
    with Recognizer() as recognizer:
        fingers, model_digest = extract_templates(directory, recognizer), recognizer.gallery.model_digest
    rng, counts, max_size = np.random.default_rng(0), defaultdict(Counter), 0
    for key, captures in fingers.items():
        templates = [template for number, template in captures.items() if number <= 3]
        reference = Reference.from_templates(templates, model_digest)
        max_size = max(max_size, len(reference.to_bytes()))
        others = [other[4] for other_key, other in fingers.items() if other_key[0] != key[0] and 4 in other]
        impostors = rng.choice(others, IMPOSTOR_COUNT, replace=False)
        probes = [template for number, template in captures.items() if number > 3]
        for name, form in (("uncompressed", templates), ("reference", reference.templates)):
            for kind, samples in (("mated", probes), ("non-mated", impostors)):
                counts[name][kind] += sum(
                    verify_templates(probe, form).meets_threshold(DEFAULT_FPIR) for probe in samples
                )
    mated_count, non_mated_count = 3 * len(fingers), IMPOSTOR_COUNT * len(fingers)
    for name, match_counts in counts.items():
        print(
            f"{name}: FNMR {mated_count - match_counts['mated']} of {mated_count:,}, "
            f"FMR {match_counts['non-mated']} of {non_mated_count:,}"
        )
    print(f"largest reference: {max_size:,} bytes")


if __name__ == "__main__":
    run_benchmark(Path(sys.argv[1]))
