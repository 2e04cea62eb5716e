"""Measure the latency of `Watch.process_frame` relative to `Recognizer.identify`, on synthetic 640x480 frames.

Usage: python benchmarks/process_frame.py [FINGER_COUNT [PRESENTATION_COUNT]]

The deciding frame also writes its event to disk, which `identify` does not, so that time is reported separately.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from gallery_fixtures import SYNTHETIC_FINGER_COUNT, populate_gallery

from fvedge.runtime import Recognizer, Watch
from fvedge.simulator import Finger, Sensor

T = TypeVar("T")

FRAME_RATE = 30
EMPTY_FRAME_COUNT, FINGER_FRAME_COUNT = 30, 6  # in each presentation
REMOVAL_FRAME_COUNT = 4  # the first empty frames, which end the previous presentation
# The displacement in pixels between the first two frames of a finger. The detector is skipped if there is none.
CASES = (("deciding frame, resting finger", 0), ("deciding frame, settling finger", 4))


def measure_call(function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Return the result of a call, and its duration in milliseconds."""
    start_time = time.perf_counter()
    return function(*arguments), 1000 * (time.perf_counter() - start_time)


def measure_latencies(recognizer: Recognizer, presentation_count: int) -> dict[str, list[float]]:
    """Return the samples of each case in milliseconds. The cases are interleaved, so that drift affects all alike."""
    samples: dict[str, list[float]] = defaultdict(list)
    sensor, rng, log = Sensor(), np.random.default_rng(0), recognizer.gallery.log
    record_event = log.record
    log.record = lambda event: samples["log write"].append(measure_call(record_event, event)[1])
    empty_frame, timestamp = sensor.empty(0), 0.0
    with Watch(recognizer) as watch:
        for index in range(presentation_count):
            finger_frame = sensor.capture(Finger(index % SYNTHETIC_FINGER_COUNT), 100 + index)
            case, shift_px = CASES[index % len(CASES)]
            finger_scenes = [np.roll(finger_frame, shift_px, axis=0)] + [finger_frame] * (FINGER_FRAME_COUNT - 1)
            scenes = [empty_frame] * EMPTY_FRAME_COUNT + finger_scenes
            frames = [cv2.add(scene, rng.integers(0, 6, scene.shape, np.uint8)) for scene in scenes]
            for frame_index, frame in enumerate(frames):
                timestamp += 1 / FRAME_RATE
                observation, duration_ms = measure_call(watch.process_frame, frame, timestamp)
                if observation.decision:
                    samples[case].append(duration_ms)
                    samples[f"{case}, without the log write"].append(duration_ms - samples["log write"][-1])
                elif REMOVAL_FRAME_COUNT <= frame_index < EMPTY_FRAME_COUNT:
                    samples["empty sensor"].append(duration_ms)
            recognizer.identify(frames[-2])  # the deciding frame also follows one with a finger
            samples["identify"].append(measure_call(recognizer.identify, frames[-1])[1])
    return samples


def run_benchmark(finger_count: int = 4000, presentation_count: int = 200) -> None:
    """Print the latency of each case."""
    with tempfile.TemporaryDirectory() as directory:
        populate_gallery(Path(directory), finger_count)
        with Recognizer(directory) as recognizer:
            samples = measure_latencies(recognizer, presentation_count)
    for name, durations_ms in sorted(samples.items()):
        median_ms = np.median(durations_ms)
        ratio = median_ms / np.median(samples["identify"])
        print(f"{name}: p50 {median_ms:.3f} ms, {ratio:.2f} of identify ({len(durations_ms)} samples)")


if __name__ == "__main__":
    run_benchmark(*map(int, sys.argv[1:]))
