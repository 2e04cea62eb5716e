"""The finger outline: two cubic edge curves and their valid range."""

from dataclasses import dataclass

import cv2
import numpy as np

from fvedge.runtime.utils.arrays import Array

KEYPOINT_COUNT = 16
# Positions of the detector's edge keypoints, as fractions of the frame length.
KEYPOINT_POSITIONS = (np.arange(KEYPOINT_COUNT) + 0.5) / KEYPOINT_COUNT
POLYGON_POINT_COUNT = 8  # on each edge


@dataclass(frozen=True, eq=False)
class Outline:
    """The two edges of a finger, in a frame that is transposed if necessary so that the finger is horizontal.

    Coordinates are fractions of that frame's length and height, so an outline is independent of the resolution.

    Attributes:
        vertical: Whether the frame must be transposed.
        edges: Shape (2, 4). Cubic coefficients of the upper and the lower edge, in increasing order of degree, for
            the variable `2 * position - 1`.
        start: Position at which the usable part of the finger starts.
        end: Position at which it ends.
    """

    vertical: bool
    edges: Array
    start: float
    end: float

    @classmethod
    def fit(cls, vertical: bool, edge_keypoints: Array, coverage: Array) -> "Outline":
        """Fit an outline to keypoints by regularized weighted least squares.

        Args:
            vertical: Whether the finger is vertical in the frame.
            edge_keypoints: Shape (2, KEYPOINT_COUNT). Heights of the upper and the lower edge.
            coverage: Shape (KEYPOINT_COUNT,). Fraction of each keypoint's interval that the finger covers.
        """
        weights = coverage * coverage + 1e-6
        weighted_basis = KEYPOINT_BASIS * weights
        normal_matrix = weighted_basis @ KEYPOINT_BASIS.T + RIDGE_PENALTY
        coefficients = cv2.solve(normal_matrix, weighted_basis @ edge_keypoints.T, flags=cv2.DECOMP_CHOLESKY)[1].T
        length = float(coverage.sum()) / KEYPOINT_COUNT
        center = float(coverage @ KEYPOINT_POSITIONS) / max(length * KEYPOINT_COUNT, 1e-6)
        return cls(vertical, coefficients, max(center - length / 2, 0.0), min(center + length / 2, 1.0))

    def evaluate_edges(self, positions: Array) -> Array:
        """Return the heights of the upper and the lower edge at N `positions`, with shape (2, N)."""
        heights: Array = self.edges @ _compute_cubic_basis(positions)
        return heights

    def evaluate_edges_at_point(self, position: float) -> list[float]:
        """Return both edge heights at one `position`. For a few points this is several times faster than NumPy."""
        x = 2 * position - 1
        return [a + x * (b + x * (c + x * d)) for a, b, c, d in self.edges.tolist()]

    def to_polygon(self, frame_shape: tuple[int, ...], margin_px: float = 0) -> Array:
        """Return int32 (x, y) pixels of shape (N, 2) in a frame of `frame_shape`, `margin_px` inside both edges."""
        height, length = frame_shape[1::-1] if self.vertical else frame_shape[:2]
        upper, lower = [], []
        for index in range(POLYGON_POINT_COUNT):
            position = self.start + (self.end - self.start) * index / (POLYGON_POINT_COUNT - 1)
            upper_height, lower_height = self.evaluate_edges_at_point(position)
            upper.append((round(position * length), round(upper_height * height + margin_px)))
            lower.append((round(position * length), round(lower_height * height - margin_px)))
        points = upper + lower[::-1]
        return np.array([point[::-1] for point in points] if self.vertical else points, np.int32)

    def to_mask(self, frame_shape: tuple[int, ...]) -> Array:
        """Return a uint8 image of `frame_shape` that is 1 inside the outline, and 0 elsewhere."""
        return cv2.fillPoly(np.zeros(frame_shape, np.uint8), [self.to_polygon(frame_shape)], (1,))


def _compute_cubic_basis(positions: Array) -> Array:
    centered = 2 * positions - 1
    squared = centered * centered
    return np.array([positions * 0 + 1, centered, squared, squared * centered])


KEYPOINT_BASIS = _compute_cubic_basis(KEYPOINT_POSITIONS)
RIDGE_PENALTY = np.diag([0, 1e-3, 0.02, 0.05])  # limits oscillation where few keypoints constrain the cubic
