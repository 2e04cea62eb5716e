import signal
from contextlib import closing

import numpy as np
import pytest

from fvedge.runtime.errors import BackendError
from fvedge.runtime.inference import CpuSearch, QuantizedIndex
from fvedge.runtime.inference.faiss_process import GpuSearch


def test_search_follows_updates_and_survives_child_abort():
    embeddings, index = np.random.default_rng(0).standard_normal((50, 512), np.float32) / 512**0.5, QuantizedIndex()
    with closing(GpuSearch(on_gpu=False)) as search:
        for removed_keys, added_embeddings in (((), dict(enumerate(embeddings))), ((), {}), ((3, 7), {})):
            index.update_rows(removed_keys, added_embeddings)
            assert np.array_equal(search(index, embeddings[7:8], 5)[1], CpuSearch()(index, embeddings[7:8], 5)[1])
        search.process.send_signal(signal.SIGKILL)
        with pytest.raises(BackendError, match="FAISS process exited with code -9"):
            search(index, embeddings[:1], 5)
