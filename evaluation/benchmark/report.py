"""The benchmark report, as text and as JSON."""

from dataclasses import dataclass
from typing import Any

from fvedge.evaluation.benchmark.timing import STAGE_COLUMNS, CaseResult, LatencyPercentiles

_MIN_CPU_TIME_FRACTION = 0.97  # below this, the report warns about CPU contention


@dataclass(frozen=True)
class BenchmarkReport:
    """The result of `run_benchmark`.

    Attributes:
        hardware: The CPU, and the GPU if it was used.
        model_digest: First 12 digits of the model's SHA-256.
        backends: Backend name by pipeline stage.
        frame_description: The source and the size of the probes, such as "synthetic 640x480 frames".
        finger_count: Number of enrolled fingers.
        attempt_count: Number of timed attempts for each case.
        probe_count: Number of distinct probe frames. They are alternately mated and non-mated.
        accepted_count: Number of probe frames that were accepted.
        results: The result for fvedge, followed by those of the baselines.
        watch_latency: Latency of the deciding frame of a mated presentation through `Watch`, with its log write.
        cpu_time_fraction: Process CPU time divided by wall-clock time during the measurement.
        startup_time_s: Seconds from launching a new process to its first decision.
        peak_memory_mb: Peak resident memory of that process, or None where /proc is unavailable.
    """

    hardware: str
    model_digest: str
    backends: dict[str, str]
    frame_description: str
    finger_count: int
    attempt_count: int
    probe_count: int
    accepted_count: int
    results: list[CaseResult]
    watch_latency: LatencyPercentiles
    cpu_time_fraction: float
    startup_time_s: float
    peak_memory_mb: float | None

    def to_json(self) -> dict[str, Any]:
        """Return the object that `fvedge bench --json` prints. The keys are a published interface."""
        return {
            "machine": self.hardware,
            "model": self.model_digest,
            "backends": self.backends,
            "fingers": self.finger_count,
            "tries": self.attempt_count,
            "probes": self.probe_count,
            "accepted": self.accepted_count,
            "rows": [
                {
                    "name": result.name,
                    "runs_on": result.backend,
                    "whole": _serialize_latency(result.total),
                    "stages": {column: _serialize_latency(latency) for column, latency in result.stages.items()},
                }
                for result in self.results
            ],
            "core_share": self.cpu_time_fraction,
            "start_seconds": self.startup_time_s,
            "peak_megabytes": self.peak_memory_mb,
            "watch": _serialize_latency(self.watch_latency),
        }

    def __str__(self) -> str:
        memory = f"; peak memory {self.peak_memory_mb:.0f} MB" if self.peak_memory_mb else ""
        lines = [
            f"{self.hardware}; model {self.model_digest}; {', '.join(self.backends.values())}",
            f"{self.attempt_count:,} attempts with {self.frame_description} against {self.finger_count:,} fingers, "
            f"on one core; {self.accepted_count} of {self.probe_count} probes were accepted, and half are non-mated.",
            f"\n{'1:N latency, ms':<24}{'backend':<17}{'p50':>8}{'p99':>8}{'vs fvedge':>11}",
            *map(self._format_total_row, self.results),
            f"\n{'by stage, p50/p99 ms':<24}" + "".join(f"{column:>14}" for column in STAGE_COLUMNS),
            *map(_format_stage_row, self.results),
            f"\nfvedge p50 by probe: {_format_mated_medians(self.results[0])}.",
            "Deciding frame of a mated presentation through watch, including the log write: "
            f"p50 {self.watch_latency.p50_ms:.3f} ms, p99 {self.watch_latency.p99_ms:.3f} ms.",
            f"Process launch to first decision: {self.startup_time_s:.2f} s{memory}.",
        ]
        if self.cpu_time_fraction < _MIN_CPU_TIME_FRACTION:
            lines.append(
                f"Other processes used {1 - self.cpu_time_fraction:.0%} of the core; repeat the run on an idle core."
            )
        return "\n".join(lines)

    def _format_total_row(self, result: CaseResult) -> str:
        total = result.total
        ratio = total.p50_ms / self.results[0].total.p50_ms
        return f"{result.name:<24}{result.backend:<17}{total.p50_ms:>8.3f}{total.p99_ms:>8.3f}{ratio:>10.2f}x"


def _format_mated_medians(result: CaseResult) -> str:
    groups = (("mated", result.durations_s[::2]), ("non-mated", result.durations_s[1::2]))
    return ", ".join(
        f"{name} {LatencyPercentiles.from_samples(samples).p50_ms:.3f} ms" for name, samples in groups if samples
    )


def _format_stage_row(result: CaseResult) -> str:
    cells = {column: f"{latency.p50_ms:.3f}/{latency.p99_ms:.3f}" for column, latency in result.stages.items()}
    return f"{result.name:<24}" + "".join(f"{cells.get(column, '-'):>14}" for column in STAGE_COLUMNS)


def _serialize_latency(latency: LatencyPercentiles) -> dict[str, float]:
    return {"p50_ms": latency.p50_ms, "p99_ms": latency.p99_ms}
