"""The comparison with the OpenCV path that a fused backend must pass before it is used."""

from pathlib import Path

import cv2
import numpy as np

from fvedge.runtime.accelerator.fused_backend import FusedBackend, FusedResult, GraphBackend
from fvedge.runtime.accelerator.layout import CAPACITY_RANGES, MAX_TEMPLATES_PER_FINGER
from fvedge.runtime.accelerator.resident_gallery import HostGallery
from fvedge.runtime.errors import BackendError
from fvedge.runtime.extraction import (
    KEYPOINT_POSITIONS,
    Outline,
    Template,
    compute_mean_embedding,
    detect_finger,
    extract_roi,
)
from fvedge.runtime.extraction.pad_features import PAD_FEATURE_COUNT, compute_pad_features
from fvedge.runtime.inference import BackendSelector, FusedStage, GraphSpec, Model, Session
from fvedge.runtime.matching import compute_similarities
from fvedge.runtime.matching.matcher import CANDIDATE_COUNT
from fvedge.runtime.sobel import enhance
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import read_image

TEST_FRAME_PATH = Path(__file__).parents[1] / "assets" / "test_frame.png"  # a synthetic finger
# Relative errors. A GPU's outline differs by a fraction of a pixel, so its ROI has other rounding errors. On a
# synthetic frame, such a difference changed the vein map by 4%.
OUTLINE_TOLERANCE = 0.005
RESAMPLING_TOLERANCE = 0.1
PAD_TOLERANCE = 0.03  # of the exponential of each feature
SIMILARITY_TOLERANCE = 0.01  # of 1 + the similarity; about 0.2 in score at the threshold
_TEMPLATE_COUNTS = (MAX_TEMPLATES_PER_FINGER, 3, *[1] * (CANDIDATE_COUNT - 2))  # of the test gallery's candidates


class ReferenceBackend:
    """A `FusedBackend` of the CPU's stages, with an exact candidate search.

    Args:
        model: The model to run.
    """

    name = Session.name

    def __init__(self, model: Model) -> None:
        self._model = model

    def __call__(self, gray: Array, outline: Outline | None, gallery: HostGallery) -> FusedResult:
        if not (outline := outline or detect_finger(self._model, gray)):
            raise BackendError("the model detects no finger in the test frame")
        roi = extract_roi(gray, outline)
        embedding, vein_map = self._model.encoder(enhance(roi)[None])
        probe_map, fingers = Template.from_outputs(embedding, vein_map).vein_map, gallery.fingers
        keys = sorted(fingers, key=lambda key: -float(compute_mean_embedding(fingers[key]) @ embedding[0]))
        references = [template.vein_map for key in keys[:CANDIDATE_COUNT] for template in fingers[key]]
        values = iter(compute_similarities(probe_map, np.array(references)).tolist() if references else [])
        similarities = {key: [next(values) for _ in fingers[key]] for key in keys[:CANDIDATE_COUNT]}
        return FusedResult(outline, embedding, vein_map, compute_pad_features(roi), similarities)

    def close(self) -> None:
        """Do nothing: this backend has no state."""


def create_fused_stage(model: Model) -> FusedStage:
    """Return the fused stage of `model`. Its selector accepts only backends that reproduce the CPU's results."""
    reference_backend, horizontal_frame = ReferenceBackend(model), read_image(TEST_FRAME_PATH)
    frames = horizontal_frame, cv2.resize(horizontal_frame.T, None, fx=0.9, fy=0.9)
    gallery = HostGallery()

    def run_test_frames(backend: FusedBackend) -> list[Array]:
        if not gallery.fingers:
            _fill_test_gallery(gallery, reference_backend(horizontal_frame, None, gallery))
        return [array for frame in frames for array in _list_results(backend(frame, None, gallery))]

    def create_graph() -> GraphSpec:
        from fvedge.runtime.accelerator.graph import create_fused_graph  # imports onnx, which the CPU does not need

        return GraphSpec(
            create_fused_graph(model),
            lambda open_runner: GraphBackend(open_runner, selector.validate_backend),
            CAPACITY_RANGES,
        )

    feature_tolerances = [tolerance + RESAMPLING_TOLERANCE for tolerance in model.tolerance]
    scalar_tolerances = [PAD_TOLERANCE] * PAD_FEATURE_COUNT + [SIMILARITY_TOLERANCE] * sum(_TEMPLATE_COUNTS)
    tolerances = [OUTLINE_TOLERANCE, *feature_tolerances, 0, *scalar_tolerances]
    selector: BackendSelector[[Array, Outline | None, HostGallery], FusedResult] = BackendSelector(
        reference_backend, run_test_frames, tolerances * len(frames)
    )
    return FusedStage(selector, create_graph)


def _fill_test_gallery(gallery: HostGallery, result: FusedResult) -> None:
    """Add candidates at increasing distances from `result`, with similarities from mated to non-mated, and others."""
    rng, probe = np.random.default_rng(0), Template.from_outputs(result.embedding, result.vein_map)
    direction = rng.permutation(result.embedding[0]) * rng.choice([-1, 1], result.embedding.size)
    template_counts = (*_TEMPLATE_COUNTS, 1, 1, 1, 1)
    keys = rng.permutation(len(template_counts)).tolist()
    for rank, (key, template_count) in enumerate(zip(keys, template_counts, strict=True)):
        angle = np.arccos(0.9 - 1.8 * rank / len(keys))
        embedding = np.cos(angle) * result.embedding[0] + np.sin(angle) * direction
        offsets = rng.integers(-10, 10, (template_count, 2)).tolist()
        gallery.set_finger(key, [Template(embedding, np.roll(probe.vein_map, offset, (0, 1))) for offset in offsets])


def _list_results(result: FusedResult) -> list[Array]:
    """Return the arrays to compare. Each scalar is separate, so that one wrong value fails the check."""
    if not (outline := result.outline):
        raise BackendError("it detects no finger in the test frame")
    edge_heights = outline.evaluate_edges(KEYPOINT_POSITIONS).ravel()
    outline_values = np.array([outline.vertical, outline.start, outline.end, *edge_heights])
    similarities = 1 + np.array([value for values in result.similarities.values() for value in values])
    vectors = outline_values, result.embedding, result.vein_map, np.array([*result.similarities])
    return [*vectors, *np.exp(result.pad_features), *similarities]
