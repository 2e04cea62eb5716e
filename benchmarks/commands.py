"""Measure the duration of each CLI command and library call. Requires GNU time.

Usage: python benchmarks/commands.py [SCALE [FILTER ...]]

Scale 1 is a gallery of 4,000 fingers with 100,000 events, a dataset of 100 synthetic fingers with 4 captures each, and
10 fingerprints. With filters, only the commands that contain one of them run. console.py measures the HTTP routes.
`identify` runs twice, because the first run updates the startup cache after the removals by the library calls.
"""

import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import cv2
from gallery_fixtures import populate_gallery, populate_log

from fvedge.runtime import Gallery, Recognizer
from fvedge.runtime.utils.progress import track_progress
from fvedge.simulator import Finger, Fingerprint, Sensor

COMMANDS = """\
--help
doctor
export
export --precision fp16 --out fp16
identify probe.png
identify probe.png
enroll ada data/1/1/1.png data/1/1/2.png data/1/1/3.png
verify ada data/1/1/4.png
inspect probe.png
gallery list
gallery set ada --card 1
gallery remove ada
gallery log --limit 10
gallery log
gallery check
gallery backup gallery.backup
gallery restore gallery.backup --home restored
gallery import gallery.backup --home restored
gallery use-model fp16
enroll --from data --home bulk
evaluate data
train data --rounds 1 --out trained
export trained --out adapted
share prints/* --to outbox --subject ada --epsilon 0.05
ledger list
audit prints --sample 2""".splitlines()
HOME = Path("home")


def write_input_images(scale: int) -> None:
    """Write the vein dataset, the fingerprints and a probe image to the working directory."""
    sensor = Sensor(size=(240, 320))
    for subject in track_progress(range(1, 25 * scale + 1), "Rendering", "subject"):
        frames = [sensor.capture(Finger(1000 + subject), 4 * subject + index) for index in range(4)]
        # Rendering is slow, so mirror images serve as three more fingers.
        for finger_index, (row_step, column_step) in enumerate([(1, 1), (1, -1), (-1, 1), (-1, -1)], 1):
            finger_directory = Path(f"data/{subject}/{finger_index}")
            finger_directory.mkdir(parents=True)
            for capture_index, frame in enumerate(frames, 1):
                cv2.imwrite(str(finger_directory / f"{capture_index}.png"), frame[::row_step, ::column_step])
    Path("prints").mkdir()
    for index in range(10 * scale):
        cv2.imwrite(f"prints/{index // 2 + 1}_{index % 2 + 1}.png", Fingerprint(index // 2).capture(index))
    cv2.imwrite("probe.png", Sensor().capture(Finger(1), 9))


def measure_command(command: str) -> None:
    """Run a command on a pseudo-terminal, and print its duration, peak memory and longest gap in stderr output.

    A long gap indicates a missing progress bar.
    """
    master_fd, terminal_fd = pty.openpty()
    executable = Path(sys.executable).with_name("fvedge")
    environment = os.environ | {
        "FVEDGE_HOME": str(HOME),
        "FVEDGE_PASSPHRASE": "a benchmark",
        "XDG_CACHE_HOME": str(Path.cwd()),
    }
    timestamps = [time.perf_counter()]
    script = f"stty cols 100 rows 30; command time -o memory -f %M {executable} {command} >output"
    with subprocess.Popen(script, shell=True, stdin=terminal_fd, stderr=terminal_fd, env=environment) as process:
        os.close(terminal_fd)
        with suppress(OSError):  # Reading raises EIO when the process closes the terminal.
            while os.read(master_fd, 1 << 16):
                timestamps.append(time.perf_counter())
    timestamps.append(time.perf_counter())
    os.close(master_fd)
    max_gap_s = max(later - earlier for earlier, later in pairwise(timestamps))
    peak_memory_mb = int(Path("memory").read_text().split()[-1]) * 1024 / 1e6
    summary = f"{timestamps[-1] - timestamps[0]:8.2f} s {peak_memory_mb:6.0f} MB, max output gap {max_gap_s:5.1f} s"
    print(f"{summary}, exit {process.returncode}: {command}", flush=True)


def measure_call(label: str, function: Callable[[int], object], iteration_count: int = 9) -> None:
    """Call `function` with each iteration index, and print the median and maximum duration."""
    durations_ms = []
    for index in range(iteration_count):
        start_time = time.perf_counter()
        function(index)
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    median_ms = statistics.median(durations_ms)
    print(f"{median_ms:8.1f} ms, max of {iteration_count} {max(durations_ms):.1f}: {label}", flush=True)


def measure_library_calls() -> None:
    """Measure the main `Recognizer` and `Gallery` methods on the gallery in `HOME`."""
    probe = cv2.imread("probe.png")
    enrollment_frames = [
        [Sensor().capture(Finger(500 + index), capture_seed) for capture_seed in range(3)] for index in range(9)
    ]
    measure_call("Recognizer()", lambda _: Recognizer(HOME).close(), 3)
    with Recognizer(HOME) as recognizer, Gallery(HOME) as other_connection:
        measure_call("identify", lambda _: recognizer.identify(probe), 99)
        measure_call("verify", lambda _: recognizer.verify("person 1", probe), 99)
        measure_call("enroll", lambda index: recognizer.enroll(f"new {index}", enrollment_frames[index]))
        measure_call("remove", lambda index: recognizer.remove(f"new {index}"))
        measure_call("gallery.people", lambda _: recognizer.gallery.people("son 39"))
        measure_call(
            "remove on another connection, then identify",
            lambda index: (other_connection.remove(f"person {30 + index}"), recognizer.identify(probe)),
        )


def run_benchmark(scale: int, command_filters: list[str]) -> None:
    """Generate the inputs in the working directory, and measure the library calls and the selected commands."""
    write_input_images(scale)
    populate_gallery(HOME, 4000 * scale)
    populate_log(HOME, 100_000 * scale)
    measure_library_calls()
    for command in COMMANDS:
        if not command_filters or any(substring in command for substring in command_filters):
            measure_command(command)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        run_benchmark(int(sys.argv[1]) if sys.argv[1:] else 1, sys.argv[2:])
