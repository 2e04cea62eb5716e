"""ROI normalization: resample the finger to a fixed size, orientation and brightness."""

import math

import cv2
import numpy as np

from fvedge.runtime.extraction.outline import Outline
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import halve_image

ROI_SHAPE = (64, 128)
MAX_ROI_LENGTH_IN_WIDTHS = 4.0  # the ROI spans the frame length, up to this multiple of the finger width

# The sampling grid is oversampled 2x. Rows are uniform in the angle around the finger, so roll becomes translation.
ROW_OFFSETS = 0.94 * np.sin(np.linspace(-1, 1, 2 * ROI_SHAPE[0])) / math.sin(1)
_ROW_BASIS = np.stack([np.ones_like(ROW_OFFSETS), ROW_OFFSETS], axis=1).astype(np.float32)
COLUMN_OFFSETS = (np.arange(2 * ROI_SHAPE[1]) + 0.5) / (2 * ROI_SHAPE[1]) - 0.5
POSE_SAMPLE_FRACTIONS = (1 / 6, 3 / 6, 5 / 6)


def estimate_pose(outline: Outline, frame_shape: tuple[int, ...]) -> tuple[float, float, float]:
    """Measure a finger from its outline.

    Args:
        outline: The finger's outline.
        frame_shape: (rows, columns) of the frame.

    Returns:
        The usable length in pixels, the width in pixels, and the tilt in radians.
    """
    height, length = frame_shape[::-1] if outline.vertical else frame_shape
    span = outline.end - outline.start
    (upper0, lower0), (upper1, lower1), (upper2, lower2) = (
        outline.evaluate_edges_at_point(outline.start + span * fraction) for fraction in POSE_SAMPLE_FRACTIONS
    )
    tilt = math.atan2((upper2 + lower2 - upper0 - lower0) / 2 * height, span * 2 / 3 * length)
    width = (lower0 + lower1 + lower2 - upper0 - upper1 - upper2) / 3 * height * math.cos(tilt)
    return span * length, width, tilt


def extract_roi(gray: Array, outline: Outline) -> Array:
    """Resample the finger into the encoder's region of interest.

    Args:
        gray: Downscaled uint8 frame.
        outline: The finger's outline in `gray`.

    Returns:
        A uint8 image of ROI_SHAPE with the finger horizontal, scaled to a maximum of 255.
    """
    height, length = gray.shape[::-1] if outline.vertical else gray.shape
    _, width, tilt = estimate_pose(outline, gray.shape)
    cos, sin = math.cos(tilt), math.sin(tilt)

    # The scale depends on the frame length, because the visible finger length varies between presentations.
    window = min(1.0, MAX_ROI_LENGTH_IN_WIDTHS * max(width, 1.0) / length) * cos
    positions = (outline.start + outline.end) / 2 + window * COLUMN_OFFSETS
    upper, lower = outline.evaluate_edges(positions) * height
    radius = (lower - upper) * (cos / 2)
    x_terms, y_terms = (positions * length - 0.5, -sin * radius), ((upper + lower) / 2 - 0.5, cos * radius)
    x, y = _ROW_BASIS @ np.array([x_terms, y_terms], np.float32)
    if outline.vertical:
        x, y = y, x
    roi = halve_image(cv2.remap(gray, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).astype(np.float32))

    # Mask the columns outside the finger: the sensor background is identical for all subjects.
    margin = min(int((1 - (outline.end - outline.start) / window) * ROI_SHAPE[1] / 2), ROI_SHAPE[1] // 2 - 1)
    if margin > 0:
        roi[:, :margin] = roi[:, margin].mean()
        roi[:, -margin:] = roi[:, -margin - 1].mean()
    return cv2.convertScaleAbs(roi, alpha=255 / max(float(roi.max()), 1.0))
