"""A device for `tensorrt_backend.Engine` without a GPU. ONNX Runtime executes the "engine", which is an ONNX model."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx

from fvedge.runtime.inference import Session
from fvedge.runtime.inference.gpu import Buffer


class HostMemory:
    """A `DeviceMemory` whose device is host memory."""

    stream = 0
    activate_context = staticmethod(nullcontext)

    def __init__(self):
        self._allocations = []

    def allocate_zeros(self, byte_count):
        self._allocations.append(np.zeros(byte_count, np.uint8))
        return self._allocations[-1].ctypes.data

    def allocate_buffer(self, shape, dtype):
        host_array = np.empty(shape, dtype)
        return Buffer(host_array, self.allocate_zeros(host_array.nbytes))

    def write_array(self, device_address, array):
        assert any(0 <= device_address - block.ctypes.data <= block.size - array.nbytes for block in self._allocations)
        ctypes.memmove(device_address, array.ctypes.data, array.nbytes)

    def copy_to_device(self, buffer):
        self.write_array(buffer.device_address, buffer.host_array)

    def copy_to_host(self, buffer):
        ctypes.memmove(buffer.host_array.ctypes.data, buffer.device_address, buffer.host_array.nbytes)

    def capture_graph(self, enqueue):
        return enqueue

    def synchronize_stream(self):
        pass

    def close(self):
        assert self._allocations is not None, "freed twice"
        self._allocations = None


class FakeEngine:
    """The methods of `ICudaEngine` and `IExecutionContext` that `Engine` calls."""

    def __init__(self, plan):
        graph, self._session = onnx.load_from_string(plan).graph, Session(plan)
        types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
        self._shapes = {name: [size.dim_value or -1 for size in tensor.shape.dim] for name, tensor in types.items()}
        self._dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) for name, tensor in types.items()}
        self._input_names, self._arrays = [value.name for value in graph.input], {}
        self.num_io_tensors, self.get_tensor_name = len(types), list(types).__getitem__
        self.get_tensor_shape, self.get_tensor_dtype = self._shapes.get, self._dtypes.get
        self.get_tensor_mode = self._input_names.__contains__

    def create_execution_context(self):
        return self

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        shape, dtype = self._shapes[name], self._dtypes[name]
        memory = (ctypes.c_uint8 * (np.prod(shape) * dtype.itemsize)).from_address(address)
        self._arrays[name] = np.frombuffer(memory, dtype).reshape(shape)
        return True

    def execute_async_v3(self, stream):
        outputs = self._session(*map(self._arrays.get, self._input_names))
        for name, values in zip(self._session.output_names, outputs, strict=True):
            self._arrays[name][...] = values
        return True


FAKE_TENSORRT = SimpleNamespace(
    __version__="10.0",
    Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=FakeEngine),
    TensorIOMode=SimpleNamespace(INPUT=True),
    nptype=lambda dtype: dtype,
)
