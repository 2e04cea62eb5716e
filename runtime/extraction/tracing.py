"""Access to the intermediate results and the stage durations of recognition.

>>> with trace_stages() as trace:
...     recognizer.identify(frame)
>>> trace.results[Stage.ROI_EXTRACTION].shape
(64, 128)
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, TypeVar

T = TypeVar("T")


class Stage(Enum):
    """The stages of recognition in execution order. Each comment states the type of the result."""

    DOWNSCALING = auto()  # uint8 frame
    DETECTION = auto()  # Outline, or None without a finger
    PLACEMENT_CHECK = auto()  # Outline
    ROI_EXTRACTION = auto()  # uint8, ROI_SHAPE
    ENHANCEMENT = auto()  # float32, (2, *ROI_SHAPE)
    ENCODING = auto()  # [embedding, vein map]
    TEMPLATE_CREATION = auto()  # Template
    CANDIDATE_SEARCH = auto()  # list of finger keys
    COMPARISON = auto()  # Match, whatever its score, or None without a finger to compare
    DECISION = auto()  # Decision; recorded by the caller of the recognizer, if it needs the total duration


class StageTrace:
    """The stages that completed inside a `trace_stages` block.

    Attributes:
        results: The latest result of each stage. These are the pipeline's own objects: do not modify them.
        durations_s: Wall-clock seconds of each stage, summed over its runs. A run is measured from the end of the
            previous stage, or from the start of the trace.
    """

    def __init__(self) -> None:
        self.results: dict[Stage, Any] = {}
        self.durations_s: dict[Stage, float] = {}
        self._last_time = time.perf_counter()

    def add_result(self, stage: Stage, result: object) -> None:
        """Store the `result` of a `stage` that has just completed, and add the elapsed time to its duration."""
        now = time.perf_counter()
        self.results[stage] = result
        self.durations_s[stage] = self.durations_s.get(stage, 0.0) + now - self._last_time
        self._last_time = now


_active_trace: ContextVar[StageTrace | None] = ContextVar("active_trace", default=None)


@contextmanager
def trace_stages() -> Iterator[StageTrace]:
    """Yield a trace of the stages that the current thread runs inside the block."""
    trace = StageTrace()
    token = _active_trace.set(trace)
    try:
        yield trace
    finally:
        _active_trace.reset(token)


def record_stage(stage: Stage, result: T) -> T:
    """Add the `result` of `stage` to the active trace, if there is one, and return it unchanged."""
    if (trace := _active_trace.get()) is not None:
        trace.add_result(stage, result)
    return result
