"""Synthetic fingerprints with ground-truth minutiae."""

import cv2
import numpy as np

from fvedge.runtime.utils.arrays import Array


class Fingerprint:
    """A loop or whorl ridge pattern, modeled as a cosine wave with a phase singularity at each minutia.

    Points are complex numbers x + iy, in pixels at 500 dpi.

    Args:
        seed: Determines the identity of the finger.
        minutia_count: The maximum number of minutiae.
    """

    def __init__(self, seed: int, minutia_count: int = 32) -> None:
        rng = np.random.default_rng([seed, 0xF1])
        self._core = complex(*rng.uniform(-30, 30, 2))
        self._pattern_rotation = np.exp(1j * rng.uniform(-0.6, 0.6))
        self._is_whorl = rng.random() < 0.4
        self._period = rng.uniform(8.5, 10)
        self._warp_frequencies = rng.normal(0, 0.01, (4, 2))
        self._warp_phases = rng.uniform(0, 2 * np.pi, 4)
        minutiae: list[complex] = []
        for _ in range(50 * minutia_count):
            normalized_point = complex(*rng.uniform(-1, 1, 2))
            point = complex(95 * normalized_point.real, 130 * normalized_point.imag)
            if (
                len(minutiae) < minutia_count
                and abs(normalized_point) < 1
                and all(abs(point - neighbor) > 22 for neighbor in [*minutiae, self._core])
            ):
                minutiae.append(point)
        self._minutiae = np.array(minutiae, complex)

    def capture(self, seed: int, shape: tuple[int, int] = (380, 320), dpi: int = 500) -> Array:
        """Render one impression, with dark ridges on a white background.

        Args:
            seed: Determines the rotation, translation and noise.
            shape: The (height, width) of the image.
            dpi: The sensor resolution.

        Returns:
            uint8 (height, width).
        """
        transform, center = self._sample_pose(seed, shape, dpi)
        y, x = np.indices(shape)
        points = ((x + 1j * y - center) / transform).astype(np.complex64)
        core_offset = (points - self._core) * self._pattern_rotation
        axial_offset = core_offset.imag if self._is_whorl else np.minimum(core_offset.imag, 0.08 * core_offset.imag)
        distance = np.hypot(core_offset.real, 0.85 * axial_offset)
        for (frequency_x, frequency_y), warp_phase in zip(self._warp_frequencies, self._warp_phases, strict=True):
            distance += 6 * np.sin(frequency_x * points.real + frequency_y * points.imag + warp_phase)
        phase = 2 * np.pi / self._period * distance
        for index, minutia in enumerate(self._minutiae):
            phase += (-1) ** index * np.angle(points - np.complex64(minutia))
        pressure = np.clip(8 * (1 - np.hypot(points.real / 130, points.imag / 170)), 0, 1)
        ridge_intensity = pressure * (0.5 + 0.5 * np.tanh(2 * np.cos(phase)))
        noise = cv2.GaussianBlur(np.random.default_rng([seed, 0xF2]).normal(0, 0.2, shape), (0, 0), 0.8)
        return np.asarray(np.clip(245 - 200 * ridge_intensity * (1 + noise), 0, 255), np.uint8)

    def get_minutiae(self, seed: int, shape: tuple[int, int] = (380, 320), dpi: int = 500) -> Array:
        """Return the minutiae of `capture(seed, shape, dpi)`, as float64 (N, 2) pixel coordinates (x, y)."""
        transform, center = self._sample_pose(seed, shape, dpi)
        points = self._minutiae * transform + center
        return np.column_stack([points.real, points.imag])

    @staticmethod
    def _sample_pose(seed: int, shape: tuple[int, int], dpi: int) -> tuple[complex, complex]:
        """Return the scaled rotation and the translation that map finger coordinates to image coordinates."""
        angle, shift_x, shift_y = np.random.default_rng([seed, 0xF3]).uniform(-1, 1, 3)
        return dpi / 500 * np.exp(0.15j * angle), complex(shape[1] / 2 + 12 * shift_x, shape[0] / 2 + 12 * shift_y)
