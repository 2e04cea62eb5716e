"""The model file and the backends that execute it."""

from fvedge.runtime.inference import engine_cache, registry, tensorrt_backend
from fvedge.runtime.inference.backend import Backend, EncoderBackend, describe_error
from fvedge.runtime.inference.faiss_backend import CpuSearch, QuantizedIndex, SearchBackend, create_flat_index
from fvedge.runtime.inference.gpu import NO_GPU_REASON, find_gpu
from fvedge.runtime.inference.model import (
    BUNDLED_MODEL,
    CPU_GRAPH_KEY,
    DETECTOR_KEY,
    EMBEDDING_SIZE,
    FORMAT_KEY,
    FP32_TOLERANCE,
    MAP_SHAPE,
    MODEL_FILE_NAME,
    MODEL_FORMAT,
    NOT_DEPLOYABLE_KEY,
    PRECISION_KEY,
    TEST_VECTOR_KEY,
    TOLERANCES,
    Model,
    TestVector,
    compute_relative_errors,
)
from fvedge.runtime.inference.onnx_protobuf import add_initializers, merge_weights, read_metadata
from fvedge.runtime.inference.onnxruntime_backend import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    MAX_SAFE_INT8_WEIGHT,
    UINT8_ZERO_POINT,
    Session,
    import_onnxruntime,
    multiply_int8_matrices,
)
from fvedge.runtime.inference.pipeline import InferencePipeline

__all__ = [
    "BUNDLED_MODEL",
    "CPU_GRAPH_KEY",
    "CPU_PROVIDER",
    "CUDA_PROVIDER",
    "DETECTOR_KEY",
    "EMBEDDING_SIZE",
    "FORMAT_KEY",
    "FP32_TOLERANCE",
    "MAP_SHAPE",
    "MAX_SAFE_INT8_WEIGHT",
    "MODEL_FILE_NAME",
    "MODEL_FORMAT",
    "NOT_DEPLOYABLE_KEY",
    "NO_GPU_REASON",
    "PRECISION_KEY",
    "TEST_VECTOR_KEY",
    "TOLERANCES",
    "UINT8_ZERO_POINT",
    "Backend",
    "CpuSearch",
    "EncoderBackend",
    "InferencePipeline",
    "Model",
    "QuantizedIndex",
    "SearchBackend",
    "Session",
    "TestVector",
    "add_initializers",
    "compute_relative_errors",
    "create_flat_index",
    "describe_error",
    "engine_cache",
    "find_gpu",
    "import_onnxruntime",
    "merge_weights",
    "multiply_int8_matrices",
    "read_metadata",
    "registry",
    "tensorrt_backend",
]
