"""Finger detection with the model's detector network."""

import math

import cv2
import numpy as np

from fvedge.runtime.extraction.outline import Outline
from fvedge.runtime.inference import Model
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import halve_image

THUMBNAIL_SIZE = 64
MIN_FINGER_LOGIT = 1.0  # real frames from eight sensors scored at least 4.7, and fingerprint images below 1


def make_thumbnail(gray: Array) -> tuple[Array, float]:
    """Compute the detector's inputs.

    Args:
        gray: Downscaled uint8 frame.

    Returns:
        The frame resized to a uint8 square of THUMBNAIL_SIZE, and the natural logarithm of its width / height.
    """
    thumbnail = halve_image(cv2.resize(gray, (2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE)))
    return thumbnail, math.log(gray.shape[1] / gray.shape[0])


def detect_finger(model: Model, gray: Array) -> Outline | None:
    """Run the detector.

    Args:
        model: Provides the detector network.
        gray: Downscaled uint8 frame.

    Returns:
        The finger's outline, or None if the frame contains no finger.
    """
    thumbnail, log_aspect_ratio = make_thumbnail(gray)
    class_logits, edge_keypoints = model.run_detector(
        thumbnail.astype(np.float32)[None, None], np.array([[log_aspect_ratio]], np.float32)
    )
    finger_logit, vertical_logit = class_logits[0].tolist()
    if not finger_logit > MIN_FINGER_LOGIT:  # also true for NaN
        return None
    is_vertical = vertical_logit > 0
    keypoints = edge_keypoints[0, int(is_vertical)]
    return Outline.fit(is_vertical, keypoints[:2], keypoints[2])
