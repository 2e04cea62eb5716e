"""Utilities for rewriting ONNX graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from fvedge.runtime.utils.arrays import Array

FLOAT, FLOAT16, INT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8
_MIN_FLOAT16_WEIGHT_COUNT = 8192  # above the size of the local contrast matrices, which need float32
_CONVOLUTION_DEFAULTS = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [0, 0, 0, 0]}


def get_attributes(node: NodeProto) -> dict[str, Any]:
    """Decode the attributes of a node.

    Args:
        node: An ONNX node.

    Returns:
        The attribute values by name, including the defaults of a 2-D convolution.
    """
    defaults = _CONVOLUTION_DEFAULTS if node.op_type == "Conv" else {}
    return defaults | {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def find_ancestors(nodes: Iterable[NodeProto], tensor_names: Iterable[str]) -> set[str]:
    """Find the transitive inputs of some tensors.

    Args:
        nodes: The nodes of a graph, in topological order.
        tensor_names: The tensors to start from.

    Returns:
        `tensor_names` and the names of all tensors that they depend on.
    """
    ancestors = set(tensor_names)
    for node in reversed(list(nodes)):
        if ancestors.intersection(node.output):
            ancestors.update(node.input)
    return ancestors


def store_weights_as_float16(model: onnx.ModelProto) -> None:
    """Store large weight tensors as float16, which halves the file size.

    Inference remains float32: each weight is followed by a Cast node, which is constant-folded at load time.

    Args:
        model: The model, modified in place.
    """
    for tensor in model.graph.initializer:
        weights = numpy_helper.to_array(tensor)
        if weights.dtype == np.float32 and weights.size >= _MIN_FLOAT16_WEIGHT_COUNT:
            name = tensor.name
            tensor.CopyFrom(numpy_helper.from_array(weights.astype(np.float16), f"{name}.half"))
            model.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=FLOAT))


class GraphRewriter:
    """Builds a new graph while the caller iterates over the nodes of a source graph.

    Args:
        model: The source model, which is not modified.

    Attributes:
        source_nodes: The nodes of the source graph, in topological order.
        output_names: The names of the graph outputs.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        graph = self._model.graph
        self.source_nodes = list(graph.node)
        self.output_names = [output.name for output in graph.output]
        self._tensor_types = {value.name: value.type.tensor_type for value in [*graph.input, *graph.value_info]}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._stored_names: dict[str, str] = {name: name for name in self._constants}
        for node in self.source_nodes:
            if node.op_type == "Constant":
                self._constants[node.output[0]] = node.attribute[0].t
                self._stored_names[node.output[0]] = node.output[0]
            elif node.op_type in ("Cast", "Identity") and node.input[0] in self._stored_names:
                self._stored_names[node.output[0]] = self._stored_names[node.input[0]]
        self._new_nodes: list[NodeProto] = []
        self._generated_name_count = 0

    def get_shape(self, name: str) -> list[int]:
        """Return the inferred shape of tensor `name`: 0 for a dynamic dimension, and empty if it is unknown."""
        return [dim.dim_value for dim in self._tensor_types[name].shape.dim] if name in self._tensor_types else []

    def is_constant(self, name: str) -> bool:
        """Return whether tensor `name` is a stored constant, or a Cast or Identity of one."""
        return name in self._stored_names

    def get_stored_name(self, name: str) -> str:
        """Return the name under which constant `name` is stored, before any Cast."""
        return self._stored_names[name]

    def get_constant(self, name: str) -> Array:
        """Return the value of constant `name`, in its stored dtype."""
        return numpy_helper.to_array(self._constants[self._stored_names[name]])

    def add_constant(self, value: Array) -> str:
        """Add an initializer.

        Args:
            value: The constant.

        Returns:
            The generated tensor name.
        """
        name = self._generate_name()
        self._model.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def add_node(self, op_type: str, *input_names: str, output_name: str = "", **attributes: Any) -> str:
        """Append a node with one output to the new graph.

        Args:
            op_type: The ONNX operator.
            *input_names: The input tensors.
            output_name: The output tensor; generated if empty.
            **attributes: Passed to `onnx.helper.make_node`.

        Returns:
            The name of the output tensor.
        """
        output_name = output_name or self._generate_name()
        self._new_nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def copy_node(self, node: NodeProto) -> None:
        """Append `node` to the new graph unchanged."""
        self._new_nodes.append(node)

    def build_model(self) -> onnx.ModelProto:
        """Assemble the new graph.

        Returns:
            A model with the source's metadata, and without the nodes and initializers that no output depends on.
        """
        used_names = find_ancestors(self._new_nodes, self.output_names)
        source_graph = self._model.graph
        graph = helper.make_graph(
            [node for node in self._new_nodes if used_names.intersection(node.output)],
            source_graph.name,
            source_graph.input,
            source_graph.output,
            [tensor for tensor in source_graph.initializer if tensor.name in used_names],
        )
        model = helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)
        model.metadata_props.extend(self._model.metadata_props)
        return model

    def _generate_name(self) -> str:
        self._generated_name_count += 1
        return f"rewritten.{self._generated_name_count}"
