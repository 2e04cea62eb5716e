"""The GPU-capable stages of recognition, each with its selected backend."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fvedge.runtime.inference import registry
from fvedge.runtime.inference.backend import GraphSpec, create_unavailable_error
from fvedge.runtime.inference.faiss_backend import QuantizedIndex
from fvedge.runtime.inference.model import EMBEDDING_SIZE, Model
from fvedge.runtime.inference.registry import ENCODER_STAGE, MEMORY_STAGE, SEARCH_STAGE, SOBEL_STAGE, BackendContext
from fvedge.runtime.inference.selector import BackendSelector
from fvedge.runtime.utils.arrays import Array

_TEST_INDEX_SIZE = 4000
_TEST_NEIGHBOR_COUNT = 8
_SEARCH_TOLERANCE = 1e-3


@dataclass(frozen=True)
class FusedStage:
    """A stage whose graph contains the encoder and every other stage.

    Attributes:
        selector: Holds the stage's CPU backend and its test input.
        create_graph: Builds the graph for a GPU backend.
    """

    selector: BackendSelector[..., Any]
    create_graph: Callable[[], GraphSpec]


class InferencePipeline:
    """Assigns each stage the requested backend, or else the first valid GPU backend that is faster than the CPU.

    Args:
        model: The model to run.
        request: Backend names, as `registry.parse_request` accepts them.
        cache_directory: Directory for TensorRT engines, or None for the user cache.
        background_build: Select the encoder backend on a separate thread, and use the CPU in the meantime.
        fused_stage: Receives the encoder stage's GPU backend. The three separate stages then stay on the CPU.

    Attributes:
        sobel: The Sobel enhancement stage.
        encoder: The encoder stage.
        search: The nearest-neighbor search stage.
        primary_stage: The fused stage if there is one, otherwise the encoder stage.
        stages: `sobel`, `primary_stage` and `search`, by stage name.
        memory_name: Name of the library that manages TensorRT's device memory.

    Raises:
        ConfigurationError: `request` is invalid.
        BackendError: A requested backend cannot run.
    """

    def __init__(
        self,
        model: Model,
        request: str | None,
        cache_directory: Path | None,
        background_build: bool,
        fused_stage: FusedStage | None = None,
    ) -> None:
        requested_names = registry.parse_request(request)
        for name in requested_names.values():
            if reason := registry.find_missing_dependency(name):
                raise create_unavailable_error(name, reason)
        self.memory_name = requested_names.get(MEMORY_STAGE) or registry.get_default_memory_name()
        create_graph = fused_stage.create_graph if fused_stage else partial(GraphSpec, model.data)
        context = BackendContext(model, create_graph, self.memory_name, cache_directory)

        vector = model.test_vector
        test_roi = vector.input_tensor[0, 0].astype(np.uint8)
        get_test_index = cache(_create_random_index)
        self.sobel: BackendSelector[[Array], Array] = BackendSelector(
            registry.create_cpu_backend(SOBEL_STAGE, context), lambda backend: [backend(test_roi)], tolerance=0
        )
        self.encoder: BackendSelector[[Array], list[Array]] = BackendSelector(
            registry.create_cpu_backend(ENCODER_STAGE, context),
            lambda backend: backend(vector.input_tensor),
            model.tolerance,
        )
        self.search: BackendSelector[[QuantizedIndex, Array, int], list[Array]] = BackendSelector(
            registry.create_cpu_backend(SEARCH_STAGE, context),
            lambda backend: backend(get_test_index(), vector.embedding, _TEST_NEIGHBOR_COUNT),
            _SEARCH_TOLERANCE,
        )
        self.primary_stage: BackendSelector[..., Any] = fused_stage.selector if fused_stage else self.encoder
        self.stages: dict[str, BackendSelector[..., Any]] = {
            SOBEL_STAGE: self.sobel,
            ENCODER_STAGE: self.primary_stage,
            SEARCH_STAGE: self.search,
        }
        try:
            for stage, selector in self.stages.items():
                if fused_stage and stage != ENCODER_STAGE:
                    continue
                in_background = background_build and stage == ENCODER_STAGE
                _select_backend(selector, stage, requested_names.get(stage), context, in_background)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the backend of every stage."""
        for selector in self.stages.values():
            selector.close()


def _select_backend(
    selector: BackendSelector[..., Any],
    stage: str,
    requested_name: str | None,
    context: BackendContext,
    in_background: bool,
) -> None:
    context = replace(context, validate_backend=selector.validate_backend, stop_event=selector.stop_event)
    factories = {}
    for spec in registry.list_gpu_backends(stage):
        if requested_name not in (None, spec.name):
            continue
        if reason := registry.find_missing_dependency(spec.name):
            selector.status_messages[spec.name] = reason
        else:
            factories[spec.name] = partial(spec.create_backend, context)
    selector.select_backend(factories, is_explicit=requested_name is not None, in_background=in_background)


def _create_random_index() -> QuantizedIndex:
    index = QuantizedIndex()
    embeddings = np.random.default_rng(0).standard_normal((_TEST_INDEX_SIZE, EMBEDDING_SIZE), np.float32)
    index.update_rows((), dict(enumerate(embeddings / EMBEDDING_SIZE**0.5)))
    return index
