"""Step 6: synthesize a fingerprint image from attributes. This module never receives the pixels of a capture."""

import cv2
import numpy as np

from fvedge.privacy.attributes import Traits
from fvedge.runtime.utils.arrays import Array

# (height, width). It is constant, because the size of a cropped capture depends on the finger.
SYNTHETIC_IMAGE_SHAPE = (320, 320)
_RIDGE_PERIOD = 9.0
# As a fraction of the width and height, so that the ellipse fits the image at either end of the centroid's range.
_ELLIPSE_RADIUS = 0.25
# The coherence that each noise amplitude produces with ridges of amplitude 1, measured on 300x400 synthetic images.
_COHERENCE_VALUES = (0.33, 0.41, 0.53, 0.66, 0.81, 0.91)
_NOISE_AMPLITUDES = (1.1, 0.9, 0.7, 0.5, 0.3, 0.0)


def synthesize_fingerprint(attributes: Traits, shape: tuple[int, int] = SYNTHETIC_IMAGE_SHAPE) -> Array:
    """Render an ellipse of ridges on a uniform background. It has no minutiae, unlike a real fingerprint.

    Args:
        attributes: The centroid, brightness, contrast and quality to reproduce.
        shape: The (height, width) of the image.

    Returns:
        uint8 (height, width).
    """
    rng = np.random.default_rng()
    x = np.arange(shape[1], dtype=np.float32) - attributes.across * shape[1]
    y = np.arange(shape[0], dtype=np.float32) - attributes.down * shape[0]
    x, y = x / (_ELLIPSE_RADIUS * shape[1]), y / (_ELLIPSE_RADIUS * shape[0])
    ellipse_mask = x**2 + y[:, None] ** 2 <= 1
    cropped_mask = ellipse_mask[np.ix_(np.abs(y) <= 1, np.abs(x) <= 1)]
    texture = _render_whorl(cropped_mask.shape, rng) + _render_noise(cropped_mask.shape, attributes.quality, rng)
    image = np.full(shape, round(attributes.brightness), np.uint8)
    image[ellipse_mask] = _match_gray_statistics(texture[cropped_mask], attributes.brightness, attributes.contrast)
    return image


def _render_whorl(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Render concentric ridges around a random center."""
    y, x = (np.arange(length, dtype=np.float32) - length * rng.uniform(0.4, 0.6) for length in shape)
    distance = np.sqrt(x**2 + (y[:, None] * rng.uniform(0.75, 0.95)) ** 2)
    ridges: Array = np.cos(2 * np.pi / _RIDGE_PERIOD * distance + rng.uniform(0, 2 * np.pi))
    return ridges


def _render_noise(shape: tuple[int, ...], quality: float, rng: np.random.Generator) -> Array:
    """Render low-pass noise at the amplitude that reduces the orientation coherence to `quality`."""
    noise = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (7, 7), 1.2)
    return noise * float(np.interp(quality, _COHERENCE_VALUES, _NOISE_AMPLITUDES) / noise.std())


def _match_gray_statistics(texture: Array, target_mean: float, target_std: float) -> Array:
    """Scale to uint8. Clipping changes the mean and standard deviation, so gain and offset are solved iteratively."""
    texture = (texture - texture.mean()) / texture.std()
    sample = texture[:: 1 + texture.size // 4000]
    offset, gain = target_mean, target_std
    for _ in range(12):
        gray_levels = np.clip(offset + gain * sample, 0, 255)
        offset, gain = offset + target_mean - gray_levels.mean(), gain * target_std / gray_levels.std()
    return np.asarray(np.clip(np.rint(offset + gain * texture), 0, 255), np.uint8)
