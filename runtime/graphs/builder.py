"""Construction of ONNX graphs from Python expressions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper, version_converter

from fvedge.runtime.utils.arrays import Array

OPSET = 18  # the lowest that PyTorch's exporter emits; supported by TensorRT 10.3 in JetPack 6
IR_VERSION = 8

# A number becomes a float32 constant, a list an int64 constant, and an array keeps its dtype unless that is float64.
Operand: TypeAlias = "Tensor | Array | float | list[int]"
Shape: TypeAlias = Sequence[int | str]  # a string names a dynamic dimension


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. Every operator and method appends a node, and returns the node's output.

    Attributes:
        graph: The graph that contains the value.
        name: The ONNX tensor name.
    """

    graph: "GraphBuilder"
    name: str

    def apply_operator(self, operator: str, *operands: Operand, **attributes: Any) -> "Tensor":
        """Apply the ONNX `operator` to this tensor, followed by `operands`."""
        return self.graph.add_node(operator, self, *operands, **attributes)

    def __add__(self, other: Operand) -> "Tensor":
        return self.apply_operator("Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.apply_operator("Sub", other)

    def __rsub__(self, other: float) -> "Tensor":
        return self.graph.add_node("Sub", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.apply_operator("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.apply_operator("Div", other)

    def __matmul__(self, other: Operand) -> "Tensor":
        return self.apply_operator("MatMul", other)

    def __lt__(self, other: float) -> "Tensor":
        return self.apply_operator("Less", other)

    def __gt__(self, other: float) -> "Tensor":
        return self.apply_operator("Greater", other)

    def take_slice(self, index: int, axis: int = 0, count: int = 1) -> "Tensor":
        """Return `count` elements from `index` along `axis`. The axis is kept."""
        return self.apply_operator("Slice", [index], [index + count], [axis])

    def reshape(self, *shape: int) -> "Tensor":
        """Return the tensor with a new `shape`, in which one dimension may be -1."""
        return self.apply_operator("Reshape", list(shape))

    def cast(self, dtype: DTypeLike) -> "Tensor":
        """Convert the elements to the NumPy `dtype`."""
        return self.apply_operator("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, lower: Operand = -np.inf, upper: Operand = np.inf) -> "Tensor":
        """Limit the elements to a range. Unlike those of ONNX's Clip, the bounds may be tensors."""
        result = self if lower == -np.inf else self.apply_operator("Max", lower)
        return result if upper == np.inf else result.apply_operator("Min", upper)

    def select(self, if_true: Operand, if_false: Operand) -> "Tensor":
        """Choose between two operands, with this tensor as the condition."""
        return self.apply_operator("Where", if_true, if_false)

    def pad_reflected(self, size: int) -> "Tensor":
        """Add OpenCV's default border of `size` pixels to an image of shape (N, C, height, width)."""
        return self.apply_operator("Pad", [0, 0, size, size] * 2, mode="reflect")

    def reduce_sum(self, *axes: int, keepdims: bool = True) -> "Tensor":
        """Sum over `axes`."""
        return self.apply_operator("ReduceSum", list(axes), keepdims=int(keepdims))

    def reduce_mean(self, *axes: int, keepdims: bool = True) -> "Tensor":
        """Average over `axes`."""
        return self.apply_operator("ReduceMean", list(axes), keepdims=int(keepdims))

    def reduce_max(self, *axes: int, keepdims: bool = True) -> "Tensor":
        """Take the maximum over `axes`."""
        return self.apply_operator("ReduceMax", list(axes), keepdims=int(keepdims))


class GraphBuilder:
    """Accumulates the nodes of one ONNX model, in standard operators.

    Args:
        name: The name of the graph.
    """

    def __init__(self, name: str) -> None:
        self._graph = helper.make_graph([], name, [], [])

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape) -> Tensor:
        """Declare a graph input."""
        self._graph.input.append(_create_value_info(name, dtype, shape))
        return Tensor(self, name)

    def add_output(self, name: str, tensor: Tensor, dtype: DTypeLike, shape: Shape) -> None:
        """Declare `tensor` as a graph output."""
        self._graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self._graph.output.append(_create_value_info(name, dtype, shape))

    def add_constant(self, value: Operand) -> Tensor:
        """Store `value` as an initializer, unless it is already a tensor."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, int) else None)
        name = f"constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype == np.float64 else array, name)
        )
        return Tensor(self, name)

    def add_node(self, operator: str, *operands: Operand, output_count: int = 1, **attributes: Any) -> Tensor:
        """Append a node with `output_count` outputs, and return the last of them."""
        input_names = [self.add_constant(operand).name for operand in operands]
        output_names = [f"{operator}.{len(self._graph.node)}.{index}" for index in range(output_count)]
        self._graph.node.append(helper.make_node(operator, input_names, output_names, **attributes))
        return Tensor(self, output_names[-1])

    def add_network(self, prefix: str, onnx_model: bytes, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Inline another model.

        Args:
            prefix: Prepended to the names in `onnx_model`, to keep them unique.
            onnx_model: A serialized model in standard operators, of opset OPSET or lower.
            inputs: The value of each of its inputs.

        Returns:
            Its outputs.
        """
        model = version_converter.convert_version(onnx.load_from_string(onnx_model), OPSET)
        network = onnx.compose.add_prefix_graph(model.graph, prefix, inplace=True)
        for tensor, network_input in zip(inputs, network.input, strict=True):
            self._graph.node.append(helper.make_node("Identity", [tensor.name], [network_input.name]))
        self._graph.node.extend(network.node)
        self._graph.initializer.extend(network.initializer)
        return [Tensor(self, output.name) for output in network.output]

    def serialize_model(self) -> bytes:
        """Return the serialized ONNX model."""
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(self._graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="fvedge")
        serialized_model: bytes = model.SerializeToString()
        return serialized_model


def concatenate_tensors(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join `tensors` along an existing `axis`."""
    return tensors[0].apply_operator("Concat", *tensors[1:], axis=axis)


def _create_value_info(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
