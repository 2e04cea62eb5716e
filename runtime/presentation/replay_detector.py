"""Detection of a stream that repeats the frames of an earlier presentation."""

from collections import OrderedDict

from fvedge.runtime.presentation.frame_analysis import FrameAnalysis

MAX_DIGEST_COUNT = 100_000  # about an hour of frames with a finger, at 30 frames per second
_ROW_STEP = 4  # the noise of a quarter of the rows identifies a frame


class ReplayDetector:
    """Compares frames by digest. Sensor noise makes every real frame unique.

    Similarity is no evidence of a replay: 37% of SDUMLA-HMT's pairs of captures of one finger have a placement
    correlation above 0.9.

    Args:
        is_live: Whether the source is a live camera. Other sources may present one still image twice, so for them a
            replay is a repetition of two different frames of an accepted presentation.
    """

    def __init__(self, *, is_live: bool) -> None:
        self._is_live = is_live
        self._previous_digests: OrderedDict[int, None] = OrderedDict()
        self._current_digests: set[int] = set()
        self._repeated_count = 0

    @property
    def is_replay(self) -> bool:
        """Whether the current presentation repeats an earlier one."""
        return self._repeated_count >= (1 if self._is_live else 2)

    def record_finger_frame(self, analysis: FrameAnalysis) -> None:
        """Process a frame of the current presentation that shows veins."""
        digest = hash(analysis.gray[::_ROW_STEP].tobytes())
        if digest not in self._current_digests and len(self._current_digests) < MAX_DIGEST_COUNT:
            self._current_digests.add(digest)
            self._repeated_count += digest in self._previous_digests

    def end_presentation(self, *, is_accepted: bool) -> None:
        """Add the current presentation's frames to the history."""
        if self._is_live or is_accepted:
            for digest in self._current_digests:
                self._previous_digests[digest] = None
                self._previous_digests.move_to_end(digest)
            while len(self._previous_digests) > MAX_DIGEST_COUNT:
                self._previous_digests.popitem(last=False)
        self._current_digests.clear()
        self._repeated_count = 0
