"""The host code of the fused graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fvedge.runtime.accelerator import layout
from fvedge.runtime.accelerator.resident_gallery import HostGallery, ResidentGallery
from fvedge.runtime.extraction import Outline
from fvedge.runtime.extraction.finger_detector import MIN_FINGER_LOGIT
from fvedge.runtime.inference import Backend, RunnerFactory
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video.images import MAX_DOWNSCALED_PIXEL_COUNT

MAX_CAPACITIES = {axis: maximum for axis, (_, _, maximum) in layout.CAPACITY_RANGES.items()}
_GROWTH_FACTOR = 1.5


@dataclass(frozen=True, eq=False)
class FusedResult:
    """The results for one frame. No check has been applied to them.

    Attributes:
        outline: The finger's outline, or None if there is no finger. The other results are then meaningless.
        embedding: float32, shape (1, EMBEDDING_SIZE).
        vein_map: float32, shape (1, *MAP_SHAPE).
        pad_features: float32, shape (PAD_FEATURE_COUNT,).
        similarities: The similarity of each template of each candidate, by key, with the nearest candidate first.
    """

    outline: Outline | None
    embedding: Array
    vein_map: Array
    pad_features: Array
    similarities: dict[int, list[float]]


# (downscaled frame, its outline if known, gallery) -> result
FusedBackend: TypeAlias = Backend[[Array, Outline | None, HostGallery], FusedResult]


class GraphBackend:
    """A `FusedBackend` that runs the fused graph.

    Args:
        open_runner: Loads the graph. It is called again with larger tensors when the gallery outgrows them.
        validate_backend: Raises unless its argument reproduces the CPU's results. Called for each larger runner.

    Attributes:
        name: The registry name of the runner.
    """

    def __init__(self, open_runner: RunnerFactory, validate_backend: Callable[[FusedBackend], Any]) -> None:
        self._open_runner, self._validate_backend = open_runner, validate_backend
        self._pixels = np.zeros(MAX_DOWNSCALED_PIXEL_COUNT, np.uint8)
        self._allocate_tensors(HostGallery())
        self.name = self._runner.name

    def __call__(self, gray: Array, outline: Outline | None, gallery: HostGallery) -> FusedResult:
        if not gallery.fits_capacities(self._capacities):
            self._runner.close()
            self._allocate_tensors(gallery)
            self._validate_backend(self)  # other shapes may select other kernels
        self._resident_gallery.synchronize_rows(gallery)
        self._pixels[: gray.size] = gray.ravel()
        parameters = np.array([*gray.shape, *layout.encode_outline(outline, MIN_FINGER_LOGIT + 1)], np.float32)
        outputs = self._runner(self._pixels, parameters)
        embedding, vein_map, outline_vector, candidate_rows, similarities, pad_features = outputs
        if outline is None:
            finger_logit, outline = layout.decode_outline(outline_vector)
            if not finger_logit > MIN_FINGER_LOGIT:  # also true for NaN
                return FusedResult(None, embedding, vein_map, pad_features, {})
        keys = map(self._resident_gallery.keys_by_row.get, candidate_rows.tolist())
        similarities_by_key = {
            key: values[: len(gallery.fingers[key])]
            for key, values in zip(keys, similarities.tolist(), strict=True)
            if key is not None
        }
        return FusedResult(outline, embedding, vein_map, pad_features, similarities_by_key)

    def close(self) -> None:
        """Release the device resources."""
        self._runner.close()

    def _allocate_tensors(self, gallery: HostGallery) -> None:
        capacities = {
            axis: min(max(int(_GROWTH_FACTOR * size), layout.CAPACITY_RANGES[axis][0]), MAX_CAPACITIES[axis])
            for axis, size in gallery.get_sizes().items()
        }
        shapes = {tensor.name: (capacities[tensor.axis], *tensor.row_shape) for tensor in layout.RESIDENT_TENSORS}
        self._runner = self._open_runner(shapes)
        self._capacities, self._resident_gallery = capacities, ResidentGallery(self._runner, capacities)
