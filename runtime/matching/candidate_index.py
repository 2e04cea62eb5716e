"""Candidate retrieval for 1:N identification, by embedding similarity."""

from collections.abc import Sequence

import numpy as np

from fvedge.runtime.inference import CpuSearch, QuantizedIndex, SearchBackend
from fvedge.runtime.utils.arrays import Array

_MAX_PENDING_ADDITIONS = 1024
_MAX_PENDING_REMOVALS = 32  # a removal repacks the whole index, so searches filter out these keys instead


class CandidateIndex:
    """Unit embeddings under integer keys. Updates are batched, so loading a gallery needs few FAISS calls.

    Args:
        search_backend: Runs the nearest-neighbor search. Defaults to FAISS on the CPU.
    """

    def __init__(self, search_backend: SearchBackend | None = None) -> None:
        self._search_backend: SearchBackend = search_backend or CpuSearch()
        self._index = QuantizedIndex()
        self._pending_removals: set[int] = set()
        self._pending_additions: dict[int, Array] = {}

    def add_embedding(self, key: int, embedding: Array) -> None:
        """Add a unit `embedding` of shape (EMBEDDING_SIZE,) under an unused `key`."""
        if key in self._pending_removals:
            self._flush_removals()
        self._pending_additions[key] = embedding.astype(np.float16)  # the precision of a stored embedding
        if len(self._pending_additions) >= _MAX_PENDING_ADDITIONS:
            self._flush_additions()

    def add_embeddings(self, keys: Sequence[int], embeddings: Array) -> None:
        """Add float16 unit `embeddings` of shape (len(keys), EMBEDDING_SIZE) under unused `keys`."""
        if not self._pending_removals.isdisjoint(keys):
            self._flush_removals()
        self._pending_additions.update(zip(keys, embeddings, strict=True))
        self._flush_additions()

    def remove_embedding(self, key: int) -> None:
        """Remove the embedding under `key`, if there is one."""
        if self._pending_additions.pop(key, None) is None:
            self._pending_removals.add(key)

    def find_nearest_keys(self, embedding: Array, max_count: int) -> list[int]:
        """Return up to `max_count` keys, in decreasing order of cosine similarity to `embedding`."""
        if len(self._pending_removals) > _MAX_PENDING_REMOVALS:
            self._flush_removals()
        if self._pending_additions:
            self._flush_additions()
        count = min(max_count + len(self._pending_removals), len(self._index.keys))
        if count < 1:
            return []
        rows = self._search_backend(self._index, embedding.astype(np.float32).reshape(1, -1), count)[1][0]
        keys: list[int] = self._index.keys[rows[rows >= 0]].tolist()  # FAISS returns -1 for a probe that contains NaN
        return [key for key in keys if key not in self._pending_removals][:max_count]

    def _flush_additions(self) -> None:
        self._index.update_rows((), self._pending_additions)
        self._pending_additions = {}

    def _flush_removals(self) -> None:
        self._index.update_rows(self._pending_removals, {})
        self._pending_removals = set()
