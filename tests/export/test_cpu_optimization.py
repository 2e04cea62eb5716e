import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from fvedge.export.cpu_optimization import QuantizationScope, optimize_for_cpu
from fvedge.export.onnx_export import export_network
from fvedge.runtime.inference import BUNDLED_MODEL, Model, Session, compute_relative_errors, merge_weights


class GenericEncoder(nn.Module):
    """Uses layers that MobileNet does not: grouped, dilated and bias-free convolutions, SiLU, GELU and GroupNorm."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 192, 16, 16), nn.Conv2d(192, 192, 1))
        self.body = nn.Sequential(
            nn.Conv2d(192, 192, 1, stride=2),
            nn.Conv2d(192, 384, 1, groups=2),
            nn.SiLU(),
            nn.Conv2d(384, 384, 7, padding=3, groups=384),
            nn.Conv2d(384, 384, 3, padding=2, dilation=2, groups=384),
            nn.Conv2d(384, 192, 1, bias=False),
            nn.GELU(),
            nn.GroupNorm(1, 192),
            nn.Conv2d(192, 192, 1, padding=1),
        )
        self.gate = nn.Conv2d(192, 192, 1)
        self.scale = nn.Parameter(torch.rand(1, 192, 1, 1))

    def forward(self, input_tensor):
        stem_features = self.stem(input_tensor / 255)
        features = self.body(stem_features)
        features = self.gate(features.mean((2, 3), keepdim=True)).sigmoid() * features * self.scale
        return features.mean((2, 3)), stem_features * stem_features.mean((2, 3), keepdim=True)


@pytest.fixture(scope="module")
def generic_export():
    torch.manual_seed(0)
    input_tensor = Model.load().test_vector.input_tensor
    return export_network(GenericEncoder(), [[input_tensor]], ["planes"], ["embedding", "vein_map"])[0], input_tensor


@pytest.fixture(scope="module")
def bundled_cpu_graph():
    return optimize_for_cpu(onnx.load(BUNDLED_MODEL), QuantizationScope.ALL_LAYERS)


@pytest.mark.parametrize(
    ("scope", "tolerances"),
    [
        (QuantizationScope.NONE, [1e-4, 1e-4]),
        (QuantizationScope.EMBEDDING_ONLY, [0.05, 1e-4]),
        (QuantizationScope.ALL_LAYERS, [0.05, 0.05]),
    ],
)
def test_cpu_graph_preserves_unquantized_outputs(generic_export, scope, tolerances):
    model, input_tensor = generic_export
    serialized_model, cpu_graph = model.SerializeToString(), optimize_for_cpu(model, scope)
    assert (b"DynamicQuantizeMatMul" in cpu_graph) == (scope is not QuantizationScope.NONE)
    actual_outputs = Session(merge_weights(cpu_graph, serialized_model))(planes=input_tensor)
    expected_outputs = Session(serialized_model)(planes=input_tensor)
    assert (compute_relative_errors(actual_outputs, expected_outputs) < tolerances).all()


def test_cpu_graph_omits_shared_weights(bundled_cpu_graph):
    assert len(bundled_cpu_graph) < BUNDLED_MODEL.stat().st_size / 10


def test_folded_int8_weights_cannot_overflow_without_vnni(bundled_cpu_graph, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    serialized_model = merge_weights(bundled_cpu_graph, BUNDLED_MODEL.read_bytes())
    onnxruntime.InferenceSession(serialized_model, options, providers=["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "folded.onnx").graph
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    matrices = [initializers[node.input[1]] for node in graph.node if node.op_type == "DynamicQuantizeMatMul"]
    assert matrices
    # Without VNNI, two uint8 x int8 products are summed in int16.
    assert 2 * 255 * max(np.abs(matrix.astype(int)).max() for matrix in matrices) < 2**15
