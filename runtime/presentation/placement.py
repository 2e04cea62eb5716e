"""Comparison of two frames for the same placement of a finger, as opposed to the same finger."""

from dataclasses import dataclass

import cv2
import numpy as np

from fvedge.runtime.extraction import Outline
from fvedge.runtime.utils.arrays import Array

# On SDUMLA-HMT, a frame scored at least 0.88 against itself with added noise, another exposure or a shift of 1%.
MIN_PLACEMENT_CORRELATION = 0.8
_IMAGE_SIZE = (128, 128)
_MAX_SHIFT_PX = 1  # at _IMAGE_SIZE; a resting finger drifts
_EDGE_MARGIN_PX = 5  # the finger's edges and the housing are alike in all placements
_BAND_SIGMAS_PX = (1.0, 2.5)
_SATURATION_LEVEL = 250
_MIN_PIXEL_COUNT = 200
_MIN_SIGNAL_FRACTION = 0.1  # limits the correction for noise


@dataclass(frozen=True, eq=False)
class Placement:
    """The texture of a finger in sensor coordinates. It is independent of the exposure.

    Attributes:
        texture: The band-pass filtered logarithm of the frame, float32 of `_IMAGE_SIZE`.
        noise: A sample of the sensor noise in `texture`.
        mask: True for the unsaturated pixels inside the finger.
    """

    texture: Array
    noise: Array
    mask: Array

    @classmethod
    def from_frame(cls, gray: Array, outline: Outline) -> "Placement":
        """Compute the placement of the finger with `outline` in the uint8 frame `gray`."""
        # The two colors of a checkerboard have the same texture and independent noise.
        signs = 1 - 2 * (np.indices(gray.shape).sum(axis=0) % 2)
        image, noise = (
            cv2.resize(pixels.astype(np.float32), _IMAGE_SIZE, interpolation=cv2.INTER_AREA)
            for pixels in (gray, (gray - cv2.blur(gray.astype(np.float32), (2, 2))) * signs)
        )
        finger_mask = outline.to_mask(gray.shape)
        mask = cv2.resize(finger_mask, _IMAGE_SIZE) * (image < _SATURATION_LEVEL)
        mask = cv2.erode(mask, np.ones((2 * _EDGE_MARGIN_PX + 1,) * 2, np.uint8))
        return cls(_filter_band(np.log1p(image)), _filter_band(noise / (1 + image)), mask > 0)

    def compute_correlation(self, other: "Placement") -> float:
        """Return the highest correlation with `other` over small shifts, or 0 if the fingers barely overlap.

        It is corrected for the attenuation by noise, so that a dim frame does not appear to be another placement.
        """
        mask = self.mask & other.mask
        if np.count_nonzero(mask) < _MIN_PIXEL_COUNT:
            return 0.0
        shifts = range(-_MAX_SHIFT_PX, _MAX_SHIFT_PX + 1)
        samples = np.array([np.roll(other.texture, (y, x), (0, 1))[mask] for y in shifts for x in shifts])
        reference = self.texture[mask]
        norms = np.linalg.norm(samples, axis=1) * np.linalg.norm(reference)
        correlation = (samples @ reference / np.maximum(norms, 1e-9)).max()
        return float(correlation / np.sqrt(self._get_signal_fraction(mask) * other._get_signal_fraction(mask)))

    def _get_signal_fraction(self, mask: Array) -> float:
        noise_fraction = self.noise[mask].var() / max(self.texture[mask].var(), 1e-12)
        return max(1 - float(noise_fraction), _MIN_SIGNAL_FRACTION)


def _filter_band(image: Array) -> Array:
    fine, coarse = (cv2.GaussianBlur(image, (0, 0), sigma) for sigma in _BAND_SIGMAS_PX)
    return fine - coarse
