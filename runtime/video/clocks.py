"""Estimation of the capture time of a frame that arrives over a network. All times are in seconds."""

import math
import statistics
from collections import deque

SYNC_WINDOW_S = 0.5
# Used if a delay may have accumulated before the first frame was decoded. On a slow link the delay rises at each key
# frame and falls after it, so it can appear constant over a short window.
LONG_SYNC_WINDOW_S = 1.5
MAX_UNOBSERVED_DELAY_S = 0.25  # for the short window
SYNC_TOLERANCE_S = 0.04  # between the minimum delays of two consecutive windows
MAX_CLOCK_DRIFT = 1e-3  # of the camera's clock, relative to this machine's

_RATE_WINDOW_S = 3.0  # at least twice the longest stall, so that the burst after one does not dominate a window
_INTERVAL_TOLERANCE = 1.25  # so that the estimated delay decays while a stream runs at its full rate
_MAX_QUEUED_INTERVAL_S = 1 / 30
_DEFAULT_QUEUED_INTERVAL_S = 1 / 60


class TimestampClock:
    """Maps the timestamps of one connection to `time.monotonic`.

    The frame with the lowest delay defines the offset between the clocks. That offset is valid only once the delay is
    constant: a falling delay indicates a backlog, and a rising one a link that is slower than the stream.

    Args:
        request_time: The `time.monotonic` time of the request, if the timestamps start at 0 and the first frames are
            buffered before they are decoded. Otherwise None.
    """

    def __init__(self, request_time: float | None = None) -> None:
        self._request_time = math.inf if request_time is None else request_time
        self._offset = math.inf
        self._previous_receive_time = math.inf
        self._is_synchronized = False
        self._window_start_time = -math.inf
        self._window_offsets = deque([math.inf, math.inf], maxlen=2)  # the minima of the last two windows

    def estimate_capture_time(self, timestamp: float, receive_time: float) -> float | None:
        """Return the capture time of the next frame, or None until the clock is synchronized.

        Args:
            timestamp: The frame's timestamp on the camera's clock.
            receive_time: The `time.monotonic` time at which it was received.
        """
        offset = receive_time - timestamp
        drift_s = MAX_CLOCK_DRIFT * max(receive_time - self._previous_receive_time, 0)
        self._offset = min(self._offset + drift_s, offset)
        self._previous_receive_time = receive_time
        is_delay_bounded = self._offset - self._request_time <= MAX_UNOBSERVED_DELAY_S
        if receive_time - self._window_start_time >= (SYNC_WINDOW_S if is_delay_bounded else LONG_SYNC_WINDOW_S):
            self._is_synchronized |= abs(self._window_offsets[1] - self._window_offsets[0]) <= SYNC_TOLERANCE_S
            self._window_offsets.append(offset)
            self._window_start_time = receive_time
        self._window_offsets[-1] = min(self._window_offsets[-1], offset)
        return timestamp + self._offset if self._is_synchronized else None


class FrameRateEstimator:
    """Measures the highest sustained frame rate of a source, across its connections.

    Attributes:
        interval_s: The frame interval at that rate, or infinity until it is measured.
    """

    def __init__(self) -> None:
        self.interval_s = math.inf
        self._intervals_s: list[float] = []

    def record_interval(self, interval_s: float) -> None:
        """Process the time between the arrivals of two consecutive frames."""
        self._intervals_s.append(interval_s)
        if sum(self._intervals_s) >= _RATE_WINDOW_S:
            # A burst of frames lowers either the mean or the median.
            sustained_s = max(statistics.fmean(self._intervals_s), statistics.median(self._intervals_s))
            self.interval_s = min(self.interval_s, sustained_s)
            self._intervals_s = []


class FrameCountClock:
    """Estimates capture times for one connection without timestamps. Frames that are missing count as queued.

    Args:
        frame_rate: The source's frame rate.
    """

    def __init__(self, frame_rate: FrameRateEstimator) -> None:
        self._frame_rate = frame_rate
        self._capture_time = math.inf
        self._previous_receive_time: float | None = None

    def estimate_capture_time(self, receive_time: float, *, was_queued: bool = False) -> float:
        """Return the capture time of the next frame.

        Args:
            receive_time: The `time.monotonic` time at which the frame started to arrive.
            was_queued: Whether the link had no idle time since the previous frame.
        """
        interval_s = self._frame_rate.interval_s
        if was_queued:
            step_s = _DEFAULT_QUEUED_INTERVAL_S if interval_s == math.inf else min(interval_s, _MAX_QUEUED_INTERVAL_S)
        else:
            step_s = interval_s * _INTERVAL_TOLERANCE
            if self._previous_receive_time is not None:
                self._frame_rate.record_interval(receive_time - self._previous_receive_time)
        self._previous_receive_time = receive_time
        self._capture_time = min(receive_time, self._capture_time + step_s)
        return self._capture_time
