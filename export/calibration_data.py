"""Encoder inputs for int8 calibration and for validating an export."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from fvedge.runtime.errors import FvedgeError, InvalidInputError
from fvedge.runtime.extraction import KEYPOINT_POSITIONS, Outline, check_placement, detect_finger, extract_roi
from fvedge.runtime.inference import Model
from fvedge.runtime.sobel import enhance
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress
from fvedge.runtime.video import downscale_frame, is_image_file, read_image
from fvedge.simulator import Finger, Sensor

SYNTHETIC_FINGER_COUNT = 32
CAPTURES_PER_FINGER = 3
FINGERS_PER_SENSOR = 4
MIN_USER_FRAME_COUNT = 16
MAX_USER_FRAME_COUNT = 192


@dataclass(frozen=True, eq=False)
class InputSet:
    """A set of encoder inputs.

    Attributes:
        input_tensors: N tensors, each of shape (1, 2, 64, 128).
        finger_labels: The finger of each tensor, shape (N,), or None if the inputs are unlabeled.
    """

    input_tensors: list[Array]
    finger_labels: Array | None = None


def render_input(sensor: Sensor, finger_seed: int, capture_seed: int) -> tuple[Array, Array]:
    """Render a synthetic capture. The ROI follows the ground-truth edges, so it is independent of the detector.

    Args:
        sensor: The simulated sensor.
        finger_seed: Selects the finger.
        capture_seed: Selects the pose and the noise.

    Returns:
        The downscaled frame, uint8 of shape (height, width), and the encoder input, shape (1, 2, 64, 128).
    """
    capture = sensor.render_capture(Finger(finger_seed), capture_seed)
    columns = (KEYPOINT_POSITIONS * len(capture.usable)).astype(int)
    outline = Outline.fit(sensor.vertical, capture.edges[:, columns], capture.usable[columns].astype(float))
    frame = downscale_frame(capture.frame)
    return frame, enhance(extract_roi(frame, outline))[None]


def render_synthetic_inputs(seed: int) -> InputSet:
    """Render several captures of each of `SYNTHETIC_FINGER_COUNT` fingers, on randomized sensors.

    Args:
        seed: Different seeds give disjoint sets of fingers.

    Returns:
        The labeled inputs.
    """
    finger_seeds = range(seed * SYNTHETIC_FINGER_COUNT, (seed + 1) * SYNTHETIC_FINGER_COUNT)
    sensor_seeds = {finger_seed // FINGERS_PER_SENSOR for finger_seed in finger_seeds}
    sensors = {sensor_seed: Sensor.random(sensor_seed) for sensor_seed in sensor_seeds}
    capture_keys = list(product(finger_seeds, range(CAPTURES_PER_FINGER)))
    input_tensors = []
    for finger_seed, capture_index in track_progress(capture_keys, "Rendering synthetic fingers", "frame"):
        sensor = sensors[finger_seed // FINGERS_PER_SENSOR]
        _, input_tensor = render_input(sensor, finger_seed, finger_seed * CAPTURES_PER_FINGER + capture_index)
        input_tensors.append(input_tensor)
    return InputSet(input_tensors, np.repeat(finger_seeds, CAPTURES_PER_FINGER))


def load_user_inputs(directory: Path, model: Model) -> tuple[InputSet, InputSet]:
    """Load up to `MAX_USER_FRAME_COUNT` frames, skipping those that are unreadable or have no usable finger.

    Args:
        directory: Searched recursively for images.
        model: Provides the finger detector.

    Returns:
        The first half of the inputs, for calibration, and the second half, for validation.

    Raises:
        InvalidInputError: Fewer than `MIN_USER_FRAME_COUNT` frames are usable.
    """
    paths = sorted(filter(is_image_file, directory.rglob("*")))
    stride = max(1, len(paths) // MAX_USER_FRAME_COUNT)
    input_tensors = []
    for path in track_progress(paths[::stride][:MAX_USER_FRAME_COUNT], "Reading frames", "frame"):
        try:
            frame = downscale_frame(read_image(path))
            outline = check_placement(frame, detect_finger(model, frame))
            input_tensors.append(enhance(extract_roi(frame, outline))[None])
        except FvedgeError:
            continue
    if len(input_tensors) < MIN_USER_FRAME_COUNT:
        raise InvalidInputError(
            f"--frames {directory} has {len(input_tensors)} frames with a usable finger;"
            f" expected at least {MIN_USER_FRAME_COUNT}."
        )
    midpoint = len(input_tensors) // 2
    return InputSet(input_tensors[:midpoint]), InputSet(input_tensors[midpoint:])
