"""Validation of the timestamps that an application passes to `Watch.process_frame`."""

import math
import time
from numbers import Real

from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.source import DEFAULT_FRAME_INTERVAL_S

MAX_TIMESTAMP_S = 1e10  # above any Unix time in seconds, and below typical values in nanoseconds


class CallbackClock:
    """Makes timestamps monotonic, because a camera's clock restarts with the camera."""

    def __init__(self) -> None:
        self._offset_s = 0.0
        self._last_timestamp = -math.inf

    def convert_timestamp(self, timestamp: float | None) -> float:
        """Return `timestamp`, or `time.monotonic()` for None, plus the sum of all earlier backward steps.

        Raises:
            InvalidInputError: `timestamp` is not a finite number of seconds.
        """
        if timestamp is None:
            timestamp = time.monotonic()
        elif not (isinstance(timestamp, float | Real) and abs(timestamp) < MAX_TIMESTAMP_S):
            raise InvalidInputError(
                f"timestamp must be a number of seconds below {MAX_TIMESTAMP_S:g}, got {timestamp!r}; "
                "divide nanoseconds by 1e9."
            )
        if timestamp < self._last_timestamp:
            self._offset_s += self._last_timestamp - timestamp + DEFAULT_FRAME_INTERVAL_S
        self._last_timestamp = float(timestamp)
        return self._last_timestamp + self._offset_s
