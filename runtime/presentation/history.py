"""The record of a source's earlier presentations."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from fvedge.runtime.presentation.frame_analysis import FrameAnalysis
from fvedge.runtime.presentation.removal_verifier import RemovalVerifier
from fvedge.runtime.presentation.replay_detector import ReplayDetector

_logger = logging.getLogger(__name__)
_live_histories: "WeakKeyDictionary[object, PresentationHistory]" = WeakKeyDictionary()  # by frame source


class PresentationHistory:
    """Detects a presentation that continues or repeats an earlier one.

    Args:
        is_live: Whether the source is a live camera.
        removal_verifier: The verifier of an earlier history, or None for a new one.

    Attributes:
        is_live: As above.
        removal_verifier: Detects a finger that was not removed.
    """

    def __init__(self, *, is_live: bool, removal_verifier: RemovalVerifier | None = None) -> None:
        self.is_live = is_live
        self.removal_verifier = removal_verifier or RemovalVerifier()
        self._replay_detector = ReplayDetector(is_live=is_live)
        self._has_veins = False  # in any frame of the current presentation

    def record_finger_frame(self, analysis: FrameAnalysis) -> None:
        """Process a frame of the current presentation that has an outline."""
        has_veins = analysis.has_veins()
        if has_veins:
            self._replay_detector.record_finger_frame(analysis)
        # Frames without veins may already show the empty sensor, so they never replace frames with veins.
        if has_veins or not self._has_veins:
            self.removal_verifier.record_finger_frame(analysis)
        self._has_veins |= has_veins

    def detect_repetition(self, analysis: FrameAnalysis) -> bool:
        """Return whether the current presentation, whose latest frame is `analysis`, is not a new one."""
        if self.removal_verifier.detect_resumption(analysis):
            return True
        if self._replay_detector.is_replay:
            _logger.warning("The frames repeat an earlier presentation, and are ignored; check the camera's stream.")
        return self._replay_detector.is_replay

    def end_presentation(self, *, is_complete: bool, is_accepted: bool) -> None:
        """Record the end of the current presentation.

        Args:
            is_complete: Whether its finger must be removed before the next decision or capture.
            is_accepted: Whether its decision was an acceptance.
        """
        self.removal_verifier.end_presentation(is_complete=is_complete)
        self._replay_detector.end_presentation(is_accepted=is_accepted)
        self._has_veins = False


@contextmanager
def open_history(source: object, previous: PresentationHistory) -> Iterator[PresentationHistory]:
    """Provide the history for one frame loop.

    Args:
        source: The frames. The history of a live source carries over to its next frame loop, in any `Watch`.
        previous: The history of the caller's previous frame loop, whose last finger may still be on the sensor.
    """
    if not getattr(source, "is_live", False):
        yield PresentationHistory(is_live=False, removal_verifier=previous.removal_verifier)
        return
    history = _live_histories.pop(source, None) or PresentationHistory(is_live=True)
    try:
        yield history
    finally:
        _live_histories[source] = history
