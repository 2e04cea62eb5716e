"""NIST NBIS as an independent matcher: MINDTCT extracts minutiae, and Bozorth3 compares them."""

import functools
from typing import Any

import cv2
import numpy as np

from fvedge.runtime.errors import MissingDependencyError
from fvedge.runtime.utils.arrays import Array

MATCH_THRESHOLD = 40  # The conventional Bozorth3 threshold.


class NbisTemplate:
    """The minutiae that MINDTCT extracts from an image.

    Args:
        gray: uint8 (height, width).

    Raises:
        MissingDependencyError: NBIS is not installed.
    """

    def __init__(self, gray: Array) -> None:
        self._template = load_extractor().extract_minutiae(cv2.imencode(".png", gray)[1].tobytes())

    @functools.cached_property
    def minutiae(self) -> Array:
        """float64 (N, 4): x, y, angle in degrees, and reliability from 0 to 1."""
        rows = [(minutia.x(), minutia.y(), minutia.angle(), minutia.reliability()) for minutia in self._template.get()]
        return np.array(rows, float).reshape(-1, 4)

    def compute_score(self, reference: "NbisTemplate") -> int:
        """Return the Bozorth3 similarity score against `reference`."""
        return int(self._template.compare(reference._template))


@functools.cache
def load_extractor() -> Any:
    """Return the cached NBIS extractor.

    Raises:
        MissingDependencyError: NBIS is not installed.
    """
    try:
        import nbis
    except ImportError as error:
        raise MissingDependencyError(
            "The privacy audit requires NBIS; on x86-64, install it with `pip install 'fvedge[audit]'`."
        ) from error
    return nbis.new_nbis_extractor(
        nbis.NbisExtractorSettings(
            min_quality=0.0, get_center=False, check_fingerprint=False, compute_nfiq2=False, ppi=None
        )
    )
