"""The backend registry: the stage, dependency check and factory of each backend."""

import importlib.util
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.inference import faiss_backend, onnxruntime_backend, opencv_backend, tensorrt_backend
from fvedge.runtime.inference.backend import Backend, GraphSpec
from fvedge.runtime.inference.engine_cache import open_engine
from fvedge.runtime.inference.faiss_backend import CpuSearch
from fvedge.runtime.inference.faiss_process import GpuSearch
from fvedge.runtime.inference.gpu import NO_GPU_REASON, TURING_COMPUTE_CAPABILITY, DeviceMemory, find_gpu
from fvedge.runtime.inference.model import Model
from fvedge.runtime.inference.onnxruntime_backend import CUDA_PROVIDER, Session
from fvedge.runtime.inference.onnxruntime_gpu_backend import BoundSession
from fvedge.runtime.inference.opencv_backend import CpuSobel, CudaSobel
from fvedge.runtime.inference.tensorrt_backend import Engine

# These values appear in the JSON output of `fvedge bench` and `fvedge doctor`.
SOBEL_STAGE, ENCODER_STAGE, SEARCH_STAGE = "sobel", "encoder", "shortlist"
MEMORY_STAGE = "memory"  # selects the library that manages TensorRT's device memory


@dataclass(frozen=True)
class BackendContext:
    """The arguments of a backend factory.

    Attributes:
        model: The model to run.
        create_graph: Returns the graph of the encoder stage, for a GPU backend.
        memory_name: Registry name of the device memory library.
        cache_directory: Directory for TensorRT engines, or None for the user cache.
        validate_backend: Returns a backend if its outputs match the CPU's. Otherwise closes it and raises.
        stop_event: Cancels an engine build when set.
    """

    model: Model
    create_graph: Callable[[], GraphSpec]
    memory_name: str
    cache_directory: Path | None
    validate_backend: Callable[[Any], Any] = lambda backend: backend
    stop_event: threading.Event | None = None


@dataclass(frozen=True)
class BackendSpec:
    """The registry entry of a backend.

    Attributes:
        name: The value that `--backend` accepts.
        stage: The stage that the backend runs.
        create_backend: The factory.
        is_installed: The dependency check of a GPU backend. None for a CPU backend, which is always available.
        missing_reason: A clause that describes a failed dependency check. Defaults to "<name> is not installed".
        install_hint: How to install the dependency.
        supports_jetson: Whether `install_hint` applies to a Jetson.
    """

    name: str
    stage: str
    create_backend: Callable[[BackendContext], Backend[..., Any]]
    is_installed: Callable[[], object] | None = None
    missing_reason: str | None = None
    install_hint: str = "fvedge setup-gpu"
    supports_jetson: bool = True


@dataclass(frozen=True)
class MemorySpec:
    """The registry entry of a device memory library. The attributes correspond to those of `BackendSpec`."""

    name: str
    create_memory: Callable[[], DeviceMemory]
    is_installed: Callable[[], object]
    stage: str = MEMORY_STAGE
    missing_reason: str | None = None


def open_tensorrt_backend(graph: GraphSpec, plan: bytes, memory_name: str) -> Backend[..., Any]:
    """Return the backend of `graph` on its serialized engine `plan`, with the memory library `memory_name`."""
    return graph.create_backend(lambda shapes: Engine(plan, open_memory(memory_name), shapes))


def _open_cached_tensorrt_backend(context: BackendContext) -> Backend[..., Any]:
    graph = context.create_graph()

    def open_backend(plan: bytes) -> Backend[..., Any]:
        backend = open_tensorrt_backend(graph, plan, context.memory_name)
        context.validate_backend(backend)
        return backend

    return open_engine(graph, open_backend, context.cache_directory, context.model.directory, context.stop_event)


def _open_onnxruntime_gpu_backend(context: BackendContext) -> Backend[..., Any]:
    graph = context.create_graph()
    return graph.create_backend(lambda shapes: BoundSession(graph.onnx_model, shapes, CUDA_PROVIDER))


def _create_cuda_bindings_memory() -> DeviceMemory:
    from fvedge.runtime.inference.cuda_bindings_memory import CudaBindingsMemory

    return CudaBindingsMemory()


def _create_pycuda_memory() -> DeviceMemory:
    from fvedge.runtime.inference.pycuda_memory import PyCudaMemory

    return PyCudaMemory()


def _has_modules(*names: str) -> bool:
    return all(map(importlib.util.find_spec, names))


# Within a stage, GPU entries are in order of preference.
_SPECS: tuple[BackendSpec | MemorySpec, ...] = (
    BackendSpec(CpuSobel.name, SOBEL_STAGE, lambda _: CpuSobel()),
    BackendSpec(
        CudaSobel.name,
        SOBEL_STAGE,
        lambda _: CudaSobel(),
        opencv_backend.has_cuda,
        missing_reason="OpenCV was built without CUDA",
        install_hint="build OpenCV with CUDA, as described in docs/hardware.md",
    ),
    BackendSpec(Session.name, ENCODER_STAGE, lambda context: context.model.encoder),
    BackendSpec(Engine.name, ENCODER_STAGE, _open_cached_tensorrt_backend, tensorrt_backend.find_module_name),
    BackendSpec(
        BoundSession.name,
        ENCODER_STAGE,
        _open_onnxruntime_gpu_backend,
        onnxruntime_backend.has_cuda,
        supports_jetson=False,
    ),
    MemorySpec("cuda-bindings", _create_cuda_bindings_memory, lambda: _has_modules("cuda", "cuda.bindings")),
    MemorySpec("pycuda", _create_pycuda_memory, lambda: _has_modules("pycuda")),
    BackendSpec(CpuSearch.name, SEARCH_STAGE, lambda _: CpuSearch()),
    BackendSpec(GpuSearch.name, SEARCH_STAGE, lambda _: GpuSearch(), faiss_backend.has_cuda, supports_jetson=False),
)
_SPECS_BY_NAME = {spec.name: spec for spec in _SPECS}
BACKENDS = {spec.name: spec for spec in _SPECS if isinstance(spec, BackendSpec)}
MEMORY_LIBRARIES = {spec.name: spec for spec in _SPECS if isinstance(spec, MemorySpec)}
CPU_NAMES = tuple(spec.name for spec in _SPECS if spec.is_installed is None)
GPU_NAMES = tuple(spec.name for spec in _SPECS if spec.is_installed is not None)
PRESETS = {"auto": (), "cpu": CPU_NAMES, "cuda": (CudaSobel.name, Engine.name, GpuSearch.name)}


def parse_request(request: str | None) -> dict[str, str]:
    """Parse the value of the backend option.

    Args:
        request: Backend or preset names, separated by commas, spaces or "+", such as "tensorrt,pycuda".

    Returns:
        The requested name by stage. Stages that are left to automatic selection are omitted.

    Raises:
        ConfigurationError: A name is unknown, or two names apply to the same stage.
    """
    names_by_stage: dict[str, str] = {}
    for token in re.findall(r"[^\s,+]+", (request or "").lower()):
        if token not in PRESETS and token not in _SPECS_BY_NAME:
            raise ConfigurationError(f"backend must be one of {', '.join([*PRESETS, *_SPECS_BY_NAME])}; got {token!r}.")
        for name in PRESETS.get(token, (token,)):
            _assign_stage(names_by_stage, name)
    if MEMORY_STAGE in names_by_stage:
        _assign_stage(names_by_stage, Engine.name)  # the only backend that uses a device memory library
    return names_by_stage


def is_fused_request(request: str | None) -> bool:
    """Return whether the backend option leaves the whole pipeline to one GPU graph, for which a library is installed.

    Naming a Sobel or a search backend selects the chain of three stages instead.

    Raises:
        ConfigurationError: `request` is invalid.
    """
    names_by_stage = parse_request(request)
    return not names_by_stage.keys() & {SOBEL_STAGE, SEARCH_STAGE} and any(
        names_by_stage.get(ENCODER_STAGE) in (None, spec.name) and not find_missing_dependency(spec.name)
        for spec in list_gpu_backends(ENCODER_STAGE)
    )


def _assign_stage(names_by_stage: dict[str, str], name: str) -> None:
    stage = _SPECS_BY_NAME[name].stage
    if (assigned_name := names_by_stage.setdefault(stage, name)) != name:
        raise ConfigurationError(f"Backends {assigned_name} and {name} both run the {stage} stage; specify only one.")


def create_cpu_backend(stage: str, context: BackendContext) -> Backend[..., Any]:
    """Create the CPU backend of `stage`."""
    (spec,) = (BACKENDS[name] for name in CPU_NAMES if BACKENDS[name].stage == stage)
    return spec.create_backend(context)


def list_gpu_backends(stage: str) -> list[BackendSpec]:
    """Return the GPU backends of `stage`, in order of preference."""
    return [spec for spec in BACKENDS.values() if spec.stage == stage and spec.name in GPU_NAMES]


def find_missing_dependency(name: str) -> str | None:
    """Return a clause that describes the missing dependency of the registry entry `name`, or None if it has none."""
    spec = _SPECS_BY_NAME[name]
    if spec.is_installed is None:
        return None
    if (gpu := find_gpu()) is None:
        return NO_GPU_REASON
    if name == Engine.name and tensorrt_backend.is_rtx() and gpu.compute_capability == TURING_COMPUTE_CAPABILITY:
        return "TensorRT for RTX has no float32 matrix product on Turing GPUs, which need `fvedge setup-gpu`"
    if name == Engine.name and all(map(find_missing_dependency, MEMORY_LIBRARIES)):
        return f"neither {' nor '.join(MEMORY_LIBRARIES)} is installed"
    return None if spec.is_installed() else spec.missing_reason or f"{name} is not installed"


def get_default_memory_name() -> str:
    """Return the name of the first available device memory library, or of the preferred one if none is available."""
    return next((name for name in MEMORY_LIBRARIES if not find_missing_dependency(name)), next(iter(MEMORY_LIBRARIES)))


def open_memory(name: str) -> DeviceMemory:
    """Import the device memory library `name`, and create a stream in the GPU's primary context."""
    return MEMORY_LIBRARIES[name].create_memory()
