"""Images of the intermediate results of `protect`."""

import cv2
import numpy as np

from fvedge.evaluation.privacy_audit.baselines import BASELINE_METHODS, compute_noise_regions
from fvedge.privacy import DEFAULT_EPSILON, protect, validate_fingerprint
from fvedge.privacy.dp_rklap import Region, compute_union_mask, enhance_ridges, thin_ridges
from fvedge.runtime.utils.arrays import Array

_MINUTIA_COLOR_BGR = (0, 94, 213)
_REGION_COLOR_BGR = (233, 180, 86)


def render_steps(gray: Array) -> dict[str, Array]:
    """Render each step of `protect` at the default epsilon.

    Args:
        gray: uint8 (height, width). Use a synthetic fingerprint: every image but the last identifies the finger.

    Returns:
        Captioned uint8 BGR images by step name, in processing order.

    Raises:
        InvalidInputError: `gray` is not a fingerprint.
    """
    field = validate_fingerprint(gray)
    noise_regions = compute_noise_regions(field)
    enhanced = enhance_ridges(field)
    skeleton_image = 255 - 255 * thin_ridges(field, enhanced)

    def render_overlay(regions: list[Region]) -> Array:
        overlay: Array = cv2.cvtColor(np.maximum(skeleton_image, 130), cv2.COLOR_GRAY2BGR)
        region_mask = compute_union_mask(regions, gray.shape)
        overlay[region_mask] = np.minimum(overlay[region_mask], _REGION_COLOR_BGR)
        for x, y in noise_regions.minutiae.tolist():
            cv2.circle(overlay, (x, y), 4, _MINUTIA_COLOR_BGR, 2)
        return overlay

    ridge_mask = (enhanced < 0) & (field.upsample_cells(field.foreground) > 0.5)
    images = {
        "original": gray,
        "enhanced": np.where(ridge_mask, 0, 255).astype(np.uint8),
        "thinned": skeleton_image,
        "minutiae": render_overlay([]),
        "clusters and boxes": render_overlay(noise_regions.boxes),
        "bands": render_overlay(noise_regions.bands),
        "dp-rklap (--matchable)": BASELINE_METHODS["dp-rklap"](gray, noise_regions, DEFAULT_EPSILON),
        "synthesized (default)": cv2.resize(protect(gray).image, gray.shape[::-1]),
    }
    return {name: _add_caption(image, name) for name, image in images.items()}


def _add_caption(image: Array, caption: str) -> Array:
    bgr_image = image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    padded = cv2.copyMakeBorder(bgr_image, 30, 4, 4, 4, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    return cv2.putText(padded, caption, (6, 21), cv2.FONT_HERSHEY_SIMPLEX, 0.65, (0, 0, 0), 1, cv2.LINE_AA)
