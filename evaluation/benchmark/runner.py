"""Benchmark `Recognizer.identify` on an on-disk gallery, `Watch`, the baselines, and process startup."""

import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from fvedge.evaluation.benchmark.baselines import create_baseline_cases
from fvedge.evaluation.benchmark.presentation import measure_presentations
from fvedge.evaluation.benchmark.probes import populate_gallery
from fvedge.evaluation.benchmark.report import BenchmarkReport
from fvedge.evaluation.benchmark.timing import BenchmarkCase, measure_cases
from fvedge.evaluation.datasets import Dataset, read_dataset
from fvedge.runtime import Recognizer
from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.inference import find_gpu
from fvedge.runtime.utils.arrays import Array

_MAX_PRESENTATION_COUNT = 200  # each one takes a dozen frames and a disk write
_STARTUP_RUN_COUNT = 3
# On Linux, `getrusage` inherits the parent's peak memory, so the child process reads its own from /proc.
_STARTUP_SCRIPT = """
import pathlib, sys, numpy
from fvedge.runtime import Recognizer
with Recognizer(sys.argv[1], backend=sys.argv[2], background_build=True) as recognizer:
    recognizer.identify(numpy.load(sys.argv[3]))
    status = pathlib.Path("/proc/self/status")
    print(status.read_text() if status.exists() else "", flush=True)
"""


def run_benchmark(
    finger_count: int = 4000,
    attempt_count: int = 1000,
    model_path: Path | None = None,
    backend: str | None = None,
    frames_directory: Path | None = None,
) -> BenchmarkReport:
    """Measure latency on a temporary gallery. For single-core results, call `pin_to_one_core` first.

    Args:
        finger_count: Number of fingers to enroll; at least 8.
        attempt_count: Number of timed attempts for each case.
        model_path: Defaults to the bundled model.
        backend: The backend option, as `Recognizer` accepts it.
        frames_directory: A dataset, as `read_dataset` accepts it. Defaults to synthetic fingers.

    Raises:
        InvalidInputError: `frames_directory` is not a dataset with at least 16 usable fingers.
        ModelError: The model is invalid, or rejects most synthetic fingers.
        BackendError: A requested backend cannot run.
    """
    dataset = read_dataset(frames_directory) if frames_directory else None
    with tempfile.TemporaryDirectory() as directory:
        home, probe_path = Path(directory, "home"), Path(directory, "probe.npy")
        with Recognizer(home, model=model_path, backend=backend) as recognizer, ExitStack() as resources:
            model, pipeline = recognizer.extractor.model, recognizer.extractor.pipeline
            probes = populate_gallery(recognizer, finger_count, dataset)
            accepted_count = sum(recognizer.identify(probe).accepted for probe in probes)
            backends = {stage: selector.name for stage, selector in pipeline.stages.items()}
            hardware = _describe_hardware(pipeline.primary_stage.is_on_gpu)
            cases = [
                BenchmarkCase("fvedge", recognizer.backend, recognizer.identify),
                *create_baseline_cases(model, pipeline, finger_count, resources),
            ]
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            results = measure_cases(cases, probes, attempt_count)
            cpu_time_fraction = (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)
            watch_latency = measure_presentations(recognizer, probes[::2], min(attempt_count, _MAX_PRESENTATION_COUNT))
        np.save(probe_path, probes[0])
        startups = sorted(_measure_startup(home, backend, probe_path) for _ in range(_STARTUP_RUN_COUNT))
    startup_time_s, peak_memory_mb = startups[_STARTUP_RUN_COUNT // 2]
    return BenchmarkReport(
        hardware=hardware,
        model_digest=model.digest[:12],
        backends=backends,
        frame_description=_describe_frames(probes, dataset),
        finger_count=finger_count,
        attempt_count=attempt_count,
        probe_count=len(probes),
        accepted_count=accepted_count,
        results=results,
        watch_latency=watch_latency,
        cpu_time_fraction=round(cpu_time_fraction, 3),
        startup_time_s=startup_time_s,
        peak_memory_mb=peak_memory_mb,
    )


def _describe_frames(probes: list[Array], dataset: Dataset | None) -> str:
    sizes = "/".join(dict.fromkeys(f"{probe.shape[1]}x{probe.shape[0]}" for probe in probes))
    return f"{sizes} frames from dataset {dataset.name}" if dataset else f"synthetic {sizes} frames"


def _measure_startup(home: Path, backend: str | None, probe_path: Path) -> tuple[float, float | None]:
    """Return the seconds from process launch to the first decision, and the peak resident memory in MB."""
    command = [sys.executable, "-c", _STARTUP_SCRIPT, str(home), backend or "auto", str(probe_path)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        process.stdout.readline()
        duration_s = time.perf_counter() - start_time
        peak_kib = re.search(r"VmHWM:\s*(\d+)", process.stdout.read())
    if process.returncode:
        raise FvedgeError(f"The startup benchmark exited with code {process.returncode}; see its error above.")
    return round(duration_s, 3), round(int(peak_kib[1]) * 1024 / 1e6, 1) if peak_kib else None


def _describe_hardware(uses_gpu: bool) -> str:
    cpu_model = None
    with suppress(OSError):
        cpu_model = re.search(r"^(?:model name|Model)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gpu = find_gpu() if uses_gpu else None
    return (cpu_model[1] if cpu_model else platform.machine()) + (f" with {gpu.name}" if gpu else "")
