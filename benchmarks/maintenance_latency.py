"""Measure how much pruning the log and writing a backup delay a decision (identify plus its log write).

Each task runs once in a thread of the deciding process, and once in another process. The added latency is the slowest
decision during the task minus the median decision without one. The "idle" row shows the machine's own jitter.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from fvedge.evaluation.benchmark.distractors import add_distractors
from fvedge.runtime import Event, Gallery, Recognizer
from fvedge.runtime.gallery import encode_frame
from fvedge.runtime.utils.arrays import Array
from fvedge.simulator import Finger, Sensor

TARGET_MS = 20
DECISION_INTERVAL_S = 0.1
DISTINCT_EVENT_COUNT = 10_000
RETENTION_DAYS = 90
DAY_S = 86400


def add_people(recognizer: Recognizer, person_count: int) -> Array:
    """Enroll one finger and add distractors, each with one stored frame. Return a probe of the finger."""
    sensor, finger = Sensor(), Finger(0)
    probe, *frames = (sensor.capture(finger, capture_seed) for capture_seed in range(4))
    recognizer.enroll("person 0", frames)
    templates = [recognizer.extract(frame) for frame in frames]
    add_distractors(recognizer.gallery, [templates], person_count, [encode_frame(frames[0])])
    return probe


def add_expired_events(gallery: Gallery, event_count: int) -> None:
    """Log expired events. Most are copies of a row, which SQLite inserts faster than they can be encrypted."""
    database, expiry_time = gallery.log.access_events.database, time.time() - (RETENTION_DAYS + 1) * DAY_S
    distinct_count = min(event_count, DISTINCT_EVENT_COUNT)
    with database.transaction(write=True):
        for index in range(distinct_count):
            gallery.log.record(Event("granted", f"person {index}", "finger 1", "match", time=expiry_time - index))
        database.execute(
            """WITH RECURSIVE copies (number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM copies WHERE number < ?)
               INSERT INTO events SELECT time, randomblob(16), sealed FROM events CROSS JOIN copies
               WHERE time <= ? AND number > 1""",
            event_count // distinct_count,
            expiry_time,
        )
    database.truncate_wal()


def prune_log(gallery: Gallery) -> None:
    """Delete the expired events."""
    gallery.log.retention_days = RETENTION_DAYS
    gallery.log.prune()


def write_backup(gallery: Gallery) -> None:
    """Write a backup to the gallery's own disk."""
    gallery.backup(f"{gallery.home}.backup", "benchmark passphrase")


def run_task(task: Callable[[Gallery], None], home: Path) -> None:
    """Open the gallery and run `task`, as a command would."""
    with Gallery(home) as gallery:
        task(gallery)


def measure_decisions(
    recognizer: Recognizer, probe: Array, worker: threading.Thread | multiprocessing.process.BaseProcess
) -> list[float]:
    """Start `worker`, and return the latency in milliseconds of each decision until it ends."""
    latencies_ms: list[float] = []
    worker.start()
    while worker.is_alive() or not latencies_ms:
        # Measure from the due time, because the wait for the GIL after the sleep also delays a decision.
        due_time = time.perf_counter() + DECISION_INTERVAL_S
        time.sleep(DECISION_INTERVAL_S)
        decision = recognizer.identify(probe)
        recognizer.gallery.log.record(Event.of(decision))
        latencies_ms.append(1000 * (time.perf_counter() - due_time))
    if getattr(worker, "exitcode", 0):
        raise SystemExit("The task failed.")
    return latencies_ms


def print_row(title: str, latencies_ms: list[float], baseline_ms: float) -> None:
    """Print one row of the Markdown table."""
    median_ms, maximum_ms = statistics.median(latencies_ms), max(latencies_ms)
    added_ms = maximum_ms - baseline_ms
    print(f"| {title} | {len(latencies_ms)} | {median_ms:.1f} | {maximum_ms:.1f} | {added_ms:.1f} |", flush=True)


def main() -> None:
    """Run the benchmark in a temporary directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=40_000)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--idle-seconds", type=float, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Recognizer(home := Path(directory, "home")) as recognizer:
        start_time = time.monotonic()
        probe = add_people(recognizer, arguments.people)
        add_expired_events(recognizer.gallery, arguments.events)
        recognizer.identify(probe)
        print(f"Setup took {time.monotonic() - start_time:.0f} s. The target is {TARGET_MS} ms of added latency.\n")
        print("| Task | Decisions | Median (ms) | Maximum (ms) | Added (ms) |\n|---|---|---|---|---|")
        idle_ms = measure_decisions(recognizer, probe, threading.Timer(arguments.idle_seconds, lambda: None))
        print_row("idle", idle_ms, baseline_ms := statistics.median(idle_ms))
        for title, task in (("backup", write_backup), ("prune", prune_log)):
            thread = threading.Thread(target=task, args=(recognizer.gallery,))
            print_row(f"{title}, same process", measure_decisions(recognizer, probe, thread), baseline_ms)
            if task is prune_log:
                add_expired_events(recognizer.gallery, arguments.events)
            process = multiprocessing.get_context("spawn").Process(target=run_task, args=(task, home))
            print_row(f"{title}, other process", measure_decisions(recognizer, probe, process), baseline_ms)


if __name__ == "__main__":
    main()
