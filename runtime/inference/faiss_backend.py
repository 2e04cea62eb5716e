"""FAISS backends for the nearest-neighbor search over enrolled embeddings."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import faiss
import numpy as np

from fvedge.runtime.inference.backend import Backend
from fvedge.runtime.inference.model import EMBEDDING_SIZE
from fvedge.runtime.utils.arrays import Array

# Components of a unit embedding are about 0.044. Quantizing +/- this range to 8 bits changes a cosine by about 0.001.
QUANTIZATION_RANGE = 0.35
# A search scans 2-bit codes, and reranks this multiple of the requested neighbors with the 8-bit codes.
RERANK_FACTOR = 10
_LLOYD_MAX_LEVELS = (-1.51, -0.453, 0.453, 1.51)  # the optimal 2-bit quantizer of a standard normal variable
_GPU_SCRATCH_BYTES = 16 * 2**20  # the FAISS default is 1.5 GiB


class QuantizedIndex:
    """Embeddings quantized to 8 bits per component, and to 2 bits for the scan. Neither quantizer needs training data.

    Attributes:
        faiss_index: The FAISS inner-product index of both.
        keys: int64 key of each row.
        version: A token that is replaced by a new object on every update.
    """

    def __init__(self) -> None:
        self._indexes = _create_2_bit_index(), _create_8_bit_index()
        self.faiss_index: Any = faiss.IndexRefine(*self._indexes)
        self.faiss_index.k_factor = RERANK_FACTOR
        self.keys = np.empty(0, np.int64)
        self.version = object()

    def update_rows(self, removed_keys: Collection[int], added_embeddings: Mapping[int, Array]) -> None:
        """Remove rows, then append rows.

        Args:
            removed_keys: Keys to remove. Unknown keys are ignored.
            added_embeddings: Embeddings of shape (EMBEDDING_SIZE,), by key.
        """
        if removed_keys:
            is_removed = np.isin(self.keys, list(removed_keys))
            for index in self._indexes:
                index.remove_ids(np.flatnonzero(is_removed))  # preserves the order of the remaining rows
            self.keys = self.keys[~is_removed]
            self.faiss_index.ntotal = len(self.keys)
        if added_embeddings:
            self.faiss_index.add(np.array(list(added_embeddings.values()), np.float32).reshape(-1, EMBEDDING_SIZE))
            self.keys = np.append(self.keys, list(added_embeddings))
        self.version = object()


def _create_8_bit_index() -> Any:
    quantizer_type = faiss.ScalarQuantizer.QT_8bit_uniform
    index: Any = faiss.IndexScalarQuantizer(EMBEDDING_SIZE, quantizer_type, faiss.METRIC_INNER_PRODUCT)
    index.train(np.repeat(np.array([[-QUANTIZATION_RANGE], [QUANTIZATION_RANGE]], np.float32), EMBEDDING_SIZE, axis=1))
    return index


def _create_2_bit_index() -> Any:
    """Return a product quantizer with 4 bits for each pair of components, which FAISS scans with SIMD shuffles."""
    index: Any = faiss.IndexPQFastScan(EMBEDDING_SIZE, EMBEDDING_SIZE // 2, 4, faiss.METRIC_INNER_PRODUCT)
    codebook = np.array(list(itertools.product(_LLOYD_MAX_LEVELS, repeat=2)), np.float32) / EMBEDDING_SIZE**0.5
    faiss.copy_array_to_vector(np.tile(codebook.ravel(), EMBEDDING_SIZE // 2), index.pq.centroids)
    index.is_trained = True
    return index


# (index, float32 probe (1, EMBEDDING_SIZE), k) -> [cosine similarities (1, k), row numbers (1, k)], nearest first
SearchBackend: TypeAlias = Backend[[QuantizedIndex, Array, int], list[Array]]


def has_cuda() -> bool:
    """Return whether the installed FAISS is a GPU build."""
    return hasattr(faiss, "StandardGpuResources")


def create_flat_index(embeddings: Array, on_gpu: bool) -> Any:
    """Return an exact FAISS inner-product index.

    Args:
        embeddings: float32, shape (N, EMBEDDING_SIZE).
        on_gpu: Whether to create the index on the GPU.
    """
    untyped_faiss: Any = faiss
    if on_gpu:
        resources = untyped_faiss.StandardGpuResources()
        resources.setTempMemory(_GPU_SCRATCH_BYTES)
        resources.setPinnedMemory(_GPU_SCRATCH_BYTES)
        index = untyped_faiss.GpuIndexFlatIP(resources, EMBEDDING_SIZE)
        index.referenced_objects = [resources]
    else:
        index = untyped_faiss.IndexFlatIP(EMBEDDING_SIZE)
    index.add(embeddings)
    return index


class CpuSearch:
    """A `SearchBackend` that scans the quantized index on one thread."""

    name = "faiss"

    def __call__(self, index: QuantizedIndex, probe: Array, neighbor_count: int) -> list[Array]:
        thread_count = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)  # a single query is not parallelized, and idle OpenMP threads would busy-wait
        try:
            return list(index.faiss_index.search(probe, neighbor_count))
        finally:
            faiss.omp_set_num_threads(thread_count)

    def close(self) -> None:
        """Do nothing: this backend has no state."""
