"""The TensorRT engine cache. A file name encodes everything its engine depends on, so stale entries never match."""

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path

from fvedge.runtime.inference import tensorrt_backend
from fvedge.runtime.inference.backend import GraphSpec
from fvedge.runtime.inference.gpu import require_gpu
from fvedge.runtime.utils.files import write_atomically

logger = logging.getLogger(__name__)

T = TypeVar("T")


def get_user_cache_directory() -> Path:
    """Return the per-user cache directory, which `fvedge export` writes and every recognizer searches."""
    return user_cache_path("fvedge") / "engines"


def get_engine_file_name(onnx_model: bytes) -> str:
    """Return the cache file name for the graph `onnx_model`, the installed TensorRT version and the GPU.

    Raises:
        BackendError: TensorRT is unavailable, or requires a GPU and there is none.
    """
    version = tensorrt_backend.import_tensorrt().__version__
    gpu_suffix = "" if tensorrt_backend.is_rtx() else f"-{require_gpu().name}-sm{require_gpu().compute_capability}"
    digest = hashlib.sha256(onnx_model).hexdigest()
    name = f"{digest[:24]}-{tensorrt_backend.find_module_name()}-{version}{gpu_suffix}.engine"
    return re.sub(r"[^\w.-]+", "_", name)


def save_engine(onnx_model: bytes, plan: bytes, directory: Path) -> Path:
    """Write a serialized engine to the cache.

    Args:
        onnx_model: The graph that the engine was built from.
        plan: The serialized engine.
        directory: Cache directory, created if necessary.

    Returns:
        The path of the engine file.
    """
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / get_engine_file_name(onnx_model)
    write_atomically(path, plan)
    return path


def read_cached_engines(onnx_model: bytes, directories: Iterable[Path | None]) -> Iterator[bytes]:
    """Yield each cached engine for the graph `onnx_model`: from `directories`, then from the user cache."""
    file_name = get_engine_file_name(onnx_model)
    for directory in dict.fromkeys(filter(None, [*directories, get_user_cache_directory()])):
        try:
            yield (directory / file_name).read_bytes()
        except OSError:
            continue


def open_engine(
    graph: GraphSpec,
    open_backend: Callable[[bytes], T],
    cache_directory: Path | None = None,
    model_directory: Path | None = None,
    stop_event: threading.Event | None = None,
) -> T:
    """Open the first cached engine that loads and is valid, or build and cache a new one.

    Args:
        graph: The graph to run.
        open_backend: Loads and validates a serialized engine, and raises on any failure.
        cache_directory: Searched first, and receives a new engine. Defaults to the user cache.
        model_directory: Searched second.
        stop_event: Cancels a build when set.

    Returns:
        The result of `open_backend`.

    Raises:
        BackendError: The new engine cannot be built, or fails validation.
    """
    for plan in read_cached_engines(graph.onnx_model, [cache_directory, model_directory]):
        try:
            return open_backend(plan)
        except Exception as error:  # a driver update or file corruption can cause any exception type
            logger.info("Skipping a cached engine, because %s.", error)
    plan = tensorrt_backend.build_engine(graph.onnx_model, stop_event, graph.dimension_ranges)
    backend = open_backend(plan)
    try:
        save_engine(graph.onnx_model, plan, cache_directory or get_user_cache_directory())
    except OSError as error:
        logger.warning("Cannot cache the engine (%s); it will be rebuilt at every startup.", error)
    return backend
