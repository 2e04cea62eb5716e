"""Soak test: send frames through `fvedge serve`, and sample its memory, thread count and open file descriptors.

Usage: python benchmarks/door_endurance.py [FRAME_COUNT]

The default is 1,000,000 synthetic 320x240 frames, sent as MJPEG through a named pipe. There is one presentation in
every 40 frames, alternating between enrolled subjects and impostors.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cv2
from tqdm import trange

from fvedge.runtime import Recognizer
from fvedge.simulator import Finger, Sensor

SUBJECT_COUNT = 20
IMPOSTOR_SEED_OFFSET = 1000
FRAMES_PER_PRESENTATION = 40
SAMPLE_COUNT = 10
SENSOR = Sensor(size=(240, 320))


def encode_presentation(finger_seed: int) -> bytes:
    """Return `FRAMES_PER_PRESENTATION` JPEG frames: the finger in the first half, the empty sensor in the second."""
    frames = (SENSOR.capture(Finger(finger_seed), 9), SENSOR.empty(0))
    return b"".join(cv2.imencode(".jpg", frame)[1].tobytes() * (FRAMES_PER_PRESENTATION // 2) for frame in frames)


def format_resource_usage(pid: int) -> str:
    """Return the resident memory, thread count and file descriptor count of a process."""
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    descriptor_count = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return f"{int(status['VmRSS']) / 1024:.1f} MB, {status['Threads']} threads, {descriptor_count} file descriptors"


def run_benchmark(frame_count: int, work_directory: Path) -> None:
    """Print `SAMPLE_COUNT` resource samples, and then the number of events of each type."""
    home = work_directory / "home"
    events_path = work_directory / "events.jsonl"
    pipe_path = work_directory / "video.mjpeg"
    with Recognizer(home) as recognizer:
        for finger_seed in range(SUBJECT_COUNT):
            frames = [SENSOR.capture(Finger(finger_seed), capture_seed) for capture_seed in range(3)]
            recognizer.enroll(f"person {finger_seed}", frames)
    presentations = [
        encode_presentation(finger_seed + offset)
        for finger_seed in range(SUBJECT_COUNT)
        for offset in (0, IMPOSTOR_SEED_OFFSET)
    ]
    os.mkfifo(pipe_path)
    command = [Path(sys.executable).with_name("fvedge"), "serve", "--camera", pipe_path, "--home", home, "--port", "0"]
    presentation_count = frame_count // FRAMES_PER_PRESENTATION
    with (
        events_path.open("w") as events_file,
        subprocess.Popen(command, stdout=events_file) as service,
        pipe_path.open("wb") as pipe,
    ):
        for index in trange(1, presentation_count + 1, unit=" presentations", delay=2, mininterval=10):
            pipe.write(presentations[index % len(presentations)])
            if index % (presentation_count // SAMPLE_COUNT) == 0:
                print(f"{index * FRAMES_PER_PRESENTATION:>9,} frames: {format_resource_usage(service.pid)}", flush=True)
    event_counts = Counter(json.loads(line)["event"] for line in events_path.read_text().splitlines())
    print(f"{presentation_count:,} presentations: {dict(event_counts)}; exit status {service.returncode}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, Path(temporary_directory))
