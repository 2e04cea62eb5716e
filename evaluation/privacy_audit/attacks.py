"""Re-identification attacks. Each scores a released image (the probe) against an attacker's reference image."""

from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np

from fvedge.evaluation.privacy_audit.bozorth import NbisTemplate
from fvedge.privacy import (
    DEFAULT_POSITION,
    RandomizedResponseConfig,
    decode_attributes,
    measure_attributes,
    normalize_attributes,
)
from fvedge.privacy.dp_rklap import enhance_ridges, estimate_orientation_field
from fvedge.runtime.utils.arrays import Array

_ROTATIONS_DEG = (-24, -16, -8, 0, 8, 16, 24)
# Strides are in image pixels, and patch sizes in samples.
_RIDGE_STRIDE, _RIDGE_PATCH_SIZE = 3, 44
_ORIENTATION_STRIDE, _ORIENTATION_PATCH_SIZE = 8, 24


def denoise_image(gray: Array) -> Array:
    """Detect the noisy regions, smooth them, and restore the contrast of their residual ridges.

    Args:
        gray: uint8 (height, width).

    Returns:
        uint8 (height, width), unchanged outside the noisy regions.
    """
    image = gray.astype(np.float32)
    noise_mask = cv2.blur(cv2.absdiff(gray, cv2.medianBlur(gray, 3)), (7, 7)) > 20
    smoothed = cv2.GaussianBlur(image, (0, 0), 1.7)
    weight = noise_mask.astype(np.float32)
    local_mean = cv2.blur(smoothed * weight, (19, 19)) / (cv2.blur(weight, (19, 19)) + 1e-3)
    restored = cv2.blur(image, (19, 19)) + 2.5 * (smoothed - local_mean)
    return np.where(noise_mask, np.clip(restored, 0, 255), image).astype(np.uint8)


class AttackFeatures:
    """The features of one image that the attacks compare.

    Args:
        gray: uint8 (height, width).
        config: The randomized response configuration, if the image is synthesized.

    Raises:
        MissingDependencyError: NBIS is not installed.
    """

    def __init__(self, gray: Array, config: RandomizedResponseConfig | None = None) -> None:
        denoised = denoise_image(gray)
        self.template, self.denoised_template = NbisTemplate(gray), NbisTemplate(denoised)
        field = estimate_orientation_field(denoised)
        foreground = field.upsample_cells(field.foreground)
        self.ridge_map = _downsample_image(np.sign(enhance_ridges(field)) * foreground, _RIDGE_STRIDE)
        unit_vectors = field.double_angle / (np.linalg.norm(field.double_angle, axis=2, keepdims=True) + 1e-6)
        orientation_map = field.upsample_cells(unit_vectors) * foreground[..., None]
        self.orientation_map = _downsample_image(orientation_map, _ORIENTATION_STRIDE)
        attributes = measure_attributes(denoised, field.period)
        self.center = np.array([attributes.across * gray.shape[1], attributes.down * gray.shape[0]])
        self.attributes = decode_attributes(gray, config) if config else normalize_attributes(attributes)
        self.is_reported = self.attributes != DEFAULT_POSITION

    @cached_property
    def ridge_patches(self) -> list[Array]:
        """The central patch of the ridge map at each rotation."""
        center = self.center / _RIDGE_STRIDE
        return [_extract_rotated_patch(self.ridge_map, center, angle, _RIDGE_PATCH_SIZE) for angle in _ROTATIONS_DEG]

    @cached_property
    def orientation_patches(self) -> list[Array]:
        """The central patch of the orientation map at each rotation. Double-angle vectors rotate by twice the angle."""
        center = self.center / _ORIENTATION_STRIDE
        return [
            cv2.transform(
                _extract_rotated_patch(self.orientation_map, center, angle, _ORIENTATION_PATCH_SIZE),
                cv2.getRotationMatrix2D((0, 0), 2 * angle, 1),
            )
            for angle in _ROTATIONS_DEG
        ]


def _compute_max_correlation(patches: list[Array], reference_map: Array) -> float:
    """Return the maximum normalized cross-correlation over all rotations and translations."""
    margin = len(patches[0]) // 2
    padded = cv2.copyMakeBorder(reference_map, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    energy = cv2.matchTemplate(padded * padded, np.ones_like(patches[0]), cv2.TM_CCORR)
    scale = np.sqrt(np.maximum(energy, 0.5 * energy.max()) + 1e-6)  # The lower bound penalizes small overlaps.
    return max(
        float((cv2.matchTemplate(padded, patch, cv2.TM_CCORR) / scale).max() / (np.linalg.norm(patch) + 1e-6))
        for patch in patches
    )


def _compare_attributes(probe: AttackFeatures, reference: AttackFeatures) -> float:
    """Return the negative squared distance. For ε < 1.5 it ranks by likelihood, the optimal attack on synthesis."""
    return -float(((probe.attributes - reference.attributes)[probe.is_reported] ** 2).sum())


# The names are keys of `fvedge audit --json`. A higher score indicates the same finger.
NBIS_ATTACKS = ("NBIS", "NBIS after cleaning")
ATTACKS: dict[str, Callable[[AttackFeatures, AttackFeatures], float]] = {
    "NBIS": lambda probe, reference: probe.template.compute_score(reference.template),
    "NBIS after cleaning": lambda probe, reference: probe.denoised_template.compute_score(reference.template),
    "ridge correlation": lambda probe, reference: _compute_max_correlation(probe.ridge_patches, reference.ridge_map),
    "orientation field": lambda probe, reference: _compute_max_correlation(
        probe.orientation_patches, reference.orientation_map
    ),
    "traits": _compare_attributes,
}


def _downsample_image(image: Array, stride: int) -> Array:
    return cv2.resize(image, None, fx=1 / stride, fy=1 / stride, interpolation=cv2.INTER_AREA)


def _extract_rotated_patch(image: Array, center: Array, angle_deg: float, size: int) -> Array:
    matrix: Array = cv2.getRotationMatrix2D(center.tolist(), angle_deg, 1)
    matrix[:, 2] += size / 2 - np.rint(center)
    return cv2.warpAffine(image, matrix, (size, size))
