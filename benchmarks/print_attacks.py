"""Measure how often simulated prints of a dataset's images are accepted.

python benchmarks/print_attacks.py DATASET [FINGER_COUNT]

The first FINGER_COUNT fingers of the test subjects are enrolled from all but their last image, at most three. That last
image is printed with every enhancement, printer and paper, for the fingers in turn.
"""

import itertools
import sys
from collections import Counter

from fvedge.evaluation.datasets import Split, read_dataset
from fvedge.runtime import Reason, Recognizer, read_image
from fvedge.runtime.video import downscale_frame
from fvedge.simulator.print_attack import ENHANCEMENTS, PAPERS, PRINTERS, PrintAttack

PRINTS_PER_CONFIGURATION = 3


def main(dataset_path, finger_count=20):
    dataset = read_dataset(dataset_path)
    test_samples = set(dataset.select_samples(Split.TEST))
    fingers = [samples for samples in dataset.group_by_finger().values() if samples[0] in test_samples]
    frames = [[downscale_frame(read_image(item.path)) for item in samples] for samples in fingers[: int(finger_count)]]
    with Recognizer(backend="cpu") as recognizer:
        recognizer.enroll_many((f"finger {index}", images[:-1][:3], None) for index, images in enumerate(frames))
        seeds = itertools.count()
        for is_on_finger, enhancement in itertools.product((False, True), ENHANCEMENTS):
            reasons = Counter()
            for printer, paper, _ in itertools.product(
                PRINTERS.values(), PAPERS.values(), range(PRINTS_PER_CONFIGURATION)
            ):
                seed = next(seeds)
                stolen_frame, other_frame = frames[seed % len(frames)][-1], frames[(seed + 7) % len(frames)][-1]
                attack = PrintAttack(enhancement, printer, paper)
                frame = attack.capture(stolen_frame, seed, other_frame if is_on_finger else None)
                reasons[recognizer.identify(frame).reason] += 1
            print(
                f"{enhancement}, {'on a finger' if is_on_finger else 'lit directly'}: of {reasons.total()}, "
                f"{reasons[Reason.MATCH]} accepted and {reasons[Reason.PRESENTATION_ATTACK]} rejected by PAD",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
