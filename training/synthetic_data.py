"""Training examples from synthetic frames, preprocessed by the runtime's own code."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from fvedge.runtime.extraction import KEYPOINT_COUNT, Outline, extract_roi, make_thumbnail
from fvedge.runtime.sobel import enhance
from fvedge.runtime.utils.arrays import Array
from fvedge.simulator import JUNK_KINDS, Capture, Finger, Sensor, junk
from fvedge.simulator.noise import Random, generate_smooth_noise, sample_log_uniform

# A group is a set of images from one sensor.
FINGERS_PER_GROUP, CAPTURES_PER_FINGER, NEGATIVES_PER_GROUP = 16, 3, 6
DETECTOR_GROUP_SIZE = 48
# The fractions of groups in which each capture is from another session, and in which the cover glass is scratched.
SESSION_PROBABILITY, SCRATCH_PROBABILITY = 0.6, 0.2
# Tests, the demo and the benchmarks use small seeds, so their fingers are in no training set.
_SEED_RANGE = (2**32, 2**62)


def render_encoder_group(seed: int, index: int) -> tuple[Array]:
    """Render one group of encoder inputs.

    Args:
        seed: Seed of the training run.
        index: Index of the group in that run.

    Returns:
        One int16 array of shape (N, 2, *ROI_SHAPE): CAPTURES_PER_FINGER consecutive captures of each of
        FINGERS_PER_GROUP fingers, then NEGATIVES_PER_GROUP images without veins.
    """
    rng = np.random.default_rng([8, seed, index])
    sensor = Sensor.random(_sample_seed(rng))
    if rng.random() < SCRATCH_PROBABILITY:
        sensor = replace(sensor, scratches=sample_log_uniform(rng, 0.05, 0.4))
    has_sessions = rng.random() < SESSION_PROBABILITY
    sensors = [sensor.make_session(session) if has_sessions else sensor for session in range(CAPTURES_PER_FINGER)]
    hand_seeds = [_sample_seed(rng) for _ in range(int(rng.integers(3, FINGERS_PER_GROUP)))]
    rois = []
    for hand_seed in itertools.islice(itertools.cycle(hand_seeds), FINGERS_PER_GROUP):
        finger = Finger(_sample_seed(rng), hand_seed)
        for session, session_sensor in enumerate(sensors):
            session_finger = finger.make_session(_sample_seed(rng)) if has_sessions and session else finger
            rois.append(_render_roi(rng, session_sensor, session_finger))
    veinless = replace(sensor, vein_contrast=0.0, skin_contrast=0.0) if rng.random() < 0.3 else sensor.make_defocused()
    rois.append(_render_roi(rng, veinless, finger))
    for frame in itertools.islice(_generate_negatives(rng), NEGATIVES_PER_GROUP - 1):
        edges = np.array([[0.0], [1.0]]) + np.array([[1], [-1]]) * rng.uniform(-0.3, 0.4, (2, 1)).clip(0)
        outline = Outline.fit(rng.random() < 0.5, edges.repeat(KEYPOINT_COUNT, 1), np.ones(KEYPOINT_COUNT))
        rois.append(extract_roi(frame, outline))
    return (np.array([enhance(roi) for roi in rois], np.int16),)


def render_detector_group(seed: int, index: int) -> tuple[Array, Array, Array, Array]:
    """Render DETECTOR_GROUP_SIZE examples for the finger detector, with every finger horizontal.

    Args:
        seed: Seed of the training run.
        index: Index of the group in that run.

    Returns:
        Thumbnails, uint8 (N, 1, 64, 64); log aspect ratios, float32 (N, 1); whether each contains a finger, bool (N,);
        and edge keypoints, float32 (N, 3, KEYPOINT_COUNT).
    """
    rng = np.random.default_rng([9, seed, index])
    fingers = [Finger(_sample_seed(rng)) for _ in range(4)]
    negatives = _generate_negatives(rng)
    examples = []
    for finger in itertools.islice(itertools.cycle(fingers), DETECTOR_GROUP_SIZE):
        if rng.random() < 0.27:
            examples.append((*make_thumbnail(next(negatives)), False, np.zeros((3, KEYPOINT_COUNT))))
            continue
        sensor = replace(Sensor.random(_sample_seed(rng)), vertical=False)
        if rng.random() < 0.15:  # the detector must outline a misplaced finger for it to be reported as MISPLACED
            start = max(sensor.start - rng.uniform(0, 0.5) * sensor.length, 1.3 - 0.8 * sensor.length)
            sensor = replace(sensor, pose_variation=2 * sensor.pose_variation, start=start)
        capture = sensor.render_capture(finger, _sample_seed(rng))
        thumbnail, log_aspect = make_thumbnail(capture.frame)
        aspect_error = rng.normal(0, 0.25) * (rng.random() < 0.3)
        examples.append((thumbnail, log_aspect + abs(aspect_error), True, _compute_keypoints(capture)))
    thumbnails, log_aspects, has_finger, keypoints = zip(*examples, strict=True)
    return (
        np.array(thumbnails)[:, None],
        np.array(log_aspects, np.float32)[:, None],
        np.array(has_finger),
        np.array(keypoints, np.float32),
    )


def _sample_seed(rng: Random) -> int:
    return int(rng.integers(*_SEED_RANGE))


def _compute_keypoints(capture: Capture) -> Array:
    ground_truth = np.vstack([capture.edges, capture.usable]).astype(np.float32)
    return cv2.resize(ground_truth, (KEYPOINT_COUNT, 3), interpolation=cv2.INTER_AREA)


def _render_roi(rng: Random, sensor: Sensor, finger: Finger) -> Array:
    """Render a capture, and extract its ROI along the true outline plus simulated detector error."""
    capture = sensor.render_capture(finger, _sample_seed(rng))
    keypoints = _compute_keypoints(capture)
    error = rng.uniform(0.004, 0.025) if rng.random() < 0.93 else rng.uniform(0.03, 0.08)
    edges = keypoints[:2] + error / max(sensor.height, 1) * generate_smooth_noise(rng, (2, KEYPOINT_COUNT), 1, 6)
    outline = Outline.fit(sensor.vertical, edges.clip(0, 1), keypoints[2])
    if rng.random() < 0.15:
        outline = replace(outline, start=outline.start + rng.uniform(-0.02, 0.1))
    if rng.random() < 0.15:
        outline = replace(outline, end=outline.end - rng.uniform(-0.02, 0.1))
    return extract_roi(capture.frame, outline)


def _generate_negatives(rng: Random) -> Iterator[Array]:
    """Yield empty-sensor frames and non-finger images indefinitely."""
    while True:
        if rng.random() < 0.45:
            yield Sensor.random(_sample_seed(rng)).empty(0)
        else:
            shape = int(sample_log_uniform(rng, 80, 240)), int(sample_log_uniform(rng, 80, 240))
            yield junk(str(rng.choice(JUNK_KINDS)), _sample_seed(rng), shape)
