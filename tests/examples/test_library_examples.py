import ast
import os
import subprocess
import sys
from contextlib import closing

import cv2
import pytest
from helpers import REPOSITORY_ROOT, render_enrollment_frames, render_frame
from scripted_frames import ADA, BOB, add_noise, render_presentation

import fvedge.runtime
from fvedge.runtime import Gallery, Reason, Recognizer
from fvedge.simulator import Finger
from fvedge.simulator.camera import SimulatedCamera, SimulatedStream

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples"
ADA_CARD = 4711


@pytest.fixture
def home(tmp_path):
    with Recognizer(tmp_path / "home") as recognizer:
        recognizer.enroll("ada", render_enrollment_frames(ADA))
        recognizer.enroll("bob", render_enrollment_frames(BOB))
        recognizer.gallery.update("ada", card=ADA_CARD)
    return tmp_path / "home"


def run_example(file_name, *arguments):
    command = [sys.executable, EXAMPLE_DIRECTORY / file_name, *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)


def write_frames(directory, frames):
    directory.mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(str(directory / f"{index:03}.bmp"), frame)
    return directory


def write_recording(directory, *finger_seeds):
    path = directory.with_suffix(".avi")
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (640, 480), False)
    for capture_seed, finger_seed in enumerate(finger_seeds, 10):
        for frame in add_noise([render_frame(None), *render_presentation(finger_seed, capture_seed, frame_count=3)]):
            writer.write(frame)
    writer.release()
    return path


def test_card_and_finger_accepts_only_card_holder(home):
    with closing(SimulatedStream(SimulatedCamera())) as stream:
        command = [sys.executable, EXAMPLE_DIRECTORY / "card_and_finger.py", home, stream.url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            outputs = []
            try:
                for finger_seed in (BOB, ADA):
                    print(ADA_CARD, file=process.stdin, flush=True)
                    assert process.stdout.readline() == "Place your finger.\n"
                    stream.camera.present_finger(Finger(finger_seed))
                    outputs.append(process.stdout.readline().strip())
            finally:
                process.kill()
    assert outputs == [Reason.UNKNOWN.advice, "Unlock for ada."]


def test_match_on_card_accepts_only_holder_of_authentic_card(tmp_path):
    key_path, card_path = tmp_path / "site.key", tmp_path / "ada.card"
    key_path.write_bytes(os.urandom(32))
    image_paths = write_frames(tmp_path / "images", render_enrollment_frames(ADA)).iterdir()
    assert run_example("match_on_card.py", "issue", key_path, card_path, *image_paths).returncode == 0
    assert card_path.stat().st_size < 7800
    arguments = ("match_on_card.py", "verify", key_path, card_path)
    ada_recording = write_recording(tmp_path / "ada", ADA)
    assert run_example(*arguments, ada_recording).stdout == "Unlock for ada.\n"
    assert run_example(*arguments, write_recording(tmp_path / "bob", BOB)).stdout.strip() == Reason.UNKNOWN.advice
    key_path.write_bytes(os.urandom(32))
    assert "another site" in run_example(*arguments, ada_recording).stderr


def test_two_readers_log_own_decisions(home, tmp_path):
    recordings = write_recording(tmp_path / "entry", ADA, ADA), write_recording(tmp_path / "exit", BOB)
    lines = run_example("two_readers.py", home, *recordings).stdout.splitlines()
    assert sorted(lines) == ["entry: ada", "entry: not_authorized", "exit: bob"]
    with Gallery(home) as gallery:
        entries = sorted((event.reader, event.event, event.person) for event in gallery.log.events(3))
    assert entries == [("entry", "denied", "ada"), ("entry", "granted", "ada"), ("exit", "granted", "bob")]


def test_lamp_loop_accepts_thin_and_thick_finger():
    _, *presentations = run_example("lamp_loop.py").stdout.split("A finger of")
    assert [presentation.count("Unlock for ada.") for presentation in presentations] == [1, 1]
    thin_level, thick_level = (float(presentation.split()[-1]) for presentation in presentations)
    assert thin_level == pytest.approx(thick_level, rel=0.3)


@pytest.mark.parametrize("name", ["card_and_finger", "match_on_card", "two_readers", "lamp_loop", "embedded_door"])
def test_example_imports_only_public_names(name):
    for node in ast.walk(ast.parse((EXAMPLE_DIRECTORY / f"{name}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fvedge.runtime"):
            assert node.module == "fvedge.runtime"
            assert {alias.name for alias in node.names} <= set(fvedge.runtime.__all__)
