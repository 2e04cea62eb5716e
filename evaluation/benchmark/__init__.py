"""`fvedge bench`: 1:N identification latency, compared with baseline implementations."""

from fvedge.evaluation.benchmark.baselines import (
    BASELINE_GRAPH_PATH,
    BASELINE_INPUT_SHAPE,
    WEIGHT_SHAPES_KEY,
    create_baseline_network,
)
from fvedge.evaluation.benchmark.distractors import add_distractors
from fvedge.evaluation.benchmark.report import BenchmarkReport
from fvedge.evaluation.benchmark.runner import run_benchmark

__all__ = [
    "BASELINE_GRAPH_PATH",
    "BASELINE_INPUT_SHAPE",
    "WEIGHT_SHAPES_KEY",
    "BenchmarkReport",
    "add_distractors",
    "create_baseline_network",
    "run_benchmark",
]
