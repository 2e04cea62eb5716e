"""Measure FPIR and FNIR on unseen synthetic sensors, and the acceptance of non-finger images by the extractor.

python benchmarks/synthetic_error_rates.py [FINGER_COUNT [SENSOR_SEED ...]]
"""

import sys

from tqdm import tqdm

from fvedge.runtime.errors import UnusableFrameError
from fvedge.runtime.extraction import Extractor
from fvedge.runtime.inference import Model
from fvedge.runtime.matching import DEFAULT_FPIR, Matcher
from fvedge.simulator import JUNK_KINDS, Finger, Sensor, junk

GALLERY_SIZES = (1, 2, 10, 100)
MAX_GALLERIES_PER_SIZE = 20
NON_FINGER_SAMPLE_COUNT = 900


def extract_usable_templates(extractor, frames):
    """Return the templates of the frames that pass the quality checks."""
    templates = []
    for frame in frames:
        try:
            templates.append(extractor.extract(frame))
        except UnusableFrameError:
            continue
    return templates


def generate_finger_templates(extractor, sensor, finger_seeds, capture_count):
    """Yield the usable templates of each synthetic finger."""
    for seed in tqdm(finger_seeds, delay=2, leave=False):
        finger = Finger(seed)
        frames = (sensor.capture(finger, capture_count * seed + index) for index in range(capture_count))
        yield extract_usable_templates(extractor, frames)


def measure_error_rates(extractor, sensor, finger_count):
    """Yield the FPIR and FNIR counts for each gallery size. The last capture of a finger is its mated probe."""
    fingers = generate_finger_templates(extractor, sensor, range(finger_count), 4)
    enrolled = [templates for templates in fingers if len(templates) > 1]
    impostor_seeds = range(finger_count, finger_count + max(100, finger_count // 2))
    impostors = generate_finger_templates(extractor, sensor, impostor_seeds, 1)
    non_mated_probes = [probe for templates in impostors for probe in templates]
    for size in (*(size for size in GALLERY_SIZES if size < len(enrolled)), len(enrolled)):
        false_positives, false_negatives = [], []
        for start in range(0, len(enrolled) - size + 1, size)[:MAX_GALLERIES_PER_SIZE]:
            matcher, keys = Matcher(), range(start, start + size)
            for key in keys:
                matcher.add_finger(key, str(key), enrolled[key][:-1])
            false_positives += [matcher.identify(probe).meets_threshold(DEFAULT_FPIR) for probe in non_mated_probes]
            false_negatives += [not matcher.identify(enrolled[key][-1]).meets_threshold(DEFAULT_FPIR) for key in keys]
        yield (
            f"N={size}: FPIR {sum(false_positives)}/{len(false_positives)}, "
            f"FNIR {sum(false_negatives)}/{len(false_negatives)}"
        )


def main(finger_count=60, *sensor_seeds):
    extractor = Extractor(Model.load(), "cpu")
    for seed in sensor_seeds or range(40):
        rates = measure_error_rates(extractor, Sensor.random(seed), finger_count)
        print(f"sensor {seed}", *rates, sep=" | ", flush=True)
    seeds_per_kind = range(NON_FINGER_SAMPLE_COUNT // len(JUNK_KINDS))
    samples = {
        "empty-sensor frames": (Sensor.random(seed).empty(0) for seed in range(NON_FINGER_SAMPLE_COUNT)),
        "non-finger images": (junk(kind, seed) for seed in seeds_per_kind for kind in JUNK_KINDS),
    }
    for label, frames in samples.items():
        accepted_count = len(extract_usable_templates(extractor, frames))
        print(f"{label} accepted as a finger: {accepted_count}/{NON_FINGER_SAMPLE_COUNT}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
