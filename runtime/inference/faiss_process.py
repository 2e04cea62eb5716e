"""The `faiss-gpu` backend. FAISS aborts its process on a CUDA error or an unsupported GPU, so it runs in a child."""

import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from fvedge.runtime.errors import BackendError
from fvedge.runtime.inference.faiss_backend import CpuSearch, QuantizedIndex, create_flat_index
from fvedge.runtime.inference.model import EMBEDDING_SIZE
from fvedge.runtime.utils.arrays import Array

_MAX_NEIGHBOR_COUNT = 1024  # the largest k that every FAISS-GPU build supports
_REPLY_TIMEOUT_S = 120  # the first reply may include the driver's compilation of FAISS's kernels
# The child takes the parent's import path, so that it runs this copy of fvedge.
_CHILD_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as module; module.serve_searches()"


class GpuSearch:
    """A `SearchBackend` on FAISS-GPU. Its flat index cannot remove rows, so it is reloaded after every update.

    Args:
        on_gpu: If False, the child searches on the CPU.

    Attributes:
        process: The child process. It exits when this process does.
    """

    name = "faiss-gpu"

    def __init__(self, on_gpu: bool = True) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [sys.executable, "-c", _CHILD_PROGRAM, str(descriptor), str(int(on_gpu)), *sys.path]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True
            )
        self._loaded_version: object = None

    def __call__(self, index: QuantizedIndex, probe: Array, neighbor_count: int) -> list[Array]:
        if neighbor_count > _MAX_NEIGHBOR_COUNT:
            return CpuSearch()(index, probe, neighbor_count)
        is_current = self._loaded_version is index.version
        embeddings = None if is_current else index.faiss_index.reconstruct_n(0, len(index.keys))
        try:
            self._connection.send((embeddings, probe, neighbor_count))
            if not self._connection.poll(_REPLY_TIMEOUT_S):
                raise BackendError(f"the FAISS process did not reply within {_REPLY_TIMEOUT_S} s")
            results = list(self._connection.recv())
        except (EOFError, OSError) as error:
            raise BackendError(f"the FAISS process exited with code {self.process.wait()}") from error
        except BaseException:
            self.close()  # prevents the next request from reading a stale response
            raise
        self._loaded_version = index.version
        return results

    def close(self) -> None:
        """Kill the child process, which frees its GPU memory."""
        self._connection.close()
        self.process.kill()
        self.process.wait()


def serve_searches() -> None:
    """Serve `GpuSearch` requests until disconnection. `sys.argv` has the file descriptor, and `on_gpu` as 0 or 1."""
    connection: Any = Connection(int(sys.argv[1]))
    index = create_flat_index(np.empty((0, EMBEDDING_SIZE), np.float32), on_gpu=sys.argv[2] == "1")
    while True:
        try:
            embeddings, probe, neighbor_count = connection.recv()
        except EOFError:
            return
        if embeddings is not None:
            index.reset()
            index.add(embeddings)
        connection.send(index.search(probe, neighbor_count))
