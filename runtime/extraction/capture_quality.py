"""Quality figures of one frame, for exposure control and for feedback to the user."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from fvedge.runtime.extraction.outline import Outline
from fvedge.runtime.extraction.quality import (
    MAX_FINGER_SATURATED_FRACTION,
    MAX_TILT_RAD,
    MIN_FEATURE_ENERGY,
    MIN_FINGER_MEAN_LEVEL,
    SATURATION_LEVEL,
)
from fvedge.runtime.extraction.roi import ROI_SHAPE, estimate_pose, extract_roi
from fvedge.runtime.utils.arrays import Array

# The values from which a figure no longer reduces the score. Typical of SDUMLA-HMT's and FV-USM's training subjects.
_TYPICAL_FEATURE_ENERGY = 0.9
_TYPICAL_MEAN_LEVEL = 60
_BAND_SIGMAS_PX = (0.7, 1.5)  # in the ROI; the width of a thin vein
_EDGE_MARGIN_PX = 8  # in the ROI; excludes the finger's edges


@dataclass(frozen=True)
class Pose:
    """The position of a finger in a frame.

    Attributes:
        tilt_deg: The angle between the finger and the nearest axis of the frame, in degrees.
        length: The visible length, as a fraction of the frame's extent along the finger.
        width: The width, as a fraction of the frame's extent across the finger.
        offset: The displacement from the frame's center line, in the unit of `width`. Positive is down or right.
    """

    tilt_deg: float
    length: float
    width: float
    offset: float


@dataclass(frozen=True)
class CaptureQuality:
    """The quality of one frame. The figures cover the finger, or the whole frame if `pose` is None.

    Attributes:
        mean_level: The mean gray level, in [0, 255].
        saturated_fraction: The fraction of the pixels with a level of at least 245.
        sharpness: The contrast at the scale of a vein, in percent of the mean level. Comparable within one sensor.
        pose: The finger's position, or None if there is no correctly placed finger.
        score: The smallest margin to the limits on feature energy, darkness, saturation and tilt: 0 at or beyond a
            limit, and 100 for a typical good capture.
    """

    mean_level: float
    saturated_fraction: float
    sharpness: float
    pose: Pose | None
    score: int


def measure_quality(gray: Array, outline: Outline | None = None, feature_energy: float = 0.0) -> CaptureQuality:
    """Compute the quality figures of a frame.

    Args:
        gray: Downscaled uint8 frame.
        outline: The finger's outline in `gray`, or None to measure the whole frame.
        feature_energy: The `Template.feature_energy` of the frame. The default, for no template, gives a score of 0.

    Returns:
        The figures.
    """
    if outline is None:
        return CaptureQuality(*_measure_exposure(gray), _measure_sharpness(cv2.resize(gray, ROI_SHAPE[::-1])), None, 0)
    finger_mask = outline.to_mask(gray.shape)
    mean_level, saturated_fraction = _measure_exposure(gray, finger_mask)
    pose = _measure_pose(outline, gray.shape)
    margin = min(
        (feature_energy - MIN_FEATURE_ENERGY) / (_TYPICAL_FEATURE_ENERGY - MIN_FEATURE_ENERGY),
        (mean_level - MIN_FINGER_MEAN_LEVEL) / (_TYPICAL_MEAN_LEVEL - MIN_FINGER_MEAN_LEVEL),
        1 - saturated_fraction / MAX_FINGER_SATURATED_FRACTION,
        1 - abs(pose.tilt_deg) / math.degrees(MAX_TILT_RAD),
    )
    sharpness = _measure_sharpness(extract_roi(gray, outline))
    return CaptureQuality(mean_level, saturated_fraction, sharpness, pose, round(100 * max(margin, 0)))


def _measure_exposure(gray: Array, mask: Array | None = None) -> tuple[float, float]:
    return cv2.mean(gray, mask)[0], cv2.mean((gray >= SATURATION_LEVEL).view(np.uint8), mask)[0]


def _measure_sharpness(roi: Array) -> float:
    fine, coarse = (cv2.GaussianBlur(roi.astype(np.float32), (0, 0), sigma) for sigma in _BAND_SIGMAS_PX)
    contrast = np.median(abs(fine - coarse)[_EDGE_MARGIN_PX:-_EDGE_MARGIN_PX])
    return 100 * float(contrast) / max(cv2.mean(roi)[0], 1.0)


def _measure_pose(outline: Outline, frame_shape: tuple[int, ...]) -> Pose:
    _, width_px, tilt_rad = estimate_pose(outline, frame_shape)
    center = sum(outline.evaluate_edges_at_point((outline.start + outline.end) / 2)) / 2
    width = width_px / frame_shape[1 if outline.vertical else 0]
    return Pose(math.degrees(tilt_rad), outline.end - outline.start, width, center - 0.5)
