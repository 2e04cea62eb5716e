"""Detection of a removal that the finger detector misses."""

from fvedge.runtime.presentation.frame_analysis import FrameAnalysis

REMOVAL_TIMEOUT_S = 0.15  # without veins, after the finger has been matched or captured
NO_VEIN_TIMEOUT_S = 5.0  # from the start of a presentation that shows no veins


class VeinMonitor:
    """Checks that the frames of one presentation continue to show veins in the same scene.

    Without this check, a detector that reports a finger on the empty sensor would block all later presentations.

    Args:
        start_time: The timestamp of the presentation's first frame, in seconds.
    """

    def __init__(self, start_time: float) -> None:
        self._start_time = start_time
        self._last_vein_frame: FrameAnalysis | None = None

    def detect_vein_loss(self, analysis: FrameAnalysis, *, is_acquired: bool) -> bool:
        """Process the next frame of the presentation.

        Args:
            analysis: The frame. Its encoder runs unless the scene has changed.
            is_acquired: Whether an attempt was made or the presentation is complete, which selects the short timeout.

        Returns:
            True if the timeout has expired and the presentation must end.
        """
        previous = self._last_vein_frame
        if (previous is None or analysis.is_same_scene(previous)) and analysis.has_veins():
            self._last_vein_frame = analysis
            return False
        if previous is None:
            return analysis.time - self._start_time >= NO_VEIN_TIMEOUT_S
        if is_acquired:
            return analysis.time - previous.time >= REMOVAL_TIMEOUT_S
        self._last_vein_frame = None  # the finger may still be moving into position
        return False
