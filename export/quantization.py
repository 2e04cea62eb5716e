"""Float16 conversion and static int8 quantization. Strongly typed TensorRT takes its precision from the graph."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import NodeProto

from fvedge.export.graph import FLOAT, FLOAT16, GraphRewriter, find_ancestors, get_attributes
from fvedge.runtime.inference import import_onnxruntime
from fvedge.runtime.utils.arrays import Array

# These run in float16 if their inputs do. Logarithms, sums of squares and square roots remain in float32.
_FLOAT16_SAFE_OPERATORS = {
    *("Add", "Mul", "Relu", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("ReduceMean", "GlobalAveragePool", "Resize"),
}
# What TensorRT requires of Q/DQ nodes. It chooses the precision of each convolution's output itself.
_QUANTIZER_OPTIONS = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "QuantizeBias": False,
    "OpTypesToExcludeOutputQuantization": ["Conv"],
}


def convert_to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert the convolutions, and the operators between them, to float16.

    Args:
        model: The float32 encoder.

    Returns:
        A new model whose inputs and outputs are still float32.
    """
    graph = GraphRewriter(model)
    selected_outputs = _select_float16_outputs(graph)
    fp16_tensors: dict[str, str] = {}  # by float32 tensor name

    def get_fp16_tensor(name: str) -> str:
        if name not in fp16_tensors:
            is_stored = graph.is_constant(name) and graph.get_constant(name).dtype == np.float16
            fp16_tensors[name] = graph.get_stored_name(name) if is_stored else graph.add_node("Cast", name, to=FLOAT16)
        return fp16_tensors[name]

    for node in graph.source_nodes:
        if node.output[0] not in selected_outputs:
            graph.copy_node(node)
            continue
        data_inputs = _get_data_inputs(node)
        inputs = [*map(get_fp16_tensor, data_inputs), *node.input[len(data_inputs) :]]
        fp16_tensor = graph.add_node(node.op_type, *inputs, **get_attributes(node))
        fp16_tensors[node.output[0]] = fp16_tensor
        graph.add_node("Cast", fp16_tensor, output_name=node.output[0], to=FLOAT)
    return graph.build_model()


def simulate_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Round to float16 every activation that `convert_to_float16` would convert.

    A CPU executes the converted model in float32 without that rounding, and would underestimate its error.

    Args:
        model: The float32 encoder.

    Returns:
        A new float32 model, for validation only.
    """
    graph = GraphRewriter(model)
    selected_outputs = _select_float16_outputs(graph)
    for node in graph.source_nodes:
        if node.output[0] in selected_outputs:
            fp32_tensor = graph.add_node(node.op_type, *node.input, **get_attributes(node))
            fp16_tensor = graph.add_node("Cast", fp32_tensor, to=FLOAT16)
            graph.add_node("Cast", fp16_tensor, output_name=node.output[0], to=FLOAT)
        else:
            graph.copy_node(node)
    return graph.build_model()


def _get_data_inputs(node: NodeProto) -> list[str]:
    """Return a node's inputs, excluding the parameters of Resize and ReduceMean, whose types are fixed."""
    return list(node.input[:1] if node.op_type in ("Resize", "ReduceMean") else node.input)


def _select_float16_outputs(graph: GraphRewriter) -> set[str]:
    """Select the tensors to compute in float16."""
    selected_outputs: set[str] = set()
    for node in graph.source_nodes:
        inputs = _get_data_inputs(node)
        has_distinct_inputs = len(set(inputs)) == len(inputs)  # x * x can overflow
        is_safe = (
            node.op_type in _FLOAT16_SAFE_OPERATORS and selected_outputs.issuperset(inputs) and has_distinct_inputs
        )
        if (node.op_type == "Conv" or is_safe) and node.output[0] not in graph.output_names:
            selected_outputs.add(node.output[0])
    return selected_outputs


def quantize_to_int8(
    model: onnx.ModelProto, calibration_inputs: Sequence[Array], embedding_only: bool = False
) -> onnx.ModelProto:
    """Insert symmetric, signed Q/DQ nodes, with float biases as TensorRT requires.

    Args:
        model: The float32 encoder.
        calibration_inputs: Encoder inputs, each of shape (1, 2, 64, 128), that set the activation ranges.
        embedding_only: Quantize only the layers that the vein map does not depend on.

    Returns:
        A new model with per-tensor activation scales and per-channel weight scales.
    """
    graph = GraphRewriter(model)
    float_tensors = find_ancestors(graph.source_nodes, ["vein_map"]) if embedding_only else set()
    selected_outputs = {node.output[0] for node in _select_int8_convolutions(graph)} - float_tensors
    for node in graph.source_nodes:
        if node.output[0] in selected_outputs:  # the quantizer needs a node name, and weights stored as float32
            weights = graph.add_constant(graph.get_constant(node.input[1]).astype(np.float32))
            inputs, attributes = [node.input[0], weights, *node.input[2:]], get_attributes(node)
            graph.add_node("Conv", *inputs, output_name=node.output[0], name=node.output[0], **attributes)
        else:
            graph.copy_node(node)
    return _run_quantizer(graph.build_model(), selected_outputs, calibration_inputs) if selected_outputs else model


def _run_quantizer(model: onnx.ModelProto, node_names: set[str], inputs: Sequence[Array]) -> onnx.ModelProto:
    import_onnxruntime()
    from onnxruntime import quantization

    feeds = ({"planes": input_tensor} for input_tensor in inputs)
    quantization.quant_utils.add_pre_process_metadata(model)  # `GraphRewriter` has inferred the shapes
    with tempfile.TemporaryDirectory() as directory:
        source_path, result_path = Path(directory, "source.onnx"), Path(directory, "result.onnx")
        onnx.save(model, source_path)
        quantization.quantize_static(
            source_path,
            result_path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=sorted(node_names),
            per_channel=True,
            extra_options=_QUANTIZER_OPTIONS,
        )
        return onnx.load(result_path)


def _select_int8_convolutions(graph: GraphRewriter) -> list[NodeProto]:
    """Exclude the first convolution, grouped ones and those on 1x1 inputs: little speedup, and the largest error."""
    convolutions = [node for node in graph.source_nodes if node.op_type == "Conv" and graph.is_constant(node.input[1])]
    return [
        node
        for node in convolutions[1:]
        if get_attributes(node)["group"] == 1 and np.prod(graph.get_shape(node.input[0])[2:]) > 1
    ]
