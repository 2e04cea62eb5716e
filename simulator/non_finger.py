"""Non-finger images: negative samples that the quality checks must reject."""

from collections.abc import Callable

import cv2
import numpy as np

from fvedge.simulator.noise import Image, Random, blur_image, generate_smooth_noise, sample_log_uniform

Shape = tuple[int, int]


def _sample_coordinates(rng: Random, shape: Shape) -> tuple[Image, Image]:
    """Return (x, y) pixel coordinates with a random origin near the center and a random rotation."""
    y, x = np.indices(shape, np.float32)
    y, x = y - shape[0] * rng.uniform(0.35, 0.65), x - shape[1] * rng.uniform(0.35, 0.65)
    angle = rng.uniform(0, np.pi) if rng.random() < 0.5 else int(rng.integers(2)) * np.pi / 2
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    return cos * x + sin * y, cos * y - sin * x


def _render_noise(rng: Random, shape: Shape) -> Image:
    noise_scale = sample_log_uniform(rng, 1, 7)
    return 0.5 + 0.25 * generate_smooth_noise(rng, shape, noise_scale, noise_scale)


def _render_stripes(rng: Random, shape: Shape) -> Image:
    x, y = _sample_coordinates(rng, shape)
    period = sample_log_uniform(rng, 3, min(shape) / 1.5)
    wave = np.sin(x * (2 * np.pi / period)) * (np.sin(y * (2 * np.pi / period)) if rng.random() < 0.25 else 1)
    stripes: Image = 0.5 + 0.5 * np.clip(wave * sample_log_uniform(rng, 1, 10), -1, 1)
    return stripes


def _render_gradient(rng: Random, shape: Shape) -> Image:
    x, y = _sample_coordinates(rng, shape)
    ramp: Image = (np.hypot(x, y * sample_log_uniform(rng, 1, 3)) if rng.random() < 0.5 else x) / max(shape)
    image: Image = ramp * rng.uniform(-1, 1) + 0.5
    return image


def _render_fingerprint(rng: Random, shape: Shape) -> Image:
    x, y = _sample_coordinates(rng, shape)
    side = min(shape)
    phase = np.hypot(x, y * rng.uniform(0.5, 1)) + side / 20 * generate_smooth_noise(rng, shape, side / 3, side / 3)
    phase = phase * (2 * np.pi * rng.uniform(18, 45) / side) + generate_smooth_noise(rng, shape, side / 20, side / 20)
    pressure = np.clip(0.7 + rng.uniform(0.1, 0.4) * generate_smooth_noise(rng, shape, side / 6, side / 8), 0, 1)
    radial_distance = np.hypot(x / (side * rng.uniform(0.25, 0.7)), y / (side * rng.uniform(0.4, 1.2)))
    ink = np.clip(rng.uniform(0.3, 0.9) + np.sin(phase), 0, 1) * pressure * np.clip(8 * (1 - radial_distance), 0, 1)
    image: Image = 1 - ink + rng.uniform(0, 0.15) * generate_smooth_noise(rng, shape, side / 2, side / 2)
    return image if rng.random() < 0.85 else 1 - image


def _render_clutter(rng: Random, shape: Shape) -> Image:
    """Render a dead-leaves image, whose statistics resemble those of a photograph."""
    image = np.full(shape, rng.random(), np.float32)
    for size in sorted(
        (sample_log_uniform(rng, 2, max(shape) / 2) for _ in range(int(sample_log_uniform(rng, 4, 120)))),
        reverse=True,
    ):
        center = rng.uniform(0, 1, 2) * shape[::-1]
        box = (
            tuple(center),
            (size * sample_log_uniform(rng, 1, 4), size),
            rng.choice([0, 90, rng.uniform(0, 180)]),
        )
        if rng.random() < 0.5:
            cv2.ellipse(image, box, (rng.random(),), -1)
        else:
            cv2.fillConvexPoly(image, cv2.boxPoints(box).astype(np.int32), (rng.random(),))
    for noise_scale in (3, 10, 40):
        image *= np.exp(rng.uniform(0, 0.2) * generate_smooth_noise(rng, shape, noise_scale, noise_scale))
    return image


def _render_face(rng: Random, shape: Shape) -> Image:
    image = _render_clutter(rng, shape) if rng.random() < 0.5 else np.full(shape, rng.random(), np.float32)
    size, skin_intensity = min(shape) * rng.uniform(0.22, 0.65), rng.uniform(0.35, 0.9)
    center = np.array(shape[::-1]) * rng.normal(0.5, 0.05, 2)
    hair_intensity, eye_offset = rng.uniform(0.05, 0.8), rng.uniform(0.26, 0.36)
    parts = [
        (0.0, 1.7, 1.5, 0.7, hair_intensity),
        (0, -0.2, 0.9, 1.05, hair_intensity),
        (0, 0, 0.75, 1, 1),
        (0, 0.5, 0.28, 0.07, 0.55),
    ]
    parts += [(0, 0.24, 0.14, 0.05, 0.7), (0.07, 0.03, 0.03, 0.17, 0.85)]
    for x in (-eye_offset, eye_offset):
        parts += [(x, -0.17, 0.2, 0.12, 0.8), (x, -0.17, 0.11, 0.05, 0.3), (x, -0.35, 0.19, 0.03, hair_intensity)]
    for x, y, half_width, half_height, intensity in parts:
        box = (
            tuple(center + size * np.array([x, y])),
            (2 * half_width * size, 2 * half_height * size),
            rng.normal(0, 5),
        )
        cv2.ellipse(image, box, (skin_intensity * intensity * sample_log_uniform(rng, 0.85, 1.15),), -1)
    shading = np.exp(
        0.2 * generate_smooth_noise(rng, shape, size, size)
        + 0.05 * generate_smooth_noise(rng, shape, size / 6, size / 6)
    )
    face: Image = blur_image(image, size * sample_log_uniform(rng, 0.01, 0.06)) * shading
    return face


def _render_text(rng: Random, shape: Shape) -> Image:
    image = np.full(shape, 255, np.uint8)
    height = sample_log_uniform(rng, 8, shape[0] / 2)
    for line in np.arange(height, shape[0], height * 1.4):
        words = "".join(rng.choice(list("abcdefghkmnoprstuw  "), 60))
        cv2.putText(image, words, (3, int(line)), cv2.FONT_HERSHEY_SIMPLEX, height / 30, (0,), int(height / 14) + 1)
    return image.astype(np.float32) / 255


_RENDERERS: dict[str, Callable[[Random, Shape], Image]] = {
    "noise": _render_noise,
    "stripes": _render_stripes,
    "gradient": _render_gradient,
    "fingerprint": _render_fingerprint,
    "face": _render_face,
    "clutter": _render_clutter,
    "text": _render_text,
}
_UNIFORM_LEVELS = {"black": 0, "white": 255}
JUNK_KINDS = (*_UNIFORM_LEVELS, *_RENDERERS)


def junk(kind: str, seed: int, shape: Shape = (240, 320)) -> Image:
    """Render a non-finger image.

    Args:
        kind: One of JUNK_KINDS.
        seed: Seed of the pattern and the noise.
        shape: (rows, columns) of the result.

    Returns:
        uint8 grayscale image.
    """
    rng = np.random.default_rng([7, seed])
    if kind in _UNIFORM_LEVELS:
        image: Image = np.full(shape, _UNIFORM_LEVELS[kind], np.float32)
    else:
        pattern = blur_image(_RENDERERS[kind](rng, shape).astype(np.float32), sample_log_uniform(rng, 0.3, 1.2))
        image = rng.uniform(0, 50) + pattern * rng.uniform(60, 255)
    gray: Image = np.clip(image + rng.normal(0, sample_log_uniform(rng, 0.1, 3), shape), 0, 255).astype(np.uint8)
    return gray
