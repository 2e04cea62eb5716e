"""Interleaved latency measurement, in total and by stage."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fvedge.runtime.extraction import Stage, record_stage, trace_stages
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress

# The report column that includes each pipeline stage. The names are keys of `fvedge bench --json`.
_COLUMN_BY_STAGE = {
    Stage.DETECTION: "find",
    Stage.PLACEMENT_CHECK: "find",
    Stage.DOWNSCALING: "crop",
    Stage.ROI_EXTRACTION: "crop",
    Stage.TEMPLATE_CREATION: "crop",
    Stage.ENHANCEMENT: "sobel",
    Stage.ENCODING: "encoder",
    Stage.CANDIDATE_SEARCH: "shortlist",
    Stage.COMPARISON: "decide",
    Stage.DECISION: "decide",
}
STAGE_COLUMNS = tuple(dict.fromkeys(_COLUMN_BY_STAGE.values()))
# Cases alternate in batches, so that CPU contention affects them equally. Warm-up attempts refill the CPU caches.
_BATCH_SIZE, _WARMUP_COUNT = 25, 3


@dataclass(frozen=True)
class BenchmarkCase:
    """An implementation to measure.

    Attributes:
        name: Row name in the report.
        backend: Name of the backend that runs its encoder.
        identify: Identifies one frame, and reports its stages through `record_stage`.
    """

    name: str
    backend: str
    identify: Callable[[Array], object]


@dataclass(frozen=True)
class LatencyPercentiles:
    """The 50th and 99th percentiles of a latency, in milliseconds."""

    p50_ms: float
    p99_ms: float

    @classmethod
    def from_samples(cls, durations_s: Sequence[float]) -> "LatencyPercentiles":
        """Compute nearest-rank percentiles of the non-empty `durations_s`, which are in seconds."""
        ordered = sorted(durations_s)
        return cls(*(round(1e3 * ordered[math.ceil(quantile * len(ordered)) - 1], 4) for quantile in (0.5, 0.99)))


@dataclass(frozen=True)
class CaseResult:
    """The latency of one `BenchmarkCase`.

    Attributes:
        name: Name of the case.
        backend: Backend of the case.
        total: End-to-end latency.
        stages: Latency for each of STAGE_COLUMNS that the case has.
        durations_s: End-to-end seconds of each attempt, in the order of the probes.
    """

    name: str
    backend: str
    total: LatencyPercentiles
    stages: dict[str, LatencyPercentiles]
    durations_s: list[float]


def measure_cases(cases: Sequence[BenchmarkCase], frames: Sequence[Array], attempt_count: int) -> list[CaseResult]:
    """Measure wall-clock latency.

    Args:
        cases: The implementations to measure.
        frames: The probes, which are used cyclically.
        attempt_count: Number of timed attempts for each case.

    Returns:
        One result for each case, in the same order.
    """
    samples_by_case: list[list[dict[str, float]]] = [[] for _ in cases]
    for start in track_progress(range(0, attempt_count, _BATCH_SIZE), "Measuring", "round"):
        for case, samples in zip(cases, samples_by_case, strict=True):
            for index in range(start - _WARMUP_COUNT, min(start + _BATCH_SIZE, attempt_count)):
                sample = _measure_attempt(case, frames[index % len(frames)])
                if index >= start:
                    samples.append(sample)
    return list(map(_summarize_samples, cases, samples_by_case))


def _measure_attempt(case: BenchmarkCase, frame: Array) -> dict[str, float]:
    """Return the seconds spent in each report column."""
    with trace_stages() as trace:
        record_stage(Stage.DECISION, case.identify(frame))
    durations_s: dict[str, float] = defaultdict(float)
    for stage, duration_s in trace.durations_s.items():
        durations_s[_COLUMN_BY_STAGE[stage]] += duration_s
    return durations_s


def _summarize_samples(case: BenchmarkCase, samples: Sequence[dict[str, float]]) -> CaseResult:
    stages = {
        column: LatencyPercentiles.from_samples([sample.get(column, 0) for sample in samples])
        for column in STAGE_COLUMNS
        if any(column in sample for sample in samples)
    }
    durations_s = [sum(sample.values()) for sample in samples]
    return CaseResult(case.name, case.backend, LatencyPercentiles.from_samples(durations_s), stages, durations_s)
