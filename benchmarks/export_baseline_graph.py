"""Export the MobileNetV3-Large graph without its weights, so that `fvedge bench` can run it without PyTorch."""

import io
import json

import onnx
import torch

from fvedge.evaluation.benchmark import (
    BASELINE_GRAPH_PATH,
    BASELINE_INPUT_SHAPE,
    WEIGHT_SHAPES_KEY,
    create_baseline_network,
)
from fvedge.export.onnx_export import OPSET

file = io.BytesIO()
inputs = (torch.zeros(1, 1, *BASELINE_INPUT_SHAPE),)
torch.onnx.export(create_baseline_network(), inputs, file, input_names=["planes"], opset_version=OPSET, dynamo=False)
model = onnx.load_from_string(file.getvalue())
weight_shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
del model.graph.initializer[:]
onnx.helper.set_model_props(model, {WEIGHT_SHAPES_KEY: json.dumps(weight_shapes)})
BASELINE_GRAPH_PATH.write_bytes(model.SerializeToString())
