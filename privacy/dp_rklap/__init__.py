"""dp-rklap: Laplace noise in bands that follow the minutiae. `fvedge.privacy.protect` runs the steps in order.

Step numbers refer to docs/privacy.md, and bracketed numbers to paragraphs of the patent application.
Every intermediate result identifies the finger, so none is included in a release.
"""

from fvedge.privacy.dp_rklap.budget import (
    NOISE_FRACTION,
    ORDERING_FRACTION,
    allocate_budget,
    compute_noise_scale,
    order_bands,
)
from fvedge.privacy.dp_rklap.minutiae import extract_minutiae, thin_ridges
from fvedge.privacy.dp_rklap.noise import add_band_noise, add_laplace_noise
from fvedge.privacy.dp_rklap.regions import Region, cluster_minutiae, compute_boxes, compute_union_mask, fit_bands
from fvedge.privacy.dp_rklap.ridges import (
    OrientationField,
    compute_periodicity,
    enhance_ridges,
    estimate_orientation_field,
)

__all__ = [
    "NOISE_FRACTION",
    "ORDERING_FRACTION",
    "OrientationField",
    "Region",
    "add_band_noise",
    "add_laplace_noise",
    "allocate_budget",
    "cluster_minutiae",
    "compute_boxes",
    "compute_noise_scale",
    "compute_periodicity",
    "compute_union_mask",
    "enhance_ridges",
    "estimate_orientation_field",
    "extract_minutiae",
    "fit_bands",
    "order_bands",
    "thin_ridges",
]
