"""An `Extractor` and a `Matcher` that take their numbers from the fused graph. Their base classes apply the rules."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fvedge.runtime.accelerator.fused_backend import MAX_CAPACITIES
from fvedge.runtime.accelerator.resident_gallery import HostGallery
from fvedge.runtime.accelerator.startup_check import create_fused_stage
from fvedge.runtime.extraction import (
    Extractor,
    Features,
    Outline,
    Probe,
    Stage,
    Template,
    check_placement,
    record_stage,
)
from fvedge.runtime.inference import InferencePipeline, Model, registry
from fvedge.runtime.matching import Matcher
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video.images import MAX_DOWNSCALED_PIXEL_COUNT


class FusedExtractor(Extractor):
    """An `Extractor` that also searches a gallery while a GPU backend is active. It has the same arguments.

    Attributes:
        gallery: The fingers to search. `FusedMatcher` updates it.
    """

    def __init__(self, model: Model, backend: str | None, cache_directory: Path | None, background_build: bool) -> None:
        super().__init__(model, "cpu")
        self.pipeline = InferencePipeline(model, backend, cache_directory, background_build, create_fused_stage(model))
        self.gallery = HostGallery()
        self._similarities: dict[int, list[float]] = {}
        self._searched_probe: tuple[Template, HostGallery, int] | None = None  # with the gallery's revision

    def create_probe(self, frame: Array, outline: Outline | None = None) -> Probe:
        """See `Extractor.create_probe`."""
        self._searched_probe, self._similarities = None, {}
        probe = super().create_probe(frame, outline)
        self._searched_probe = probe.template, self.gallery, self.gallery.revision
        return probe

    def get_similarities(self, probe: Template) -> dict[int, list[float]]:
        """Return `FusedResult.similarities` if `probe` is the latest and the gallery is unchanged, else nothing."""
        return self._similarities if self._searched_probe == (probe, self.gallery, self.gallery.revision) else {}

    def _compute_features(self, gray: Array, outline: Outline | None) -> Features:
        stage = self.pipeline.primary_stage
        stage.raise_startup_error()
        fits_graph = gray.size <= MAX_DOWNSCALED_PIXEL_COUNT and self.gallery.fits_capacities(MAX_CAPACITIES)
        if not (stage.is_on_gpu and fits_graph):
            return super()._compute_features(gray, outline)
        result = stage(gray, outline, self.gallery)
        embedding, vein_map = record_stage(Stage.ENCODING, [result.embedding, result.vein_map])
        outline = outline or record_stage(Stage.PLACEMENT_CHECK, check_placement(gray, result.outline))
        self._similarities = result.similarities
        return Features(outline, embedding, vein_map, result.pad_features)


class FusedMatcher(Matcher):
    """A `Matcher` that reuses the search of `extractor`. The CPU computes whatever that search does not contain.

    Args:
        extractor: Searches this matcher's fingers from now on.
    """

    def __init__(self, extractor: FusedExtractor) -> None:
        super().__init__(extractor.get_search_backend())
        self._extractor = extractor
        self._gallery = extractor.gallery = HostGallery()

    def add_finger(self, key: int, person: str, templates: Sequence[Template]) -> None:
        """See `Matcher.add_finger`."""
        super().add_finger(key, person, templates)
        self._gallery.set_finger(key, templates)

    def remove_finger(self, key: int) -> None:
        """See `Matcher.remove_finger`."""
        super().remove_finger(key)
        self._gallery.set_finger(key, ())

    def _get_similarities(self, probe: Template) -> dict[int, list[float]]:
        return self._extractor.get_similarities(probe) if self._extractor.gallery is self._gallery else {}

    def _find_candidates(self, probe: Template, excluded_person: str | None) -> list[int]:
        if excluded_person is None and (similarities := self._get_similarities(probe)):
            return list(similarities)
        return super()._find_candidates(probe, excluded_person)

    def _compare_references(self, probe: Template, references: Sequence[tuple[int, int]]) -> Array:
        similarities = self._get_similarities(probe)
        try:
            return np.array([similarities[key][index] for key, index in references], np.float32)
        except LookupError:
            return super()._compare_references(probe, references)


def create_extractor(
    model: Model, backend: str | None = None, cache_directory: Path | None = None, background_build: bool = False
) -> Extractor:
    """Return a `FusedExtractor` if `backend` allows the fused graph, else an `Extractor`. See that for details."""
    extractor_class = FusedExtractor if registry.is_fused_request(backend) else Extractor
    return extractor_class(model, backend, cache_directory, background_build)


def create_matcher(extractor: Extractor) -> Matcher:
    """Return an empty matcher that uses the backends of `extractor`."""
    return FusedMatcher(extractor) if isinstance(extractor, FusedExtractor) else Matcher(extractor.get_search_backend())
