"""Step 1, second part: thin the ridges, and detect ridge endings and bifurcations."""

import cv2
import numpy as np

from fvedge.privacy.dp_rklap.ridges import OrientationField, enhance_ridges
from fvedge.runtime.utils.arrays import Array

# The 8-neighborhood of a pixel is encoded as one byte: bit 0 is north, and the bits follow clockwise.
_NEIGHBOR_WEIGHTS = np.array([[128, 1, 2], [64, 0, 4], [32, 16, 8]], np.float32)
_NEIGHBORHOODS = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(bool)
_CROSSING_NUMBERS = (_NEIGHBORHOODS & ~np.roll(_NEIGHBORHOODS, 1, axis=1)).sum(axis=1)
_MINUTIA_TABLE = np.isin(_CROSSING_NUMBERS, (1, 3)).astype(np.uint8)


def _build_thinning_table(rotation: int) -> Array:
    """Return the lookup table of one Guo-Hall subiteration: 1 for each neighborhood whose center is retained."""
    n, ne, e, se, s, sw, w, nw = np.roll(_NEIGHBORHOODS, rotation, axis=1).T
    component_count = np.sum([~n & (ne | e), ~e & (se | s), ~s & (sw | w), ~w & (nw | n)], axis=0)
    pair_count = np.minimum(
        np.sum([nw | n, ne | e, se | s, sw | w], axis=0), np.sum([n | ne, e | se, s | sw, w | nw], axis=0)
    )
    is_removed = (component_count == 1) & (pair_count >= 2) & (pair_count <= 3) & ~((s | sw | ~nw) & w)
    return np.asarray(~is_removed, np.uint8)


_THINNING_TABLES = (_build_thinning_table(0), _build_thinning_table(4))


def extract_minutiae(field: OrientationField) -> Array:
    """Enhance and thin the ridges, and detect endings (crossing number 1) and bifurcations (crossing number 3).

    Args:
        field: The orientation field of the fingerprint.

    Returns:
        Integer (N, 2) array of (x, y) pixel coordinates.
    """
    skeleton = thin_ridges(field, enhance_ridges(field))
    # Ridge endings at the boundary of the foreground are artifacts of the capture.
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))
    interior = cv2.erode(field.foreground.astype(np.uint8), kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    minutia_mask = (
        skeleton & cv2.LUT(_encode_neighborhoods(skeleton), _MINUTIA_TABLE) & (field.upsample_cells(interior) > 0.5)
    )
    y, x = np.divmod(np.flatnonzero(minutia_mask.view(bool)), minutia_mask.shape[1])
    return _merge_nearby_points(np.column_stack([x, y]), 0.7 * field.period)


def thin_ridges(field: OrientationField, enhanced: Array) -> Array:
    """Compute the ridge skeleton with the Guo-Hall algorithm.

    Args:
        field: The orientation field of the fingerprint.
        enhanced: The result of `enhance_ridges`.

    Returns:
        uint8 (height, width): 1 on the one-pixel-wide ridge centerlines, 0 elsewhere.
    """
    skeleton = ((enhanced < 0) & (field.upsample_cells(field.foreground) > 0.5)).astype(np.uint8)
    for _ in range(int(field.period)):  # Each iteration erodes both sides, and no ridge is two periods wide.
        previous_count = cv2.countNonZero(skeleton)
        for table in _THINNING_TABLES:
            cv2.bitwise_and(skeleton, cv2.LUT(_encode_neighborhoods(skeleton), table), skeleton)
        if cv2.countNonZero(skeleton) == previous_count:
            break
    return skeleton


def _merge_nearby_points(points: Array, radius: float) -> Array:
    """Reduce the points of a spur, hole or ridge break to one, so that a band still covers that location."""
    retained_indices: list[int] = []
    is_candidate = np.ones(len(points), bool)
    for index, point in enumerate(points):
        if is_candidate[index]:
            retained_indices.append(index)
            is_candidate &= np.hypot(*(points - point).T) > radius
    return points[retained_indices]


def _encode_neighborhoods(binary_image: Array) -> Array:
    return cv2.filter2D(binary_image, -1, _NEIGHBOR_WEIGHTS, borderType=cv2.BORDER_CONSTANT)
