"""The feature extraction algorithm, from a frame to a template."""

from pathlib import Path
from typing import NamedTuple

from fvedge.runtime.extraction.finger_detector import detect_finger
from fvedge.runtime.extraction.frame_texture import FrameTexture
from fvedge.runtime.extraction.outline import Outline
from fvedge.runtime.extraction.pad_features import compute_pad_features
from fvedge.runtime.extraction.probe import Probe
from fvedge.runtime.extraction.quality import check_features, check_placement
from fvedge.runtime.extraction.roi import extract_roi
from fvedge.runtime.extraction.template import Template
from fvedge.runtime.extraction.tracing import Stage, record_stage
from fvedge.runtime.inference import InferencePipeline, Model, SearchBackend
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import downscale_frame


class Features(NamedTuple):
    """The results for one frame, before the checks of its features.

    Attributes:
        outline: The outline, which has passed `check_placement`.
        embedding: float32, shape (1, EMBEDDING_SIZE).
        vein_map: float32, shape (1, *MAP_SHAPE).
        pad_features: The result of `compute_pad_features`.
    """

    outline: Outline
    embedding: Array
    vein_map: Array
    pad_features: Array


class Extractor:
    """Extracts templates with one model. Not thread-safe.

    Args:
        model: The detector and the encoder.
        backend: "cpu", "cuda", or backend names such as "tensorrt,pycuda". Other stages are selected automatically.
        cache_directory: Directory for TensorRT engines. Defaults to the user cache.
        background_build: Encode on the CPU until the GPU backend is ready, instead of blocking.

    Raises:
        ConfigurationError: `backend` is invalid.
        BackendError: A requested backend cannot run.
    """

    def __init__(
        self,
        model: Model,
        backend: str | None = None,
        cache_directory: Path | None = None,
        background_build: bool = False,
    ) -> None:
        self.model = model
        self.pipeline = InferencePipeline(model, backend, cache_directory, background_build)

    @property
    def backend(self) -> str:
        """Name of the backend that runs the encoder."""
        return self.pipeline.primary_stage.name

    def locate_finger(self, frame: Array) -> Outline:
        """Detect the finger and check its placement, without running the encoder.

        Args:
            frame: A gray, BGR or BGRA image of any size and bit depth.

        Raises:
            UnusableFrameError: There is no finger, or it is misplaced.
        """
        return self._find_outline(record_stage(Stage.DOWNSCALING, downscale_frame(frame)))

    def extract(self, frame: Array, outline: Outline | None = None) -> Template:
        """Return only the template of `create_probe`, which has the same arguments and errors."""
        return self.create_probe(frame, outline).template

    def create_probe(self, frame: Array, outline: Outline | None = None) -> Probe:
        """Extract the features of a frame.

        Args:
            frame: A gray, BGR or BGRA image of any size and bit depth.
            outline: The result of `locate_finger` for this frame, to skip detection.

        Raises:
            UnusableFrameError: The frame fails a quality check, or a GPU backend failed.
        """
        gray = record_stage(Stage.DOWNSCALING, downscale_frame(frame))
        outline, embedding, vein_map, pad_features = self._compute_features(gray, outline)
        check_features(gray, outline, embedding, vein_map)
        template = Template.from_outputs(embedding, vein_map, pad_features, FrameTexture.from_frame(gray, outline))
        return Probe(gray, outline, record_stage(Stage.TEMPLATE_CREATION, template), self.model.digest)

    def get_search_backend(self) -> SearchBackend:
        """Return the nearest-neighbor search backend, for a `Matcher`."""
        return self.pipeline.search

    def close(self) -> None:
        """Close the backends."""
        self.pipeline.close()

    def _find_outline(self, gray: Array) -> Outline:
        outline = record_stage(Stage.DETECTION, detect_finger(self.model, gray))
        return record_stage(Stage.PLACEMENT_CHECK, check_placement(gray, outline))

    def _compute_features(self, gray: Array, outline: Outline | None) -> Features:
        """Run the networks on a downscaled frame. A GPU overrides this method, so add no check of the features here."""
        outline = outline or self._find_outline(gray)
        roi = record_stage(Stage.ROI_EXTRACTION, extract_roi(gray, outline))
        channels = record_stage(Stage.ENHANCEMENT, self.pipeline.sobel(roi))
        embedding, vein_map = record_stage(Stage.ENCODING, self.pipeline.encoder(channels[None]))
        return Features(outline, embedding, vein_map, compute_pad_features(roi))
