import base64
import io

import numpy as np
import onnx
import pytest

from fvedge.runtime.errors import ModelError
from fvedge.runtime.inference.model import (
    BUNDLED_MODEL,
    CPU_GRAPH_KEY,
    DETECTOR_KEY,
    FORMAT_KEY,
    FP32_TOLERANCE,
    MAX_MODEL_BYTES,
    NOT_DEPLOYABLE_KEY,
    PRECISION_KEY,
    TEST_VECTOR_KEY,
    Model,
)


def load_graph_with_metadata(**overrides):
    graph = onnx.load(BUNDLED_MODEL)
    onnx.helper.set_model_props(graph, {entry.key: entry.value for entry in graph.metadata_props} | overrides)
    return graph


def test_bundled_model_uses_optimized_graph(caplog):
    model = Model.load()
    assert CPU_GRAPH_KEY in model.metadata
    assert not caplog.records
    assert model.compute_errors(model.encoder)[1] < FP32_TOLERANCE


def test_load_accepts_directory():
    assert Model.load(BUNDLED_MODEL.parent).digest == Model.load(BUNDLED_MODEL).digest


@pytest.mark.parametrize(
    "corrupt_data",
    [
        lambda data: b"",
        lambda data: b"not a model\n" * 100,
        lambda data: bytes(1000),
        lambda data: np.random.default_rng(0).bytes(1000),
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: base64.b64decode(Model(data).metadata[DETECTOR_KEY]),
    ],
    ids=["empty", "text", "zeros", "noise", "half", "truncated by one byte", "other ONNX model"],
)
def test_model_rejects_invalid_data(corrupt_data, capfd):
    with pytest.raises(ModelError, match="not a valid fvedge model"):
        Model(corrupt_data(BUNDLED_MODEL.read_bytes()))
    assert not capfd.readouterr().err


def test_load_rejects_missing_file(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        Model.load(tmp_path)


def test_load_rejects_oversized_file(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.truncate(MAX_MODEL_BYTES + 1)
    with pytest.raises(ModelError, match="at most 512 MiB"):
        Model.load(tmp_path)


def test_model_rejects_newer_format():
    with pytest.raises(ModelError, match="upgrade fvedge"):
        Model(load_graph_with_metadata(**{FORMAT_KEY: "2"}).SerializeToString())


@pytest.mark.parametrize("factor", [-1, np.nan])
def test_model_rejects_corrupt_weights(factor):
    graph = load_graph_with_metadata()
    kernel = next(tensor for tensor in graph.graph.initializer if len(tensor.dims) == 4)
    kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) * factor, kernel.name))
    with pytest.raises(ModelError, match="does not reproduce its test vector"):
        Model(graph.SerializeToString())


def test_model_falls_back_to_standard_graph(caplog):
    model = Model(load_graph_with_metadata(**{CPU_GRAPH_KEY: "AAAA"}).SerializeToString())
    assert max(model.compute_errors(model.encoder)) < FP32_TOLERANCE
    assert "standard graph" in caplog.text


def test_model_format_keeps_metadata_keys():
    assert (FORMAT_KEY, DETECTOR_KEY, TEST_VECTOR_KEY) == ("fvedge.format", "fvedge.finder", "fvedge.reference")
    assert (PRECISION_KEY, CPU_GRAPH_KEY, NOT_DEPLOYABLE_KEY) == ("fvedge.precision", "fvedge.cpu", "fvedge.comparison")


def test_model_format_keeps_tensor_names(bundled_model):
    def list_tensor_names(data):
        graph = onnx.load_from_string(data).graph
        return [tensor.name for tensor in (*graph.input, *graph.output)]

    detector_data = base64.b64decode(bundled_model.metadata[DETECTOR_KEY])
    assert list_tensor_names(bundled_model.data) == ["planes", "embedding", "vein_map"]
    assert list_tensor_names(detector_data) == ["thumbnail", "aspect", "verdict", "stations"]


def test_model_format_keeps_test_vector_keys(bundled_model):
    stored, serialized = (
        np.load(io.BytesIO(base64.b64decode(text)))
        for text in (bundled_model.metadata[TEST_VECTOR_KEY], bundled_model.test_vector.to_text())
    )
    assert serialized.files == ["planes", "embedding", "vein_map", "thumbnail", "aspect", "verdict", "stations"]
    assert all(np.array_equal(serialized[key], stored[key]) for key in stored.files)
