import json
import os
import queue
import subprocess
import threading
import time
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pytest
from helpers import FVEDGE_EXECUTABLE, render_enrollment_frames

from fvedge.runtime import Event, Recognizer
from fvedge.service.outputs import Message
from fvedge.simulator.camera import SimulatedCamera, SimulatedStream


class FakeGpioChip:
    """Reads the writes that fake_gpio/sitecustomize.py records at `path`."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def read_writes(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def read_levels(self):
        """Return the sequence of electrical levels, without consecutive duplicates."""
        return [level for level, _ in groupby(write["level"] for write in self.read_writes())]


class ServiceProcess(subprocess.Popen):
    """A `fvedge serve` subprocess."""

    def __init__(self, arguments):
        super().__init__([FVEDGE_EXECUTABLE, "serve", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self._event_lines = queue.Queue()
        threading.Thread(target=self._read_stdout, daemon=True).start()

    def wait_for_startup(self):
        stderr_output = b""
        while b"Service started" not in stderr_output:
            stderr_output += (line := self.stderr.readline())
            assert line, stderr_output

    def read_event(self):
        return json.loads(self._event_lines.get(timeout=60))

    def _read_stdout(self):
        for line in self.stdout:
            self._event_lines.put(line)


@pytest.fixture
def make_grant():
    def create_message(card=None, lifetime_s=5):
        return Message(Event("granted", "ada"), card, time.monotonic() + lifetime_s)

    return create_message


@pytest.fixture
def home(tmp_path):
    """A data directory in which Finger(1) is enrolled as ada, with card 1001."""
    with Recognizer(tmp_path / "home") as recognizer:
        recognizer.enroll("ada", render_enrollment_frames(1))
        recognizer.gallery.update("ada", card=1001)
    return tmp_path / "home"


@pytest.fixture
def gpio_chip(tmp_path, monkeypatch):
    """A fake GPIO chip for subprocesses."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "fake_gpio"), prepend=os.pathsep)
    return FakeGpioChip(tmp_path / "gpiochip")


@pytest.fixture
def stream():
    """A simulated camera, served as an MJPEG stream on loopback."""
    with closing(SimulatedStream(SimulatedCamera())) as stream:
        yield stream


@pytest.fixture
def start_service():
    """A function that starts a `ServiceProcess` with the given arguments, and waits for its startup."""
    processes = []

    def start_process(*arguments):
        processes.append(process := ServiceProcess(arguments))
        process.wait_for_startup()
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
