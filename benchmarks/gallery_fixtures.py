"""Populate a large gallery and a long event log, for the other benchmarks."""

import time
from pathlib import Path

from fvedge.evaluation.benchmark.distractors import add_distractors
from fvedge.runtime import Event, Gallery, Recognizer
from fvedge.runtime.gallery import encode_frame
from fvedge.runtime.utils.progress import track_progress
from fvedge.simulator import Finger, Sensor

SYNTHETIC_FINGER_COUNT = 20
YEAR_S = 365 * 86400
LOGGED_PERSON_COUNT = 4000
DENIAL_INTERVAL = 20


def populate_gallery(home: Path, finger_count: int) -> None:
    """Enroll 20 synthetic fingers in the gallery in `home`, and add distractors up to `finger_count`."""
    sensor = Sensor()
    captures = [
        [sensor.capture(Finger(finger_seed), capture_seed) for capture_seed in range(3)]
        for finger_seed in range(SYNTHETIC_FINGER_COUNT)
    ]
    with Recognizer(home) as recognizer:
        recognizer.enroll_many((f"person {seed}", frames, None) for seed, frames in enumerate(captures))
        templates = [[recognizer.extract(frame) for frame in frames] for frames in captures]
        add_distractors(recognizer.gallery, templates, finger_count, [encode_frame(frame) for frame in captures[0]])


def populate_log(home: Path, event_count: int) -> None:
    """Log `event_count` decisions, evenly spaced over the past year, and configure a retention that keeps them."""
    (home / "fvedge.toml").write_text("[door]\nlog_days = 400\n")
    start_time = time.time() - YEAR_S
    with Gallery(home) as gallery, gallery.log.access_events.database.transaction(write=True):
        for index in track_progress(range(event_count), "Writing the log", "event"):
            timestamp = start_time + YEAR_S * index / event_count
            if index % DENIAL_INTERVAL:
                event = Event("granted", f"person {index % LOGGED_PERSON_COUNT}", "finger 1", "match", time=timestamp)
            else:
                event = Event("denied", time=timestamp)
            gallery.log.record(event)
