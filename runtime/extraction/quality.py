"""Sample quality checks. Each failure has a `Reason` that tells the user what to correct."""

import math

import cv2
import numpy as np

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import UnusableFrameError
from fvedge.runtime.extraction.outline import Outline
from fvedge.runtime.extraction.roi import estimate_pose
from fvedge.runtime.utils.arrays import Array

MAX_TILT_RAD = math.radians(25)
MIN_LENGTH_TO_WIDTH_RATIO = 1.25  # of the visible finger; at least 1.9 on the real sensors that were tested
MIN_WIDTH_PX = 20  # in the downscaled frame
# Squared norm of the vein map. The encoder is trained to output about 0 without veins; real fingers give about 0.9.
MIN_FEATURE_ENERGY = 0.6
SATURATION_LEVEL = 245
# Limits for a frame in which no finger is detected. Many sensors are dark while empty, so it must be nearly black.
MIN_FRAME_MEAN_LEVEL = 4
MAX_FRAME_SATURATED_FRACTION = 0.3
# Limits within the outline. Real fingers of the training subjects had a mean level of at least 31, at most 24% of
# their pixels at SATURATION_LEVEL, and at most 27% at their own peak level.
MIN_FINGER_MEAN_LEVEL = 20
MAX_FINGER_SATURATED_FRACTION = 0.25
MAX_FINGER_CLIPPED_FRACTION = 0.3


def check_placement(gray: Array, outline: Outline | None) -> Outline:
    """Check that a finger is present, and that its size and tilt are within the limits.

    Args:
        gray: Downscaled uint8 frame.
        outline: The result of `detect_finger`.

    Returns:
        `outline`, unchanged.

    Raises:
        UnusableFrameError: With the reason NO_FINGER, TOO_DARK, TOO_BRIGHT or MISPLACED.
    """
    if outline is None:
        raise UnusableFrameError(_find_frame_exposure_failure(gray) or Reason.NO_FINGER)
    length, width, tilt = estimate_pose(outline, gray.shape)
    if not (width >= MIN_WIDTH_PX and length >= MIN_LENGTH_TO_WIDTH_RATIO * width and abs(tilt) <= MAX_TILT_RAD):
        raise UnusableFrameError(Reason.MISPLACED)
    return outline


def check_features(gray: Array, outline: Outline, embedding: Array, vein_map: Array) -> None:
    """Check that the encoder's outputs are finite, and that the vein map has enough energy.

    Args:
        gray: Downscaled uint8 frame, used to determine the cause of a failure.
        outline: The finger's outline in `gray`.
        embedding: The encoder's float embedding.
        vein_map: The encoder's float vein map.

    Raises:
        UnusableFrameError: With the reason FAULT, TOO_DARK, TOO_BRIGHT or BLURRED.
    """
    feature_energy = float(np.vdot(vein_map, vein_map))
    if not math.isfinite(feature_energy + float(embedding.sum())):
        raise UnusableFrameError(Reason.FAULT)
    if feature_energy < MIN_FEATURE_ENERGY:
        raise UnusableFrameError(find_finger_exposure_failure(gray, outline) or Reason.BLURRED)


def find_finger_exposure_failure(gray: Array, outline: Outline) -> Reason | None:
    """Determine whether the exposure of a finger explains a non-match or a lack of features.

    Many such frames still match, so this is not a condition for acquiring a frame.

    Args:
        gray: Downscaled uint8 frame.
        outline: The finger's outline in `gray`.

    Returns:
        TOO_DARK, TOO_BRIGHT, or None if the exposure is adequate.
    """
    finger_mask = outline.to_mask(gray.shape)
    histogram = cv2.calcHist([gray], [0], finger_mask, [256], [0, 256]).ravel()
    fractions = histogram / max(float(histogram.sum()), 1)
    if fractions @ np.arange(256) < MIN_FINGER_MEAN_LEVEL:
        return Reason.TOO_DARK
    is_saturated = fractions[SATURATION_LEVEL:].sum() > MAX_FINGER_SATURATED_FRACTION
    return Reason.TOO_BRIGHT if is_saturated or _is_clipped(fractions) else None


def _is_clipped(level_fractions: Array) -> bool:
    """Detect saturation at any gray level. Some sensors, including SDUMLA's, saturate far below 255."""
    lower_level, peak_level = level_fractions.cumsum().searchsorted([1 - MAX_FINGER_CLIPPED_FRACTION, 0.99])
    return bool(peak_level - lower_level <= 1)


def _find_frame_exposure_failure(gray: Array) -> Reason | None:
    if np.count_nonzero(gray >= SATURATION_LEVEL) > MAX_FRAME_SATURATED_FRACTION * gray.size:
        return Reason.TOO_BRIGHT
    return Reason.TOO_DARK if cv2.mean(gray)[0] < MIN_FRAME_MEAN_LEVEL else None
