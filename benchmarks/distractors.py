"""Measure the second-session FNIR of FV-USM in a gallery that distractors enlarge to about 1,600 fingers.

python benchmarks/distractors.py DATA_DIRECTORY [--model FILE]

DATA_DIRECTORY contains usm-sessions (subjects 1 to 30, both sessions) and usm-roi (PERSON/FINGER/IMAGE). Each usm-roi
finger of the other subjects is enrolled as it is and in its three mirror images.
"""

import argparse
import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fvedge.evaluation.acquisition import acquire_samples
from fvedge.evaluation.datasets import read_dataset
from fvedge.evaluation.identification import ENROLLMENT_CAPTURE_COUNT, OpenSetEvaluator, compute_attempt_rate
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.inference import Model
from fvedge.runtime.matching import DEFAULT_FPIR

LARGE_GALLERY_SIZE = 4000
MIRROR_AXES = ((), (0,), (1,), (0, 1))


def acquire_distractors(extractor, dataset, excluded_subjects, subject_count, first_index):
    """Return the distractors' enrollment captures, with subject and finger indices from `first_index`."""
    subjects = [subject for subject in dataset.subjects if int(subject) not in excluded_subjects][:subject_count]
    samples = [
        sample
        for sample in dataset.samples
        # The evaluator reserves a finger's last capture as a probe.
        if sample.subject in subjects and sample.capture_number <= ENROLLMENT_CAPTURE_COUNT + 1
    ]
    captures = []
    for mirror_index, axes in enumerate(MIRROR_AXES):
        offset = first_index + mirror_index * len(dataset.samples)
        captures += (
            replace(capture, subject_index=capture.subject_index + offset, finger_index=capture.finger_index + offset)
            for capture in acquire_samples(extractor, dataset, samples, transform=partial(np.flip, axis=axes))
        )
    return captures


def print_mated_rates(label, attempts):
    large_gallery_threshold = math.log10(LARGE_GALLERY_SIZE / DEFAULT_FPIR)
    predicates = {
        "FNIR at the gallery's threshold": lambda attempt: not (attempt.is_accepted and attempt.is_correct_subject),
        f"FNIR at the threshold for {LARGE_GALLERY_SIZE:,} fingers": lambda attempt: (
            not (attempt.is_accepted and attempt.is_correct_subject and attempt.score >= large_gallery_threshold)
        ),
        "no rank-1 candidate of the subject": lambda attempt: not attempt.is_correct_subject,
        "rejected by PAD": lambda attempt: attempt.is_matched and not attempt.is_accepted,
    }
    for name, predicate in predicates.items():
        print(f"{label}, {name}: {compute_attempt_rate(attempts, predicate)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--model", type=Path, help="an exported model; default: the bundled one")
    parser.add_argument("--distractor-subjects", type=int, help="use only this many, for a quick check")
    arguments = parser.parse_args()
    dataset, distractor_dataset = (
        read_dataset(arguments.data_directory / name) for name in ("usm-sessions", "usm-roi")
    )
    model = Model.load(arguments.model)
    with closing(Extractor(model, "cpu")) as extractor:
        captures = acquire_samples(extractor, dataset, dataset.samples)
        distractors = acquire_distractors(
            extractor, distractor_dataset, set(map(int, dataset.subjects)), arguments.distractor_subjects, len(captures)
        )
    with closing(OpenSetEvaluator(model, "cpu", DEFAULT_FPIR, captures + distractors, "distractors")) as evaluator:
        print(f"{len(evaluator.enrolled_fingers):,} of {len(evaluator.captures_by_finger):,} fingers enrolled")
        finger_indices = sorted({capture.finger_index for capture in captures})
        attempts = evaluator.search_probes(evaluator.get_mated_probes(finger_indices))
        for label, is_cross_session in (("same session", False), ("second session", True)):
            print_mated_rates(label, [attempt for attempt in attempts if attempt.is_cross_session == is_cross_session])
        attempts = evaluator.search_probes((capture for capture in captures if capture.probe), exclude_subject=True)
        print(f"FPIR: {compute_attempt_rate(attempts, lambda attempt: attempt.is_accepted)}")


if __name__ == "__main__":
    main()
