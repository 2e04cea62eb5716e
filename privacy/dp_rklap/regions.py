"""Steps 2 and 3: cluster the minutiae, compute their bounding boxes, and reduce each box to a band around a curve."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.polynomial import polynomial
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import pdist

from fvedge.privacy.dp_rklap.ridges import OrientationField
from fvedge.runtime.utils.arrays import Array

# The patent specifies neither value.
MINUTIAE_PER_CLUSTER = 5
MAX_POLYNOMIAL_DEGREE = 5


@dataclass(frozen=True, eq=False)
class Region:
    """A set of image pixels that covers one cluster of minutiae.

    Attributes:
        minutiae: Integer (N, 2) array of (x, y) image coordinates.
        window: The (row, column) slices of the image that enclose the region.
        mask: Boolean array with the shape of the window, true inside the region.
    """

    minutiae: Array
    window: tuple[slice, slice]
    mask: Array

    @property
    def pixel_count(self) -> int:
        """Q_i in the patent."""
        return int(np.count_nonzero(self.mask))

    @property
    def density(self) -> float:
        """Minutiae per pixel: I_i = m_i / Q_i in the patent."""
        return len(self.minutiae) / self.pixel_count


def cluster_minutiae(minutiae: Array) -> list[Array]:
    """Run agglomerative clustering (AGNES) with average linkage.

    Args:
        minutiae: Integer (m, 2) array of (x, y) coordinates.

    Returns:
        The coordinates in each of the k = ⌈m / 5⌉ clusters.
    """
    count = len(minutiae)
    member_indices = {index: [index] for index in range(count)}
    if count > 1:
        merges = linkage(pdist(minutiae), "average")[: count - math.ceil(count / MINUTIAE_PER_CLUSTER), :2]
        for merged_id, (first_id, second_id) in enumerate(merges.astype(int).tolist(), count):
            member_indices[merged_id] = member_indices.pop(first_id) + member_indices.pop(second_id)
    return [minutiae[indices] for indices in member_indices.values()]


def compute_boxes(clusters: Sequence[Array], field: OrientationField) -> list[Region]:
    """Compute the padded bounding box of each cluster.

    Args:
        clusters: The result of `cluster_minutiae`.
        field: The orientation field of the fingerprint.

    Returns:
        One region per cluster. Without clusters, one region that covers the foreground, because the patent's
        method would release such an image unmodified.
    """
    if not clusters:
        return [Region(np.empty((0, 2), int), np.s_[:, :], field.upsample_cells(field.foreground) > 0.5)]
    return [compute_box(cluster, field.bandpassed.shape, field.period) for cluster in clusters]


def compute_box(cluster: Array, shape: tuple[int, ...], period: float) -> Region:
    """Compute the bounding box of a cluster, padded by its minimum pairwise distance. [0084]-[0092].

    Args:
        cluster: Integer (N, 2) array of (x, y) coordinates, N ≥ 1.
        shape: The (height, width) of the image.
        period: The ridge period, in pixels.

    Returns:
        The box, clipped to the image.
    """
    padding = math.ceil(_compute_min_distance(cluster, period))
    left, top = np.maximum(cluster.min(axis=0) - padding, 0)
    right, bottom = np.minimum(cluster.max(axis=0) + padding + 1, shape[::-1])
    return Region(cluster, (slice(top, bottom), slice(left, right)), np.ones((bottom - top, right - left), bool))


def fit_bands(boxes: Iterable[Region], period: float) -> list[Region]:
    """Reduce each box to a band around a polynomial fitted to its minutiae. [0139].

    The half-width of a band is the sum of the maximum and the minimum residual.

    Args:
        boxes: The result of `compute_boxes`. A region without minutiae is returned unchanged.
        period: The ridge period, in pixels.

    Returns:
        One band per box, with the same window.
    """
    return [_fit_band(box, period) if len(box.minutiae) else box for box in boxes]


def compute_union_mask(regions: Iterable[Region], shape: tuple[int, ...]) -> Array:
    """Return a boolean mask of the image `shape` that is true inside any of the `regions`."""
    union_mask = np.zeros(shape, bool)
    for region in regions:
        union_mask[region.window] |= region.mask
    return union_mask


def _fit_band(box: Region, period: float) -> Region:
    rows, columns = (np.arange(span.start, span.stop) for span in box.window)
    x, y = box.minutiae.T
    normalized_x = np.linspace(-1, 1, len(columns))  # Keeps the least-squares problem well conditioned.
    window_x = x - columns[0]
    max_degree = min(MAX_POLYNOMIAL_DEGREE, len(set(x)) - 1)
    vandermonde = polynomial.polyvander(normalized_x, max_degree)
    curves = [
        vandermonde[:, : degree + 1] @ np.linalg.lstsq(vandermonde[window_x, : degree + 1], y, rcond=None)[0]
        for degree in range(min(1, max_degree), max_degree + 1)
    ]
    target_residual = _compute_min_distance(box.minutiae, period)
    curve = min(curves, key=lambda candidate: abs(np.abs(candidate[window_x] - y).max() - target_residual))
    residuals = np.abs(curve[window_x] - y)
    half_width = residuals.max() + residuals.min()
    mask = (np.abs(rows[:, None] - curve) <= half_width).astype(np.uint8)
    # An exact fit or a steep curve gives a band of near-zero width, so add a disk of one period around each minutia.
    for center in zip(window_x.tolist(), (y - rows[0]).tolist(), strict=True):
        cv2.circle(mask, center, round(period / 2), (1,), cv2.FILLED)
    return Region(box.minutiae, box.window, mask > 0)


def _compute_min_distance(cluster: Array, period: float) -> float:
    """Return the minimum pairwise distance, or `period` for a cluster of one minutia."""
    return float(pdist(cluster).min()) if len(cluster) > 1 else period
