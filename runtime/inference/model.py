"""The `model.onnx` format: the encoder as a standard ONNX graph, with everything else in its metadata."""

import base64
import hashlib
import io
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fvedge.runtime.errors import ModelError
from fvedge.runtime.inference import onnx_protobuf
from fvedge.runtime.inference.onnxruntime_backend import Session
from fvedge.runtime.utils.arrays import Array

logger = logging.getLogger(__name__)

EMBEDDING_SIZE = 512
MAP_SHAPE = (32, 16, 8)  # cells along the finger, cells around it, channels

MODEL_FILE_NAME = "model.onnx"
BUNDLED_MODEL = Path(__file__).parents[1] / "assets" / MODEL_FILE_NAME
MAX_MODEL_BYTES = 512 * 2**20
MODEL_FORMAT = 1

# The metadata keys and tensor names below are part of the file format.
FORMAT_KEY = "fvedge.format"
NOT_DEPLOYABLE_KEY = "fvedge.comparison"  # set by training if impostor scores are too high for access control
DETECTOR_KEY = "fvedge.finder"  # the finger detector, as a base64 ONNX model
TEST_VECTOR_KEY = "fvedge.reference"
BACKBONE_KEY = "fvedge.encoder"
PRECISION_KEY = "fvedge.precision"
CPU_GRAPH_KEY = "fvedge.cpu"  # optional: a graph optimized for ONNX Runtime, which shares the encoder's weights
# The npz key, which is also the ONNX tensor name, of each `TestVector` field in declaration order.
_NPZ_KEYS = ("planes", "embedding", "vein_map", "thumbnail", "aspect", "verdict", "stations")

# Maximum relative L2 error of an output against the test vector. 0.02 corresponds to a cosine of 0.9998.
FP32_TOLERANCE = 0.02
# (embedding, vein map) tolerances by precision. The CPU graph computes the embedding in int8 at every precision.
TOLERANCES = {"fp32": (0.15, FP32_TOLERANCE), "fp16": (0.15, 0.05), "int8": (0.35, 0.2)}


@dataclass(frozen=True, eq=False)
class TestVector:
    """One input for each network, with the PyTorch outputs that every backend must reproduce. All are float32.

    Attributes:
        input_tensor: Encoder input, shape (1, 2, 64, 128).
        embedding: Encoder output, shape (1, EMBEDDING_SIZE).
        vein_map: Encoder output, shape (1, *MAP_SHAPE).
        thumbnail: Detector input, shape (1, 1, 64, 64).
        log_aspect_ratio: Detector input, shape (1, 1).
        class_logits: Detector output, shape (1, 2): finger present, and finger vertical.
        edge_keypoints: Detector output, shape (1, 2, 3, 16): for each orientation, both edges and the coverage.
    """

    input_tensor: Array
    embedding: Array
    vein_map: Array
    thumbnail: Array
    log_aspect_ratio: Array
    class_logits: Array
    edge_keypoints: Array

    @classmethod
    def from_text(cls, text: str) -> "TestVector":
        """Parse the base64 npz archive that `to_text` returns."""
        archive = np.load(io.BytesIO(base64.b64decode(text)))
        return cls(*(archive[key] for key in _NPZ_KEYS))

    def to_text(self) -> str:
        """Return the arrays as a base64 npz archive, for the model's metadata."""
        file = io.BytesIO()
        np.savez_compressed(file, **dict(zip(_NPZ_KEYS, vars(self).values(), strict=True)))
        return base64.b64encode(file.getvalue()).decode()


def compute_relative_errors(outputs: Sequence[Array], expected_outputs: Sequence[Array]) -> Array:
    """Return the relative L2 error of each output. It is infinite for a shape mismatch or a NaN."""
    errors = [
        np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-9)
        if actual.shape == expected.shape
        else np.inf
        for actual, expected in zip(outputs, expected_outputs, strict=True)
    ]
    return np.where(np.isnan(errors), np.inf, errors)


class Model:
    """A model file, validated against its test vector on this CPU.

    Args:
        data: Contents of a `model.onnx`.
        name: Identifies the model in error messages.
        directory: The directory that `data` was read from. It is searched for a cached TensorRT engine.

    Attributes:
        metadata: The ONNX metadata properties.
        precision: "fp32", "fp16" or "int8".
        tolerance: Maximum relative errors of the embedding and the vein map.
        test_vector: The embedded inputs and expected outputs.
        detector: CPU session of the finger detector.
        encoder: CPU session of the encoder, on the optimized graph if that is valid.
        uses_cpu_graph: Whether `encoder` runs the optimized graph.

    Raises:
        ModelError: `data` is invalid, has a newer format, or does not reproduce its test vector.
    """

    def __init__(self, data: bytes, name: str = "The model", directory: Path | None = None) -> None:
        self.data = data
        self.directory = directory
        try:
            self.metadata = onnx_protobuf.read_metadata(data)
            if (version := int(self.metadata[FORMAT_KEY])) > MODEL_FORMAT:
                raise ModelError(f"{name} has format version {version}, expected {MODEL_FORMAT}; upgrade fvedge.")
            self.precision = self.metadata.get(PRECISION_KEY, "fp32")
            self.tolerance = TOLERANCES[self.precision]
            self.test_vector = TestVector.from_text(self.metadata[TEST_VECTOR_KEY])
            self.detector = Session(base64.b64decode(self.metadata[DETECTOR_KEY]))
            optimized_encoder = self._open_optimized_encoder()
            self.uses_cpu_graph = optimized_encoder is not None
            self.encoder = optimized_encoder or Session(data)
            is_valid = self._is_detector_valid() and self._is_encoder_valid(self.encoder)
        except ModelError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no more specific common base class
            raise ModelError(f"{name} is not a valid fvedge model; create one with `fvedge export`.") from error
        if not is_valid:
            raise ModelError(f"{name} does not reproduce its test vector; export it again from its checkpoint.")

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> "Model":
        """Read and validate a model.

        Args:
            path: An ONNX file, or an output directory of `fvedge export`. Defaults to the bundled model.

        Raises:
            ModelError: The file is missing, larger than MAX_MODEL_BYTES, or invalid.
        """
        path = Path(path or BUNDLED_MODEL)
        path = path / MODEL_FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise ModelError(f"Model file {path} does not exist; specify the output of `fvedge export`.")
        if (size := path.stat().st_size) > MAX_MODEL_BYTES:
            raise ModelError(
                f"Model file {path} has {size:,} bytes, expected at most {MAX_MODEL_BYTES >> 20} MiB; "
                "specify the output of `fvedge export`."
            )
        return cls(path.read_bytes(), str(path), path.parent)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the file, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()

    def compute_errors(self, encoder: Callable[[Array], list[Array]]) -> Array:
        """Run `encoder` on the test vector, and return the relative errors of its embedding and vein map."""
        vector = self.test_vector
        return compute_relative_errors(encoder(vector.input_tensor), [vector.embedding, vector.vein_map])

    def run_detector(self, thumbnail: Array, log_aspect_ratio: Array) -> list[Array]:
        """Return the detector's class logits and edge keypoints. `TestVector` lists the shapes."""
        return self.detector(thumbnail=thumbnail, aspect=log_aspect_ratio)

    def _is_detector_valid(self) -> bool:
        vector = self.test_vector
        outputs = self.run_detector(vector.thumbnail, vector.log_aspect_ratio)
        errors = compute_relative_errors(outputs, [vector.class_logits, vector.edge_keypoints])
        return bool(errors.max() <= FP32_TOLERANCE)

    def _is_encoder_valid(self, encoder: Session) -> bool:
        return bool((self.compute_errors(encoder) <= self.tolerance).all())

    def _open_optimized_encoder(self) -> Session | None:
        # The optimized graph uses ONNX Runtime's contrib operators, which a later version may change.
        if CPU_GRAPH_KEY not in self.metadata:
            return None
        with suppress(Exception):
            encoder = Session(onnx_protobuf.merge_weights(base64.b64decode(self.metadata[CPU_GRAPH_KEY]), self.data))
            if self._is_encoder_valid(encoder):
                return encoder
        logger.warning("The model's optimized CPU graph failed validation; falling back to the standard graph.")
        return None
