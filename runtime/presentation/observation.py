"""The output of `Watch` for one frame."""

from dataclasses import dataclass

from fvedge.runtime.decision import Decision
from fvedge.runtime.extraction import CaptureQuality, Outline
from fvedge.runtime.gallery import Event
from fvedge.runtime.presentation.frame_analysis import FrameAnalysis
from fvedge.runtime.presentation.prompt import Prompt
from fvedge.runtime.source import Tick


@dataclass(frozen=True, eq=False)
class Observation:
    """The output of `Watch` for one tick.

    Attributes:
        tick: The input frame and its timestamps.
        prompt: The instruction to display.
        analysis: The frame's analysis, or None if no frame was analyzed.
        decision: The presentation's decision on the tick that produces it, otherwise None.
        event: The log entry of `decision`.
        card: The card number of the accepted person, or None.
    """

    tick: Tick
    prompt: Prompt
    analysis: FrameAnalysis | None = None
    decision: Decision | None = None
    event: Event | None = None
    card: int | None = None

    @property
    def outline(self) -> Outline | None:
        """The outline of a correctly placed finger, or None."""
        return self.analysis.outline if self.analysis else None

    @property
    def quality(self) -> CaptureQuality | None:
        """The frame's quality figures, or None if no frame was analyzed. They are computed on first use."""
        return self.analysis.quality if self.analysis else None
