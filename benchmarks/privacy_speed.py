"""Measure the single-core latency of `protect`: python benchmarks/privacy_speed.py [DATASET_DIRECTORY]

Uses synthetic fingerprints by default. Exits with status 1 if the p95 of any image size exceeds TARGET_LATENCY_MS.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from fvedge.evaluation.privacy_audit import find_candidate_sets
from fvedge.privacy import protect, read_print
from fvedge.simulator import Fingerprint

TARGET_LATENCY_MS = 50


def main() -> None:
    cv2.setNumThreads(1)
    if len(sys.argv) > 1:
        candidate_sets = find_candidate_sets(Path(sys.argv[1]))
        images = [read_print(path) for fingers in candidate_sets for captures in fingers for path in captures]
    else:
        images = [Fingerprint(seed).capture(seed, shape) for shape in ((380, 320), (480, 640)) for seed in range(30)]
    protect(images[0])  # Warm-up.
    latencies_ms = defaultdict(list)
    for gray in tqdm(images, delay=2):
        for matchable in (False, True):
            start_time = time.process_time()
            protect(gray, matchable=matchable)
            latencies_ms[gray.shape, matchable].append(1000 * (time.process_time() - start_time))
    print("size     mode       CPU ms: p50, p95, max")
    for ((height, width), matchable), samples in latencies_ms.items():
        percentiles = "".join(f"{value:7.1f}" for value in np.percentile(samples, (50, 95, 100)))
        print(f"{width}x{height}  {'matchable' if matchable else 'default  '}{percentiles}")
    sys.exit(int(max(np.percentile(samples, 95) for samples in latencies_ms.values()) > TARGET_LATENCY_MS))


if __name__ == "__main__":
    main()
