"""Measure FPIR and FNIR on a real dataset, with synthetic scratches, smears or dust added to the frames.

python benchmarks/sensor_patterns.py DATASET [TRIAL_COUNT]

Each trial has a new pattern and a gallery of 1, 5 or 20 fingers, of which the last one, or all, are enrolled with the
pattern. Every probe has the pattern. Impostors are other subjects.
"""

import sys
from collections import Counter, defaultdict
from contextlib import suppress

import cv2
import numpy as np

from fvedge.evaluation.datasets import read_dataset
from fvedge.runtime import FvedgeError, Recognizer, read_image

GALLERY_SIZES = (1, 5, 20)
OPACITIES = (0.1, 0.2, 0.3, 0.5)
IMPOSTOR_COUNT = 60


def render_scratches(rng, shape, scale):
    lines = np.zeros(shape, np.uint8)
    for _ in range(rng.integers(2, 9)):
        start, end = (rng.random((2, 2)) * shape[::-1]).astype(int).tolist()
        cv2.line(lines, start, end, 255, max(1, round(scale * rng.uniform(2, 7))), cv2.LINE_AA)
    return cv2.GaussianBlur(lines / np.float32(255), (0, 0), max(0.5, scale * rng.uniform(0.5, 3)))


def render_smear(rng, shape, scale):
    sigmas = (scale * rng.uniform(6, 30), scale * rng.uniform(2, 10))[:: 1 if shape[1] > shape[0] else -1]
    noise = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (0, 0), sigmaX=sigmas[0], sigmaY=sigmas[1])
    return np.clip(noise / noise.std() / 2, 0, 1)


def render_dust(rng, shape, scale):
    noise = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (0, 0), scale * rng.uniform(2, 8))
    return np.clip(noise / noise.std() - 1.5, 0, 1)


def run_trial(rng, fingers, render_pattern, opacity, recognizer):
    """Return the counts of one trial. `fingers` is a list of (subject, image paths)."""
    shape = read_image(fingers[0][1][0]).shape[:2]
    transmittance = 1 - opacity * render_pattern(rng, shape, (shape[0] * shape[1] / (640 * 480)) ** 0.5)

    def read_frame(path, has_pattern=True):
        frame = read_image(path)
        return np.rint(frame * cv2.resize(transmittance, frame.shape[::-1])).astype(np.uint8) if has_pattern else frame

    shuffled = [fingers[index] for index in rng.permutation(len(fingers))]
    enrolled, all_have_pattern = shuffled[: rng.choice(GALLERY_SIZES)], rng.random() < 0.3
    for index, (_, paths) in enumerate(enrolled):
        has_pattern = all_have_pattern or index == len(enrolled) - 1
        with suppress(FvedgeError):
            recognizer.enroll(str(index), [read_frame(path, has_pattern) for path in paths[: min(3, len(paths) - 1)]])
    subjects = {subject for subject, _ in enrolled}
    impostors = [paths[-1] for subject, paths in shuffled if subject not in subjects][:IMPOSTOR_COUNT]
    counts = Counter(non_mated=len(impostors), mated=len(enrolled))
    counts["false_accepts"] = sum(recognizer.identify(read_frame(path)).accepted for path in impostors)
    for index, (_, paths) in enumerate(enrolled):
        person = recognizer.identify(read_frame(paths[-1])).person
        counts["false_rejects"] += person != str(index)
        counts["false_accepts"] += person not in (None, str(index))
    return counts


def main(dataset_path, trial_count="60"):
    samples_by_finger = read_dataset(dataset_path).group_by_finger()
    fingers = [(key[0], [sample.path for sample in samples]) for key, samples in samples_by_finger.items()]
    fingers = [finger for finger in fingers if len(finger[1]) > 1]
    rng, totals = np.random.default_rng(1), defaultdict(Counter)
    for trial in range(int(trial_count)):
        render_pattern, opacity = (render_scratches, render_smear, render_dust)[trial % 3], OPACITIES[trial % 4]
        with Recognizer() as recognizer:
            totals[opacity].update(run_trial(rng, fingers, render_pattern, opacity, recognizer))
    for opacity, counts in totals.items():
        print(
            f"opacity {opacity:.0%}: FPIR {counts['false_accepts']} of {counts['non_mated']}; "
            f"FNIR, with failures to enroll, {counts['false_rejects']} of {counts['mated']}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
