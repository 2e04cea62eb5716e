import os
import subprocess
import sys

import cv2
import pytest
from helpers import invoke_fvedge

from fvedge.simulator import Finger, Sensor


@pytest.fixture(scope="session")
def client_directories(tmp_path_factory):
    """Two datasets from different synthetic sensors: subjects 1 to 10, one finger each, three captures per finger."""
    root = tmp_path_factory.mktemp("clients")
    sensors = {"north": Sensor(size=(240, 320)), "south": Sensor(seed=1, size=(240, 320), vertical=True)}
    for client_index, (name, sensor) in enumerate(sensors.items()):
        for subject in range(1, 11):
            directory, finger_seed = root / name / str(subject) / "index", 100 * client_index + subject
            directory.mkdir(parents=True)
            for capture in range(1, 4):
                frame = sensor.capture(Finger(finger_seed), 10 * finger_seed + capture)
                cv2.imwrite(str(directory / f"{capture}.png"), frame)
    return root / "north", root / "south"


@pytest.fixture
def start_fvedge():
    """Return a function that starts a single-threaded `fvedge` subprocess, which is killed when the test ends."""
    processes = []

    def start_process(*arguments):
        command = [sys.executable, "-c", "from fvedge.cli.main import main; main()", *map(str, arguments)]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def parse_settings(monkeypatch):
    """Return a function that runs a command until it creates the initial networks, and returns their arguments."""
    calls = []

    def record_and_exit(settings, checkpoint_path):
        calls.append((settings, checkpoint_path))
        raise SystemExit(0)

    def parse_arguments(*arguments):
        invoke_fvedge(*arguments)
        return calls.pop()

    monkeypatch.setattr("fvedge.training.fedpsfv.create_initial_networks", record_and_exit)
    return parse_arguments


@pytest.fixture(
    params=[
        ("", {}),
        ("--rounds=3", {"round_count": 3}),
        ("--seed=5", {"seed": 5}),
        ("--learning-rate=0.01", {"learning_rate": 0.01}),
        ("--encoder=convnext-tiny", {"backbone": "convnext-tiny"}),
        ("--no-vein-map", {"use_vein_map": False}),
        ("--from=imagenet", {"from_imagenet": True, "backbone": "mobilenetv3"}),
        ("--no-share-prototypes", {"share_prototypes": False}),
        ("--no-edge-margin", {"use_edge_margin": False}),
    ],
    ids=lambda case: case[0] or "defaults",
)
def settings_case(request):
    """Command-line options, and the fields of `Settings` that they must change."""
    options, fields = request.param
    return options.split(), fields
