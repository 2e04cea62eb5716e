import base64
import io
import threading

import cv2
import numpy as np
import onnx
import pytest
import torch
from helpers import REPOSITORY_ROOT, render_frame, run_fvedge

from fvedge.export import calibration_data, conversion, drift, onnx_export, pipeline
from fvedge.export.pipeline import export_model
from fvedge.runtime.accelerator import create_fused_stage
from fvedge.runtime.errors import BackendError, ConflictError, InvalidInputError, ModelError
from fvedge.runtime.inference import BUNDLED_MODEL, Model, Session, engine_cache, tensorrt_backend
from fvedge.training.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint, save_checkpoint

OPTIONAL_MODULES = ("torch", "timm", "safetensors", "tensorrt", "tensorrt_rtx")
requires_tensorrt_rtx = pytest.mark.skipif(
    not tensorrt_backend.is_rtx(), reason="only TensorRT for RTX builds an engine without a GPU"
)


@pytest.fixture(autouse=True, scope="module")
def _reduce_synthetic_finger_count():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration_data, "SYNTHETIC_FINGER_COUNT", 8)
        yield


@pytest.fixture(scope="module")
def checkpoint_export(tmp_path_factory):
    """The networks of a trained checkpoint, and the path of the model exported from it."""
    directory = tmp_path_factory.mktemp("checkpoint")
    networks = load_checkpoint()
    networks.trained_on = frozenset({"0123456789abcdef"})
    save_checkpoint(networks, directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        return networks, export_model(directory, directory).model


def get_tensor_names(model):
    return [[value.name for value in values] for values in (model.graph.input, model.graph.output)]


def negate_first_kernel(model):
    kernel = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    kernel.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(kernel), kernel.name))
    return model


def test_exported_model_is_standard_onnx(checkpoint_export):
    _, model_path = checkpoint_export
    model = onnx.load(model_path)
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    assert str(REPOSITORY_ROOT).encode() not in model_path.read_bytes()


def test_exported_model_keeps_checkpoint_metadata(checkpoint_export):
    networks, model_path = checkpoint_export
    assert networks.get_metadata().items() <= Model.load(model_path).metadata.items()


def test_exported_model_format_is_stable(checkpoint_export):
    """The expected names are those that version 0.1.0 writes."""
    _, model_path = checkpoint_export
    encoder = onnx.load(model_path)
    metadata = {entry.key: entry.value for entry in encoder.metadata_props}
    expected_keys = ("cpu", "encoder", "finder", "format", "gain", "precision", "reference", "trained_on")
    assert sorted(metadata) == [f"fvedge.{key}" for key in expected_keys]
    assert (metadata["fvedge.format"], metadata["fvedge.precision"]) == ("1", "fp32")
    assert get_tensor_names(encoder) == [["planes"], ["embedding", "vein_map"]]
    detector = onnx.load_from_string(base64.b64decode(metadata["fvedge.finder"]))
    assert get_tensor_names(detector) == [["thumbnail", "aspect"], ["verdict", "stations"]]
    test_vector = np.load(io.BytesIO(base64.b64decode(metadata["fvedge.reference"])))
    assert set(test_vector) == {"planes", "embedding", "vein_map", "thumbnail", "aspect", "verdict", "stations"}


def test_bundled_model_matches_bundled_checkpoint():
    test_vector = Model.load().test_vector
    with torch.no_grad():
        _, vein_map = load_checkpoint().encoder(torch.from_numpy(test_vector.input_tensor))
    assert vein_map.numpy() == pytest.approx(test_vector.vein_map, abs=5e-4)


def test_bundled_files_are_under_20_mb():
    assert BUNDLED_MODEL.stat().st_size + BUNDLED_CHECKPOINT.stat().st_size < 20e6


class TinyNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(2, 512, 3)

    def forward(self, input_tensor):
        return (self.convolution(input_tensor),)


def export_tiny_network():
    return onnx_export.export_network(TinyNetwork(), [[np.ones((1, 2, 4, 4), np.float32)]], ["input"], ["output"])


def test_export_rejects_pytorch_mismatch(monkeypatch):
    monkeypatch.setattr(
        onnx_export,
        "Session",
        lambda data: Session(negate_first_kernel(onnx.load_from_string(data)).SerializeToString()),
    )
    with pytest.raises(ModelError, match="differ from PyTorch"):
        export_tiny_network()


def test_export_falls_back_to_float32_weights(monkeypatch):
    monkeypatch.setattr(onnx_export, "store_weights_as_float16", negate_first_kernel)
    model, (expected_output,) = export_tiny_network()
    (output,) = Session(model.SerializeToString())(np.ones((1, 2, 4, 4), np.float32))
    assert output == pytest.approx(expected_output, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([BUNDLED_CHECKPOINT], "fvedge[train]"),
        (["--precision", "fp8"], "one of fp32, fp16, int8"),
        (["missing"], "missing does not exist"),
        ([__file__], "fvedge model"),
    ],
    ids=["no_torch", "unknown_precision", "missing_source", "invalid_source"],
)
def test_export_error_is_one_line(tmp_path, arguments, expected_message):
    process = run_fvedge("export", *arguments, blocked_modules=OPTIONAL_MODULES, cwd=tmp_path)
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert expected_message in process.stderr


@requires_tensorrt_rtx
def test_engine_is_built_and_cached_without_torch(tmp_path):
    assert run_fvedge("export", blocked_modules=("torch", "timm"), cwd=tmp_path).returncode == 0
    (engine_path,) = (tmp_path / "exported").glob("*.engine")
    assert engine_path.stat().st_size > 1e5
    graph = create_fused_stage(Model(BUNDLED_MODEL.read_bytes())).create_graph()
    assert list(engine_cache.read_cached_engines(graph.onnx_model, [tmp_path / "device"])) == [engine_path.read_bytes()]


@requires_tensorrt_rtx
def test_engine_cache_is_keyed_by_model_and_tensorrt_version(tmp_path, monkeypatch):
    engine_cache.save_engine(b"graph", b"engine", tmp_path)
    assert list(engine_cache.read_cached_engines(b"graph", [tmp_path])) == [b"engine"]
    assert not list(engine_cache.read_cached_engines(b"other graph", [tmp_path]))
    monkeypatch.setattr(tensorrt_backend.import_tensorrt(), "__version__", "99.0")
    assert not list(engine_cache.read_cached_engines(b"graph", [tmp_path]))


@requires_tensorrt_rtx
def test_engine_build_reports_parser_error():
    with pytest.raises(BackendError, match=r"could not parse the model .*ONNX"):
        tensorrt_backend.build_engine(b"invalid model")


@requires_tensorrt_rtx
def test_engine_build_can_be_canceled():
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(BackendError, match="could not build"):
        tensorrt_backend.build_engine(BUNDLED_MODEL.read_bytes(), stop_event)


@pytest.mark.parametrize(
    ("precision", "element_type"), [("fp16", onnx.TensorProto.FLOAT16), ("int8", onnx.TensorProto.INT8)]
)
def test_export_converts_precision(tmp_path, monkeypatch, precision, element_type):
    monkeypatch.setattr(drift, "MIN_EMBEDDING_COSINE", 0.9)  # the reduced calibration set is less accurate
    result = export_model(None, tmp_path, precision)
    graph = onnx.shape_inference.infer_shapes(onnx.load(result.model), strict_mode=True).graph
    assert sum(value.type.tensor_type.elem_type == element_type for value in graph.value_info) > 4
    assert any(line.startswith(precision) and "pairs of synthetic fingers" in line for line in result.report)
    assert result.engine or not tensorrt_backend.is_rtx()
    with pytest.raises(ModelError, match=f"requires an fp32 source, got {precision}"):
        export_model(tmp_path, tmp_path / "reconverted", "fp32")


def test_export_rejects_excessive_drift(tmp_path, monkeypatch):
    quantize_to_int8 = conversion.quantize_to_int8
    monkeypatch.setattr(
        conversion, "quantize_to_int8", lambda model, inputs, _: quantize_to_int8(model, [np.zeros_like(inputs[0])])
    )
    with pytest.raises(ModelError, match="exceeds the tolerance"):
        export_model(None, tmp_path / "output", "int8")
    assert not (tmp_path / "output").exists()


def test_export_rejects_too_few_user_frames(tmp_path):
    (tmp_path / "invalid.png").write_text("invalid image")
    with pytest.raises(InvalidInputError, match="has 0 frames with a usable finger"):
        export_model(None, tmp_path / "output", "fp16", tmp_path)


def test_export_validates_on_user_frames(tmp_path):
    (tmp_path / "invalid.png").write_text("invalid image")
    for seed in range(20):
        cv2.imwrite(str(tmp_path / f"{seed}.BMP"), render_frame(seed, seed))
    report = export_model(None, tmp_path / "output", "fp16", tmp_path).report
    assert any("pairs of user frames" in line for line in report)


def test_cpu_graph_falls_back_to_embedding_only_int8(monkeypatch):
    results = iter([False, True])
    monkeypatch.setattr(drift.ScoreDrift, "is_within_tolerance", lambda *_: next(results))
    model, drifts = conversion.convert_model(Model.load(), "fp32", None)
    assert list(drifts) == ["CPU graph, int8 in embedding-only layers"]
    assert model.compute_errors(model.encoder)[1] == pytest.approx(
        model.compute_errors(Session(model.data))[1], abs=1e-5
    )


@pytest.mark.parametrize("source", [None, BUNDLED_MODEL], ids=["default_source", "explicit_source"])
def test_export_replaces_different_model_only_if_forced(tmp_path, monkeypatch, source):
    monkeypatch.setattr(pipeline, "create_bundle", lambda *_: ({}, ""))
    monkeypatch.setattr(pipeline, "_build_engine", lambda _: (None, ""))
    other_model_data = BUNDLED_MODEL.read_bytes() + b"\x32\x05other"
    (tmp_path / "model.onnx").write_bytes(other_model_data)
    with pytest.raises(ConflictError, match="different model"):
        export_model(source, tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == other_model_data
    export_model(source, tmp_path, force=True)
    assert export_model(source, tmp_path).model.read_bytes() == BUNDLED_MODEL.read_bytes()


def test_conversion_does_not_overwrite_source(tmp_path):
    (tmp_path / "model.onnx").write_bytes(BUNDLED_MODEL.read_bytes())
    with pytest.raises(ConflictError, match="would overwrite its source"):
        export_model(tmp_path, tmp_path, "fp16")
