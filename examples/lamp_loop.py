"""A frame callback that controls the lamp, so that thin and thick fingers are equally bright.

Usage: python lamp_loop.py

It runs on the simulated camera. On a device, register `handle_frame` with the camera's API, and replace
`camera.set_lamp` with a function that sets the lamp's duty cycle.
"""

import numpy as np

from fvedge.runtime import BrightnessController, Recognizer, Watch
from fvedge.simulator import Finger
from fvedge.simulator.camera import SimulatedCamera


def handle_frame(frame: np.ndarray | None, timestamp: float) -> None:
    """Process one frame, and adjust the lamp for the next one."""
    observation = watch.process_frame(frame, timestamp)
    controller.process_observation(observation)
    if observation.outline and observation.quality:
        print(f"  lamp {controller.level:.2f}, mean level {observation.quality.mean_level:.0f}")
    if (decision := observation.decision) is not None:
        print(f"Unlock for {decision.person}." if decision else decision.reason.advice)


finger = Finger(1)
with Recognizer() as recognizer, SimulatedCamera(real_time=False) as camera, Watch(recognizer) as watch:
    recognizer.enroll("ada", [camera.sensor.capture(finger, seed) for seed in range(3)])
    controller = BrightnessController(camera.set_lamp, level=0.25, min_level=0.01, max_level=1.0)
    ticks = camera.ticks()
    for thickness_mm in (12, 21):
        print(f"A finger of {thickness_mm} mm:")
        camera.present_finger(finger, duration_s=0.4, thickness_mm=thickness_mm)
        while not camera.is_empty:
            tick = next(ticks)
            handle_frame(tick.frame, tick.time)
