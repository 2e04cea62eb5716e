"""Step 1, first part: estimate the ridge period, orientation and foreground, and enhance the ridges."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from fvedge.runtime.utils.arrays import Array

# In pixels. The adult ridge period is 7 to 12 pixels at 500 dpi; this range also covers 250 and 1000 dpi.
CANDIDATE_PERIODS = np.geomspace(4, 24, 37)
_PATCH_SIZE = 128
_STRIP_HEIGHT = 48
# In gray levels. A lower amplitude is below the noise floor of an 8-bit sensor.
_MIN_RIDGE_AMPLITUDE = 1.0
# Filter taps, as {offset in ridge periods: weight}.
_GAUSSIAN_TAPS = {-0.8: 0.33, -0.5: 0.61, -0.25: 0.88, 0: 1, 0.25: 0.88, 0.5: 0.61, 0.8: 0.33}
_COSINE_TAPS = {-0.5: -0.5, 0: 1, 0.5: -0.5}
_BOX_TAPS = dict.fromkeys((-0.6, -0.3, 0, 0.3, 0.6), 1.0)


@dataclass(frozen=True, eq=False)
class OrientationField:
    """The ridge structure of one image, on a grid of square cells.

    Attributes:
        period: The ridge period, in pixels.
        cell_size: The side length of a cell, in pixels.
        bandpassed: float32 (height, width), the image band-pass filtered around the ridge frequency.
        double_angle: float32 (rows, columns, 2), (cos 2θ, sin 2θ) of the ridge normal, weighted by gradient energy.
        coherence: float32 (rows, columns), from 0 for isotropic texture to 1 for a single orientation.
        foreground: bool (rows, columns), true where the finger covers the cell.
    """

    period: float
    cell_size: int
    bandpassed: Array
    double_angle: Array
    coherence: Array
    foreground: Array

    def upsample_cells(self, cells: Array) -> Array:
        """Interpolate a per-cell map to the image size, as float32."""
        return cv2.resize(np.asarray(cells, np.float32), self.bandpassed.shape[::-1], interpolation=cv2.INTER_LINEAR)

    def pool_pixels(self, pixels: Array) -> Array:
        """Average a per-pixel map over each cell, as float32."""
        return _pool_cells(np.asarray(pixels, np.float32), self.cell_size)

    @cached_property
    def strips(self) -> list[tuple[tuple[slice, slice], Array, Array]]:
        """Windows that cover the foreground, each with the x and y components of its ridge normals, one period long.

        Filtering by strip skips the background and improves cache locality, which halves the run time.
        """
        double_angle = _apply_gaussian_blur(self.double_angle, 0.5 * self.period / self.cell_size)
        cosine, sine = self.upsample_cells(double_angle[..., 0]), self.upsample_cells(double_angle[..., 1])
        dilated_mask = self.upsample_cells(cv2.dilate(self.foreground.astype(np.uint8), np.ones((5, 5), np.uint8))) > 0
        strips = []
        for top in range(0, len(dilated_mask), _STRIP_HEIGHT):
            rows = slice(top, min(top + _STRIP_HEIGHT, len(dilated_mask)))
            if len(columns := np.flatnonzero(dilated_mask[rows].any(axis=0))):
                window = rows, slice(columns[0], columns[-1] + 1)
                angle = cv2.phase(cosine[window], sine[window]) / 2
                strips.append((window, self.period * np.cos(angle), self.period * np.sin(angle)))
        return strips


def estimate_orientation_field(gray: Array, period: float | None = None) -> OrientationField:
    """Estimate the ridge orientation from the structure tensor of the band-pass filtered image.

    Args:
        gray: uint8 (height, width).
        period: The ridge period in pixels, or None to estimate it.

    Returns:
        The orientation field, with cells of half a period.
    """
    period = period or _estimate_ridge_period(gray)
    cell_size = max(2, round(period / 2))
    image = gray.astype(np.float32)
    bandpassed = _apply_gaussian_blur(image, period / 9) - _apply_gaussian_blur(image, period / 3)
    dx, dy = cv2.Sobel(bandpassed, cv2.CV_32F, 1, 0), cv2.Sobel(bandpassed, cv2.CV_32F, 0, 1)
    xx, yy, xy = (
        _apply_gaussian_blur(_pool_cells(product, cell_size), 0.8 * period / cell_size)
        for product in (dx * dx, dy * dy, dx * dy)
    )
    double_angle = np.dstack([xx - yy, 2 * xy])
    coherence = np.hypot(xx - yy, 2 * xy) / (xx + yy + 1e-3)
    amplitude = np.sqrt(_apply_gaussian_blur(_pool_cells(bandpassed * bandpassed, cell_size), 0.5 * period / cell_size))
    texture_mask = amplitude > max(_MIN_RIDGE_AMPLITUDE, 0.22 * float(np.percentile(amplitude, 97)))
    return OrientationField(period, cell_size, bandpassed, double_angle, coherence, _segment_foreground(texture_mask))


def enhance_ridges(field: OrientationField) -> Array:
    """Apply a Gabor filter that is steered to the orientation at each pixel.

    The kernel separates into a Gaussian along the ridge and a cosine across it. Sampling along those two lines
    is much faster than a filter bank.

    Args:
        field: The orientation field of the fingerprint.

    Returns:
        float32 (height, width), negative on ridges and positive in valleys.
    """
    smoothed = _apply_steered_filter(field, field.bandpassed, _GAUSSIAN_TAPS)
    enhanced = _apply_steered_filter(field, smoothed, _COSINE_TAPS, across_ridges=True)
    return _apply_gaussian_blur(enhanced, field.period / 9)


def compute_periodicity(field: OrientationField) -> Array:
    """Compute the local autocorrelation at a lag of one period across the ridges.

    Args:
        field: The orientation field of the image.

    Returns:
        float32 (rows, columns) in [-1, 1]. An isolated edge or vein scores near 0.
    """
    smoothed = _apply_steered_filter(field, field.bandpassed, _BOX_TAPS)
    lagged, leading = (
        _apply_steered_filter(field, smoothed, {offset: 1}, across_ridges=True) for offset in (-0.5, 0.5)
    )
    cross_energy = 2 * _apply_gaussian_blur(field.pool_pixels(lagged * leading), 2)
    total_energy = _apply_gaussian_blur(field.pool_pixels(lagged * lagged) + field.pool_pixels(leading * leading), 2)
    correlation: Array = cross_energy / (total_energy + 1e-3)
    return correlation


def _estimate_ridge_period(gray: Array) -> float:
    """Return the dominant wavelength in pixels, from the power spectra of overlapping patches."""
    size = min(_PATCH_SIZE, *gray.shape)
    window = cv2.createHanningWindow((size, size), cv2.CV_32F)
    tops, lefts = (np.linspace(0, length - size, min(6, length * 3 // (2 * size))).astype(int) for length in gray.shape)
    power = np.zeros((size, size), np.float32)
    for top in tops:
        for left in lefts:
            patch = gray[top : top + size, left : left + size].astype(np.float32)
            spectrum = cv2.dft((patch - patch.mean()) * window, flags=cv2.DFT_COMPLEX_OUTPUT)
            power += spectrum[..., 0] ** 2 + spectrum[..., 1] ** 2
    frequencies = np.fft.fftfreq(size)
    radial_bins = np.rint(np.hypot(frequencies[:, None], frequencies) * size).astype(int).ravel()
    # Edges and shading dominate low frequencies. This weight keeps the ridge peak highest in smudged FVC images.
    energy = np.bincount(radial_bins, power.ravel()) * np.arange(radial_bins.max() + 1) ** 1.3
    smoothed = np.convolve(energy, [1, 2, 3, 2, 1], "same")
    return float(CANDIDATE_PERIODS[np.interp(size / CANDIDATE_PERIODS, np.arange(len(smoothed)), smoothed).argmax()])


def _segment_foreground(texture_mask: Array) -> Array:
    """Close creases, then remove regions that are narrower than several ridges."""
    closing_kernel, opening_kernel = (cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size)) for size in (3, 9))
    closed = cv2.morphologyEx(texture_mask.astype(np.uint8), cv2.MORPH_CLOSE, closing_kernel)
    opened = cv2.morphologyEx(closed, cv2.MORPH_OPEN, opening_kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    return opened > 0


def _apply_steered_filter(
    field: OrientationField, image: Array, taps: dict[float, float], across_ridges: bool = False
) -> Array:
    """Apply a 1-D filter along or across the local ridge orientation."""
    filtered = np.zeros_like(image)
    for window, normal_x, normal_y in field.strips:
        step_x, step_y = (normal_x, normal_y) if across_ridges else (-normal_y, normal_x)
        y, x = (np.arange(span.start, span.stop, dtype=np.float32) for span in window)
        for offset, weight in taps.items():
            coordinates = x + offset * step_x, y[:, None] + offset * step_y
            filtered[window] += weight * cv2.remap(image, *coordinates, cv2.INTER_LINEAR)
    return filtered


def _apply_gaussian_blur(image: Array, sigma: float) -> Array:
    kernel_size = 2 * int(np.ceil(2.5 * sigma)) + 1
    return cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma)


def _pool_cells(image: Array, cell_size: int) -> Array:
    rows, columns = image.shape[0] // cell_size, image.shape[1] // cell_size
    return cv2.resize(image[: rows * cell_size, : columns * cell_size], (columns, rows), interpolation=cv2.INTER_AREA)
