"""The export bundle: the graphs, the manifest and the test vectors that docs/bundle.md specifies."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import cv2
import numpy as np
import onnx
from PIL import Image

from fvedge.export.bundle_graphs import (
    GATES,
    SCORE_THRESHOLD,
    create_comparator_graph,
    create_extractor_graph,
    create_verifier_graph,
)
from fvedge.runtime.errors import InvalidInputError, ModelError, UnusableFrameError
from fvedge.runtime.extraction import MAP_SCALE, PREPROCESSING_VERSION, Extractor
from fvedge.runtime.extraction.pad import MAX_PRINT_SCORE, compute_print_likeness
from fvedge.runtime.graphs import OPSET
from fvedge.runtime.inference import MODEL_FILE_NAME, Model, Session
from fvedge.runtime.matching import DEFAULT_FPIR, compare_templates, verify_templates
from fvedge.runtime.utils.arrays import Array
from fvedge.simulator import Finger, Sensor

FORMAT_FIELD, BUNDLE_FORMAT = "fvedge_bundle_format", 1
MANIFEST_FILE_NAME = "manifest.json"
MAX_SCORE_ERROR = 0.3
MAX_PRINT_SCORE_ERROR = 0.1
_FINGER_COUNT, _CAPTURE_COUNT = 4, 2  # rendered for validation
_TEST_VECTOR_FINGER_COUNT = 2
_UNITS = {
    "frame": "gray level",
    "embedding": "unit vector",
    "vein_map": f"multiples of 1/{MAP_SCALE}",
    "status": "0, or the status of the first failed gate",
    "measurements": "the unit of each gate",
    "probe_map": "vein_map",
    "reference_maps": "vein_map",
    "score": "-log10(FMR)",
    "pad_features": "log intensity",
    "template": "vein_map, pad_features, texture",
    "probe_template": "template",
    "reference_templates": "template",
    "print_score": "log intensity",
    "accepted": "0 or 1",
}


@dataclass(frozen=True)
class BundleDeviation:
    """The difference between the bundle's results and fvedge's on a set of frames.

    Attributes:
        acquired_count: Number of frames that both acquire.
        disputed_count: Number of frames that only one of them acquires.
        max_score_error: Largest difference of the comparator's score, over all ordered pairs of the acquired frames.
        max_verifier_error: The same for the verifier's score, above 0. Below that, its correction is discontinuous.
        max_print_score_error: The same for its print score.
    """

    acquired_count: int
    disputed_count: int
    max_score_error: float = 0.0
    max_verifier_error: float = 0.0
    max_print_score_error: float = 0.0

    def is_within_tolerance(self) -> bool:
        """Return whether every error is within its limit. One frame may be at the limit of a gate."""
        errors = np.array([self.max_score_error, self.max_verifier_error, self.max_print_score_error])
        limits = MAX_SCORE_ERROR, MAX_SCORE_ERROR, MAX_PRINT_SCORE_ERROR
        return self.disputed_count <= 1 and bool((errors <= limits).all())


class BundleSessions:
    """The bundle's graphs on ONNX Runtime's CPU provider.

    Args:
        model: The exported model.
        frame_shape: (height, width) of the camera's frames.

    Attributes:
        graphs: The serialized graphs, by file name.
    """

    def __init__(self, model: Model, frame_shape: tuple[int, int]) -> None:
        self._model = model
        self.graphs = {
            "extractor.onnx": create_extractor_graph(model, frame_shape),
            "comparator.onnx": create_comparator_graph(),
            "verifier.onnx": create_verifier_graph(frame_shape),
        }
        self._extractor, self._comparator, self._verifier = map(Session, self.graphs.values())

    def extract_features(self, frame: Array) -> dict[str, Array]:
        """Return the extractor's outputs by name, for a uint8 `frame` of shape (height, width)."""
        return dict(zip(self._extractor.output_names, self._extractor(frame[None, None]), strict=True))

    def verify_probe(self, probe_template: Array, reference_templates: Sequence[Array]) -> list[float]:
        """Return the verifier's `accepted`, `score` and `print_score` for `template` outputs of the extractor."""
        return [output.item() for output in self._verifier(probe_template, np.concatenate(reference_templates))]

    def compare_pairs(self, outputs: Sequence[Mapping[str, Array]]) -> tuple[Array, Array]:
        """Compare all ordered pairs of N results of `extract_features`.

        Returns:
            The comparator's scores (N, N), and the results of `verify_probe` (N, N, 3). The first index is the probe.
        """
        vein_maps, templates = ([output[name] for output in outputs] for name in ("vein_map", "template"))
        scores = [self._comparator(probe_map, np.concatenate(vein_maps))[0] for probe_map in vein_maps]
        verifier_outputs = [[self.verify_probe(probe, [reference]) for reference in templates] for probe in templates]
        return np.array(scores), np.array(verifier_outputs)

    def measure_deviation(self, frames: Sequence[Array]) -> BundleDeviation:
        """Compare the results on `frames` with those of the CPU backend."""
        acquired_outputs, templates, disputed_count = [], [], 0
        with closing(Extractor(self._model, "cpu")) as extractor:
            for frame in frames:
                outputs, template = self.extract_features(frame), None
                with suppress(UnusableFrameError):
                    template = extractor.extract(frame)
                is_acquired = outputs["status"].item() == 0
                disputed_count += is_acquired != (template is not None)
                if is_acquired and template is not None:
                    acquired_outputs.append(outputs)
                    templates.append(template)
        if not templates:
            return BundleDeviation(0, disputed_count)
        scores, verifier_outputs = self.compare_pairs(acquired_outputs)
        likenesses = np.array([compute_print_likeness([template]) for template in templates])
        corrected_scores = [[verify_templates(probe, [each]).score for each in templates] for probe in templates]
        differences = (
            scores - [compare_templates(probe, templates) for probe in templates],
            verifier_outputs[..., 1].clip(0) - np.maximum(corrected_scores, 0),
            verifier_outputs[..., 2] - (likenesses[:, None] - likenesses),
        )
        return BundleDeviation(len(templates), disputed_count, *(float(abs(values).max()) for values in differences))


def create_bundle(model: Model, frame_shape: tuple[int, int]) -> tuple[dict[str, bytes], str]:
    """Build the bundle, and validate it on synthetic frames.

    Args:
        model: The exported model.
        frame_shape: (height, width) of the camera's frames.

    Returns:
        The contents of each file by its relative path, with the manifest last; and a report line.

    Raises:
        InvalidInputError: The model acquires too few synthetic fingers at `frame_shape` to validate the bundle.
        ModelError: The bundle's results differ from fvedge's.
    """
    sessions, frames = BundleSessions(model, frame_shape), _render_frames(frame_shape)
    deviation = sessions.measure_deviation(list(frames.values()))
    if not deviation.is_within_tolerance():
        raise ModelError(f"The bundle's scores differ from fvedge's: {deviation}; use --precision fp32.")
    if deviation.acquired_count < _CAPTURE_COUNT:
        raise InvalidInputError(
            f"The model acquires {deviation.acquired_count} of {len(frames) - 1} synthetic fingers at a frame size of "
            f"{frame_shape[1]}x{frame_shape[0]}, too few to validate the bundle; check --frame-size."
        )
    test_frames = dict(list(frames.items())[: 1 + _TEST_VECTOR_FINGER_COUNT * _CAPTURE_COUNT])
    files = sessions.graphs | _create_test_vectors(sessions, test_frames)
    files[MANIFEST_FILE_NAME] = _encode_json(_create_manifest(model, frame_shape, files))
    return files, (
        f"Bundle: scores within {deviation.max_score_error:.2f} of fvedge's on all pairs of {deviation.acquired_count} "
        "synthetic frames."
    )


def _render_frames(frame_shape: tuple[int, int]) -> dict[str, Array]:
    """Return the empty sensor, then the captures of each finger, by file stem."""
    aspect_ratio = max(frame_shape) / min(frame_shape)
    length = max(Sensor.length, 1.2 * aspect_ratio)  # in finger widths; the finger must fit the shorter side
    sensor = Sensor(size=None, length=length, height=length / aspect_ratio, vertical=frame_shape[0] > frame_shape[1])
    frames = {"empty": sensor.empty(0)}
    for finger_seed in range(1, _FINGER_COUNT + 1):
        finger = Finger(finger_seed)
        for capture_seed in range(1, _CAPTURE_COUNT + 1):
            frames[f"finger{finger_seed}_capture{capture_seed}"] = sensor.capture(finger, capture_seed)
    return {stem: cv2.resize(frame, frame_shape[::-1]) for stem, frame in frames.items()}


def _create_test_vectors(sessions: BundleSessions, frames: Mapping[str, Array]) -> dict[str, bytes]:
    files, entries, all_outputs = {}, [], []
    for stem, frame in frames.items():
        outputs, image_file = sessions.extract_features(frame), io.BytesIO()
        Image.fromarray(frame).save(image_file, "PPM")
        files[f"{stem}.pgm"] = image_file.getvalue()
        files |= {f"{stem}.{name}.bin": outputs[name].astype("<f4").tobytes() for name in ("embedding", "template")}
        all_outputs.append(outputs)
        status, measurements = outputs["status"].item(), outputs["measurements"][0].tolist()
        entries.append({"name": stem, "status": status, "measurements": measurements})
    scores, verifier_outputs = sessions.compare_pairs(all_outputs)
    files["expected.json"] = _encode_json(
        {
            "frames": entries,
            "scores": scores.tolist(),
            "accepted": verifier_outputs[..., 0].astype(int).tolist(),
            "verifier_scores": verifier_outputs[..., 1].tolist(),
            "score_tolerance": MAX_SCORE_ERROR,
        }
    )
    return {f"test_vectors/{name}": data for name, data in files.items()}


def _create_manifest(model: Model, frame_shape: tuple[int, int], files: Mapping[str, bytes]) -> dict[str, Any]:
    return {
        FORMAT_FIELD: BUNDLE_FORMAT,
        "fvedge_version": metadata.version("fvedge"),
        "preprocessing_version": PREPROCESSING_VERSION,
        "precision": model.precision,
        "opset": OPSET,
        "frame": {"width": frame_shape[1], "height": frame_shape[0]},
        "graphs": {name: _describe_tensors(data) for name, data in files.items() if name.endswith(".onnx")},
        "gates": [
            {
                "status": status,
                "name": gate.name,
                "unit": gate.unit,
                "minimum": gate.minimum,
                "reason": gate.reason.value,
            }
            for status, gate in enumerate(GATES, 1)
        ],
        "decision": {"fmr": DEFAULT_FPIR, "threshold": SCORE_THRESHOLD, "max_print_score": MAX_PRINT_SCORE},
        "sha256": {MODEL_FILE_NAME: model.digest}
        | {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }


def _describe_tensors(onnx_model: bytes) -> dict[str, dict[str, Any]]:
    graph = onnx.load_from_string(onnx_model).graph
    return {
        direction: {
            value.name: {
                "dtype": onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
                "shape": [dimension.dim_param or dimension.dim_value for dimension in value.type.tensor_type.shape.dim],
                "unit": _UNITS[value.name],
            }
            for value in values
        }
        for direction, values in (("inputs", graph.input), ("outputs", graph.output))
    }


def _encode_json(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
