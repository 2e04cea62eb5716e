import itertools
from dataclasses import replace

import pytest

from fvedge.runtime import BrightnessController, ConfigurationError, Recognizer, Watch
from fvedge.simulator import Finger, Sensor
from fvedge.simulator.camera import TRAILING_EMPTY_FRAME_COUNT, SimulatedCamera

SENSOR = Sensor(size=(240, 320))
LAMP_LEVELS = {"level": 0.25, "min_level": 0.01, "max_level": 1}
EXPOSURE_LEVELS = {"level": 100, "min_level": 1, "max_level": 2000}
FINGER_FRAME_COUNT = 18


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    with Recognizer(tmp_path_factory.mktemp("home")) as recognizer:
        recognizer.enroll("ada", [SENSOR.capture(Finger(1), seed) for seed in range(3)])
        yield recognizer


def run_presentation(recognizer, camera, controller, thickness_mm):
    """Return `is_settled` for each frame of the finger, and the decisions."""
    camera.present_finger(Finger(1), FINGER_FRAME_COUNT / 30, thickness_mm)
    settled_flags, decisions = [], []
    for observation in itertools.islice(
        Watch(recognizer).follow(camera), FINGER_FRAME_COUNT + TRAILING_EMPTY_FRAME_COUNT
    ):
        controller.process_observation(observation)
        settled_flags.append(controller.is_settled)
        decisions += [observation.decision] if observation.decision is not None else []
    return settled_flags[:FINGER_FRAME_COUNT], decisions


@pytest.mark.parametrize(("gamma", "thickness_mm"), [(1, 12), (1, 14), (1, 20), (1, 24), (0.6, 12), (0.6, 24)])
def test_exposure_settles_within_five_frames(recognizer, gamma, thickness_mm):
    camera = SimulatedCamera(replace(SENSOR, gamma=gamma), real_time=False)
    controller = BrightnessController(camera.set_exposure, **EXPOSURE_LEVELS)
    settled_flags, decisions = run_presentation(recognizer, camera, controller, thickness_mm)
    assert all(settled_flags[4:])
    assert [decision.person for decision in decisions] == ["ada"]
    assert controller.level == 100


@pytest.mark.parametrize("thickness_mm", [12, 21])
@pytest.mark.parametrize("latency_frames", [0, 3])
def test_lamp_settles_without_overshoot(recognizer, thickness_mm, latency_frames):
    camera, levels = SimulatedCamera(SENSOR, real_time=False, control_latency_frames=latency_frames), []
    controller = BrightnessController(lambda level: (levels.append(level), camera.set_lamp(level)), **LAMP_LEVELS)
    settled_flags, _ = run_presentation(recognizer, camera, controller, thickness_mm)
    assert all(settled_flags[4 * (1 + latency_frames) :])
    assert min(levels) >= 0.25 / 8


def test_level_stays_within_limits(recognizer):
    camera, levels = SimulatedCamera(SENSOR, real_time=False), []
    settled_flags, _ = run_presentation(recognizer, camera, BrightnessController(levels.append, **LAMP_LEVELS), 24)
    assert not any(settled_flags)
    assert levels == [0.25, 1, 0.25]


def test_saturated_empty_sensor_does_not_oscillate(recognizer):
    camera, levels = SimulatedCamera(replace(SENSOR, bright_field=True), real_time=False), []
    camera.set_gain(16)
    controller = BrightnessController(lambda level: (levels.append(level), camera.set_lamp(level)), **LAMP_LEVELS)
    for observation in itertools.islice(Watch(recognizer).follow(camera), 40):
        controller.process_observation(observation)
    assert len(levels) > 1
    assert levels == sorted(levels, reverse=True)


@pytest.mark.parametrize(
    "options", [{"min_level": 0}, {"level": 2}, {"level": float("nan")}, {"target_mean_level": 255}]
)
def test_controller_rejects_invalid_levels(options):
    with pytest.raises(ConfigurationError, match="level"):
        BrightnessController(print, **LAMP_LEVELS | options)
