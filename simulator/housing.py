"""The background of a synthetic sensor. Intensities are relative to the mean of a finger, which is about 1."""

import cv2
import numpy as np

from fvedge.simulator.noise import (
    Image,
    Random,
    blur_image,
    compute_gaussian,
    generate_smooth_noise,
    render_spots,
    sample_log_uniform,
)


def render_housing(rng: Random, shape: tuple[int, int], is_bright_field: bool) -> Image:
    """Render walls, rails and reflections as a float32 image of `shape`, on a dark or a back-lit background."""
    rows, columns = shape
    background = sample_log_uniform(rng, 1.5, 8) if is_bright_field else sample_log_uniform(rng, 0.015, 1.0)
    housing = background * np.exp(rng.uniform(0, 0.5) * generate_smooth_noise(rng, shape, rows / 2, columns / 2))
    if not is_bright_field and rng.random() < 0.2:
        dim_housing: Image = housing * 0.2
        return dim_housing
    for _ in range(int(rng.integers(10))):
        intensity = (sample_log_uniform(rng, 0.03, 4),)
        x, y = int(rng.integers(columns)), int(rng.integers(rows))
        thickness, kind = int(sample_log_uniform(rng, 1, rows / 7)), rng.random()
        if kind < 0.45:  # a rail, most often near a side
            y = int(abs(rng.normal(0, 0.12 * rows)))
            y = y if rng.random() < 0.5 else rows - y
            ends = sorted(rng.uniform(-columns, 2 * columns, 2).astype(int).tolist())
            cv2.line(housing, (ends[0], y), (ends[1], y + int(rng.normal(0, rows / 30))), intensity, thickness)
        elif kind < 0.7:  # a finger rest
            cv2.line(housing, (x, 0), (x + int(rng.normal(0, 4)), rows), intensity, thickness)
        elif kind < 0.85:
            cv2.rectangle(
                housing, (x, y), (x + int(sample_log_uniform(rng, 4, columns / 2)), y + thickness), intensity, -1
            )
        else:  # the rim of a window
            axes = int(columns * rng.uniform(0.5, 0.8)), int(rows * rng.uniform(0.45, 0.7))
            cv2.ellipse(housing, (columns // 2, rows // 2), axes, 0, 0, 360, intensity, thickness)
    housing *= np.exp(rng.uniform(0, 0.5) * generate_smooth_noise(rng, shape, rows / 4, columns / 5))
    housing *= np.exp(rng.uniform(0, 0.12) * generate_smooth_noise(rng, shape, 2, 2))
    return blur_image(housing, sample_log_uniform(rng, 0.5, 3)) + render_spots(
        rng, shape, int(rng.integers(5)), rows / 14, 0.2, 4
    )


def render_lamps(rng: Random, shape: tuple[int, int]) -> Image:
    """Render the LED row or strip that a finger occludes, as a float32 image of `shape`."""
    lateral = (np.linspace(-1, 1, shape[0], dtype=np.float32)[:, None] - rng.normal(0, 0.1)) / sample_log_uniform(
        rng, 0.1, 0.7
    )
    axial = np.linspace(-1, 1, shape[1], dtype=np.float32)
    modulation = 1 + rng.uniform(0, 1) * np.cos(axial * rng.uniform(4, 25))
    lamps: Image = (
        compute_gaussian(np.abs(lateral) ** sample_log_uniform(rng, 1, 6))
        * modulation
        * compute_gaussian(axial / sample_log_uniform(rng, 0.5, 3))
    )
    return lamps * sample_log_uniform(rng, 0.3, 30)


def render_scratches(rng: Random, shape: tuple[int, int]) -> Image:
    """Render the absorption, up to about 1, of thin straight scratches and wide smears, as a float32 image."""
    scratches = np.zeros(shape, np.uint8)
    for _ in range(int(rng.integers(1, 8))):
        start, end = (rng.uniform(-0.2, 1.2, (2, 2)) * shape[::-1] * 16).astype(int).tolist()
        cv2.line(scratches, start, end, (rng.uniform(80, 255),), 1, cv2.LINE_AA, 4)
    absorption = blur_image(scratches.astype(np.float32) / 255, sample_log_uniform(rng, 0.3, 0.8))
    if rng.random() < 0.4:
        absorption += render_spots(rng, shape, int(rng.integers(2, 12)), min(shape) / 10, 0.1, 0.6)
    return absorption
