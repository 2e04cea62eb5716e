"""Random values and random fields from which synthetic images are composed."""

import math
from functools import lru_cache
from typing import TypeAlias

import cv2
import numpy as np

from fvedge.runtime.utils.arrays import Array

Image: TypeAlias = Array
Random: TypeAlias = np.random.Generator


def sample_log_uniform(rng: Random, low: float, high: float) -> float:
    """Return a value whose logarithm is uniform between those of `low` and `high`, both positive."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def generate_smooth_noise(rng: Random, shape: tuple[int, ...], row_scale: float, column_scale: float) -> Image:
    """Generate band-limited Gaussian noise.

    Args:
        rng: Random generator.
        shape: (rows, columns) of the result.
        row_scale: Vertical correlation length, in pixels.
        column_scale: Horizontal correlation length, in pixels.

    Returns:
        float32 array with a standard deviation of about 1.
    """
    grid = rng.standard_normal((int(shape[0] / row_scale) + 2, int(shape[1] / column_scale) + 2), np.float32)
    field: Image = _get_resize_matrix(grid.shape[0], shape[0]) @ grid @ _get_resize_matrix(grid.shape[1], shape[1]).T
    return field


@lru_cache(maxsize=4096)
def _get_resize_matrix(knot_count: int, pixel_count: int) -> Image:
    """Return cubic interpolation as a matrix, which is several times faster than resizing each field."""
    return cv2.resize(np.eye(knot_count, dtype=np.float32), (knot_count, pixel_count), interpolation=cv2.INTER_CUBIC)


def blur_image(image: Image, sigma: float) -> Image:
    """Apply a Gaussian blur with a standard deviation of `sigma` pixels."""
    return cv2.GaussianBlur(image, (0, 0), sigma)


def compute_gaussian(distance: Image) -> Image:
    """Return exp(-distance^2 / 2), bounded below because denormal floats are slow."""
    height: Image = np.exp(-0.5 * np.minimum(distance * distance, 40))
    return height


def render_spots(rng: Random, shape: tuple[int, ...], count: int, max_radius: float, low: float, high: float) -> Image:
    """Render blurred ellipses on a zero background.

    Args:
        rng: Random generator.
        shape: (rows, columns) of the result.
        count: Number of ellipses.
        max_radius: Largest vertical semi-axis before rotation, in pixels.
        low: Lowest value of an ellipse.
        high: Highest value of an ellipse.

    Returns:
        float32 array of `shape`.
    """
    image = np.zeros(shape, np.float32)
    for _ in range(count):
        center = int(rng.integers(shape[1])), int(rng.integers(shape[0]))
        radius = sample_log_uniform(rng, max_radius / 5, max_radius)
        axes = int(radius * sample_log_uniform(rng, 0.7, 2.5)), int(radius)
        cv2.ellipse(image, center, axes, rng.uniform(0, 180), 0, 360, (rng.uniform(low, high),), -1)
    return blur_image(image, sample_log_uniform(rng, 0.5, max(0.6, max_radius / 4)))
