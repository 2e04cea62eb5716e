"""Helpers shared by all tests."""

import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from typer.testing import CliRunner

from fvedge.cli.main import app
from fvedge.simulator import Finger, Sensor

REPOSITORY_ROOT = Path(__file__).parents[2]
FVEDGE_EXECUTABLE = Path(sys.executable).with_name("fvedge")

_SENSOR = Sensor()
_get_finger = cache(Finger)


@cache
def render_frame(finger_seed, capture_seed=9):
    """Return a cached synthetic 640x480 frame, of the empty sensor if `finger_seed` is None."""
    if finger_seed is None:
        return _SENSOR.empty(capture_seed)
    return _SENSOR.capture(_get_finger(finger_seed), capture_seed)


def render_enrollment_frames(finger_seed):
    """Return three captures of a finger, none of them the default of `render_frame`."""
    return [render_frame(finger_seed, capture_seed) for capture_seed in range(3)]


def wait_until(predicate, timeout_s=60):
    """Poll `predicate` and return its first true result. The timeout only bounds a failing test."""
    deadline = time.monotonic() + timeout_s
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_s} s"
        time.sleep(0.01)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_fvedge(*arguments, blocked_modules=(), **options):
    """Run a command in a subprocess that cannot import `blocked_modules`. `options` go to `subprocess.run`."""
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules!r})); from fvedge.cli.main import main; main()"
    )
    program = [sys.executable, "-c", code] if blocked_modules else [FVEDGE_EXECUTABLE]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run([*program, *map(str, arguments)], **options)


def invoke_fvedge(*arguments):
    """Run a command in this process, and return Typer's result. Exceptions propagate."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def add_smear(frame, seed, opacity=0.2):
    """Darken `frame` with streaks that depend only on `seed`, as dirt on the cover glass does."""
    noise = np.random.default_rng(seed).standard_normal(frame.shape, np.float32)
    streaks = cv2.GaussianBlur(noise, (0, 0), sigmaX=frame.shape[1] / 20, sigmaY=frame.shape[1] / 90)
    return np.rint(frame * (1 - opacity * np.clip(streaks / streaks.std() / 2, 0, 1))).astype(np.uint8)
