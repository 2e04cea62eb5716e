"""CPU affinity for latency measurements."""

import os


def pin_to_one_core() -> None:
    """Restrict this process and its children to one core.

    Call this before importing NumPy, OpenCV or FAISS, which size their thread pools at import time.
    """
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
