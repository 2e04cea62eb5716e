"""The ONNX protobuf operations of the CPU path, which must start without the slow import of `onnx`."""

from collections.abc import Iterator, Mapping

_IR_VERSION, _GRAPH, _OPSET, _METADATA = 1, 7, 8, 14  # ModelProto field numbers
_NODE, _INITIALIZER, _INPUT, _OUTPUT = 1, 5, 11, 12  # GraphProto field numbers
UINT8, INT8, INT32 = 2, 3, 6  # TensorProto.DataType
_VARINT, _LENGTH_DELIMITED = 0, 2  # the only wire types that these messages use


def read_metadata(model: bytes) -> dict[str, str]:
    """Return the `metadata_props` of a serialized ONNX model.

    Raises:
        ValueError: `model` is not a valid protobuf message.
        IndexError: `model` is truncated.
    """
    entries = (dict(_read_fields(entry)) for number, entry in _read_fields(memoryview(model)) if number == _METADATA)
    return {str(entry.get(1, b""), "utf-8"): str(entry.get(2, b""), "utf-8") for entry in entries}


def merge_weights(model: bytes, weight_source: bytes) -> bytes:
    """Return the serialized `model` with all initializers of the serialized model `weight_source` added."""
    graph = dict(_read_fields(memoryview(weight_source)))[_GRAPH]
    tensors = (_encode_bytes(number, tensor) for number, tensor in _read_fields(graph) if number == _INITIALIZER)
    return model + _encode_bytes(_GRAPH, b"".join(tensors))  # protobuf merges concatenated messages


def create_single_node_model(operator: str, input_types: Mapping[str, int], output_type: int) -> bytes:
    """Return a serialized opset 17 model that consists of one operator, with dynamic shapes.

    Args:
        operator: ONNX operator type.
        input_types: TensorProto data type of each input, by name, in the operator's order.
        output_type: TensorProto data type of the output.
    """

    def encode_value_info(name: str, data_type: int) -> bytes:
        return _encode_bytes(1, name.encode()) + _encode_bytes(2, _encode_bytes(1, _encode_integer(1, data_type)))

    node_inputs = b"".join(_encode_bytes(1, name.encode()) for name in input_types)
    node = node_inputs + _encode_bytes(2, b"result") + _encode_bytes(4, operator.encode())
    graph = (
        _encode_bytes(_NODE, node)
        + b"".join(_encode_bytes(_INPUT, encode_value_info(*item)) for item in input_types.items())
        + _encode_bytes(_OUTPUT, encode_value_info("result", output_type))
    )
    opset = _encode_bytes(_OPSET, _encode_integer(2, 17))
    return _encode_integer(_IR_VERSION, 8) + opset + _encode_bytes(_GRAPH, graph)


def _read_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the field number and the payload of each length-delimited field."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        size, offset = _read_varint(message, offset)
        field_number, wire_type = tag >> 3, tag & 7
        if wire_type == _LENGTH_DELIMITED and field_number > 0 and offset + size <= len(message):
            yield field_number, message[offset : offset + size]
            offset += size
        elif wire_type != _VARINT or tag == 0:
            raise ValueError(f"invalid protobuf field {field_number} with wire type {wire_type}")


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it."""
    value = 0
    for index in range(10):
        byte = message[offset + index]
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, offset + index + 1
    raise ValueError(f"protobuf varint at offset {offset} is longer than 10 bytes")


def _encode_bytes(field_number: int, payload: bytes | memoryview) -> bytes:
    return _encode_varint(field_number << 3 | _LENGTH_DELIMITED) + _encode_varint(len(payload)) + payload


def _encode_integer(field_number: int, value: int) -> bytes:
    return _encode_varint(field_number << 3 | _VARINT) + _encode_varint(value)


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
