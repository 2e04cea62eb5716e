"""The CPU graph: a rewrite of the encoder that shares its weights and runs faster in ONNX Runtime.

The late layers have most of the weights and few spatial positions, so they are memory-bound. They are rewritten as
dynamically quantized int8 matrix multiplications.
"""

from enum import Enum

import numpy as np
import onnx
from onnx import NodeProto, helper

from fvedge.export.graph import INT8, GraphRewriter, find_ancestors, get_attributes
from fvedge.runtime.inference import MAX_SAFE_INT8_WEIGHT

# Measured on MobileNetV3: quantizing smaller convolutions too saved under 3% more time and tripled the score drift.
MIN_QUANTIZED_WEIGHT_COUNT = 32_768
_ONNXRUNTIME_DOMAIN = "com.microsoft"
_ELEMENTWISE_OPERATORS = {"Add", "Mul", "Relu", "Sigmoid", "HardSigmoid", "HardSwish"}


class QuantizationScope(Enum):
    """Which of the large 1x1 convolutions are quantized to int8, from fastest to most accurate."""

    ALL_LAYERS = "int8 in all large layers"
    EMBEDDING_ONLY = "int8 in embedding-only layers"
    NONE = "no int8"


class _CpuGraphOptimizer:
    """Rewrites a graph node by node. Each rule emits a replacement and returns True, or returns False."""

    def __init__(self, model: onnx.ModelProto, scope: QuantizationScope) -> None:
        self._graph = GraphRewriter(model)
        float_outputs = {
            QuantizationScope.ALL_LAYERS: [],
            QuantizationScope.EMBEDDING_ONLY: ["vein_map"],
            QuantizationScope.NONE: self._graph.output_names,
        }[scope]
        self._float_tensors = find_ancestors(self._graph.source_nodes, float_outputs)
        self._nhwc_tensors: dict[str, str] = {}  # by NCHW tensor name; MatMul requires channels last

    def build_model(self) -> onnx.ModelProto:
        """Apply the first matching rule to each node."""
        int8_rules = (self._quantize_pointwise_convolution, self._propagate_nhwc_layout)
        float_rules = (self._replace_mean_with_pooling, self._replace_broadcast_with_resize, self._crop_kernel)
        for node in self._graph.source_nodes:
            rules = float_rules if node.output[0] in self._float_tensors else (*int8_rules, *float_rules)
            if not any(rule(node) for rule in rules):
                self._graph.copy_node(node)
        return self._graph.build_model()

    def _get_nhwc_tensor(self, name: str) -> str:
        if name not in self._nhwc_tensors:
            self._nhwc_tensors[name] = self._graph.add_node("Transpose", name, perm=[0, 2, 3, 1])
        return self._nhwc_tensors[name]

    def _set_nhwc_output(self, node: NodeProto, nhwc_tensor: str) -> None:
        """Register the node's NHWC result, and add a transpose to NCHW, which is pruned if it is unused."""
        self._nhwc_tensors[node.output[0]] = nhwc_tensor
        self._graph.add_node("Transpose", nhwc_tensor, output_name=node.output[0], perm=[0, 3, 1, 2])

    def _quantize_pointwise_convolution(self, node: NodeProto) -> bool:
        """Replace a large 1x1 convolution with DynamicQuantizeMatMul, which requires no calibration."""
        graph = self._graph
        if node.op_type != "Conv" or not graph.is_constant(node.input[1]):
            return False
        attributes, weights = get_attributes(node), graph.get_constant(node.input[1])
        is_dense = attributes["group"] == 1 and attributes["strides"] == [1, 1] and not any(attributes["pads"])
        if not (is_dense and weights.shape[2:] == (1, 1) and weights.size >= MIN_QUANTIZED_WEIGHT_COUNT):
            return False
        max_magnitudes = np.maximum(abs(weights).max((1, 2, 3)).astype(np.float32), 1e-12)
        scales = graph.add_constant(max_magnitudes / MAX_SAFE_INT8_WEIGHT)
        # These nodes are constant-folded at load time, so the file stores no second copy of the weights.
        matrix = graph.add_node("Transpose", graph.add_node("Flatten", node.input[1]), perm=[1, 0])
        int8_matrix = graph.add_node("Cast", graph.add_node("Round", graph.add_node("Div", matrix, scales)), to=INT8)
        inputs = [self._get_nhwc_tensor(node.input[0]), int8_matrix, scales, "", *node.input[2:]]
        self._set_nhwc_output(node, graph.add_node("DynamicQuantizeMatMul", *inputs, domain=_ONNXRUNTIME_DOMAIN))
        return True

    def _propagate_nhwc_layout(self, node: NodeProto) -> bool:
        """Run an elementwise operator in NHWC, to avoid transposes between two matrix multiplications."""
        has_4d_inputs = all(len(self._graph.get_shape(name)) == 4 for name in node.input)
        has_nhwc_input = any(name in self._nhwc_tensors for name in node.input)
        if not (node.op_type in _ELEMENTWISE_OPERATORS and has_4d_inputs and has_nhwc_input):
            return False
        inputs = map(self._get_nhwc_tensor, node.input)
        self._set_nhwc_output(node, self._graph.add_node(node.op_type, *inputs, **get_attributes(node)))
        return True

    def _replace_mean_with_pooling(self, node: NodeProto) -> bool:
        """Use GlobalAveragePool, which supports ONNX Runtime's blocked NCHWc layout, instead of ReduceMean."""
        graph = self._graph
        if node.op_type != "ReduceMean" or len(graph.get_shape(node.input[0])) != 4:
            return False
        attributes = get_attributes(node)
        has_axes_input = len(node.input) > 1 and graph.is_constant(node.input[1])  # an attribute before opset 18
        axes = graph.get_constant(node.input[1]) if has_axes_input else attributes.get("axes", [])
        if {axis % 4 for axis in axes} != {2, 3} or not attributes.get("keepdims", 1):
            return False
        graph.add_node("GlobalAveragePool", node.input[0], output_name=node.output[0])
        return True

    def _replace_broadcast_with_resize(self, node: NodeProto) -> bool:
        """Upsample a squeeze-and-excitation gate, because the NCHWc layout does not support broadcasting."""
        if node.op_type != "Mul":
            return False
        shape, gate_shape = map(self._graph.get_shape, node.input)
        if len(shape) != 4 or gate_shape != [*shape[:2], 1, 1] or gate_shape == shape or not all(shape):
            return False
        scales = self._graph.add_constant(np.array([1, 1, *shape[2:]], np.float32))
        attributes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        resized_gate = self._graph.add_node("Resize", node.input[1], "", scales, **attributes)
        self._graph.add_node("Mul", node.input[0], resized_gate, output_name=node.output[0])
        return True

    def _crop_kernel(self, node: NodeProto) -> bool:
        """Remove the kernel rows of a convolution that only ever overlap the padding."""
        graph = self._graph
        shape = graph.get_shape(node.input[0]) if node.op_type == "Conv" else []
        if len(shape) != 4 or not all(shape) or not graph.is_constant(node.input[1]):
            return False
        attributes = get_attributes(node)
        (height, width), (top, left, bottom, right) = graph.get_constant(node.input[1]).shape[2:], attributes["pads"]
        margin = top - (shape[2] - 1)
        if margin < 1 or top != bottom or height != 2 * top + 1 or attributes["dilations"] != [1, 1]:
            return False
        start, end, axis = (graph.add_constant(np.array([value], np.int64)) for value in (margin, height - margin, 2))
        attributes.update(kernel_shape=[height - 2 * margin, width], pads=[top - margin, left, top - margin, right])
        kernel = graph.add_node("Slice", node.input[1], start, end, axis)
        graph.add_node("Conv", node.input[0], kernel, *node.input[2:], output_name=node.output[0], **attributes)
        return True


def optimize_for_cpu(model: onnx.ModelProto, scope: QuantizationScope) -> bytes:
    """Build the CPU graph.

    Args:
        model: The float32 encoder.
        scope: The layers to quantize.

    Returns:
        A serialized model without the initializers that it shares with `model`. `merge_weights` restores them.
    """
    cpu_model = _CpuGraphOptimizer(model, scope).build_model()
    cpu_model.opset_import.append(helper.make_opsetid(_ONNXRUNTIME_DOMAIN, 1))
    shared_names = {tensor.name for tensor in model.graph.initializer}
    new_initializers = [tensor for tensor in cpu_model.graph.initializer if tensor.name not in shared_names]
    del cpu_model.graph.initializer[:], cpu_model.metadata_props[:]
    cpu_model.graph.initializer.extend(new_initializers)
    serialized_model: bytes = cpu_model.SerializeToString()
    return serialized_model
