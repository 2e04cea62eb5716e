"""The subprocess that owns the relay's GPIO line.

A GPIO line keeps its level when its owner is killed, and the service may crash or hang during a pulse. This process
therefore times each pulse itself, and locks as soon as its stdin is closed.

Protocol: the driver prints `READY` or an error message at startup. Each request on stdin is one line:

- `<deadline on time.monotonic> <pulse duration in seconds>`. The reply is `UNLOCKED`, `EXPIRED` or `NO_FEEDBACK`.
- `CHECK`. The reply is `READY`.

The reply to either is `STUCK`, and no pulse starts, if the feedback input is active while the line is locked.

The output line itself is not read back. The Jetson's driver, gpio-tegra186, returns the value that was written, even
if the pinmux has disconnected the pin.
"""

import json
import os
import select
import signal
import sys
import time
from typing import Any

READY = "ready"
UNLOCKED = "unlocked"
EXPIRED = "expired"
NO_FEEDBACK = "no feedback"
STUCK = "stuck"
CHECK = "check"
FEEDBACK_TIMEOUT_S = 0.2

_FEEDBACK_POLL_INTERVAL_S = 0.002
_STDIN_FILENO = 0


class _Relay:
    """The requested lines, and the timer of the current pulse."""

    def __init__(self, line_request: Any, line_offset: int, feedback_offset: int | None) -> None:
        from gpiod.line import Value

        self.pulse_end_time: float | None = None
        self._line_request = line_request
        self._line_offset = line_offset
        self._feedback_offset = feedback_offset
        self._values = Value

    def handle_request(self, request: str) -> str:
        if self.pulse_end_time is None and not self._wait_for_feedback(is_active=False):
            return STUCK
        if request == CHECK:
            return READY
        deadline, duration_s = map(float, request.split())
        if time.monotonic() >= deadline:
            return EXPIRED
        self._line_request.set_value(self._line_offset, self._values.ACTIVE)
        self.pulse_end_time = time.monotonic() + duration_s
        if self._wait_for_feedback(is_active=True):
            return UNLOCKED
        self.end_pulse()  # The grant is logged as undelivered, so the door must not stay unlocked.
        return NO_FEEDBACK

    def end_pulse(self) -> None:
        self._line_request.set_value(self._line_offset, self._values.INACTIVE)
        self.pulse_end_time = None

    def _wait_for_feedback(self, *, is_active: bool) -> bool:
        """Return whether the feedback input, if there is one, reaches the expected state in time."""
        if self._feedback_offset is None:
            return True
        deadline = time.monotonic() + FEEDBACK_TIMEOUT_S
        while bool(self._line_request.get_value(self._feedback_offset)) != is_active:
            if time.monotonic() > deadline:
                return False
            time.sleep(_FEEDBACK_POLL_INTERVAL_S)
        return True


def run_driver(chip: str, line: int, active_low: bool, feedback_line: int | None, feedback_active_low: bool) -> None:
    """Request the line in its locked state, and serve requests until stdin is closed.

    Args:
        chip: Path of the GPIO character device.
        line: Offset of the output line on that chip.
        active_low: Whether a low level unlocks.
        feedback_line: Offset of an input that is active while the relay is unlocked, or None.
        feedback_active_low: Whether that input is active at a low level.

    Raises:
        OSError: The chip cannot be opened, or a line is busy.
        ValueError: An offset is out of range, or a request is malformed.
    """
    import gpiod
    from gpiod.line import Direction, Value

    # Setting the initial level in the request avoids a glitch on the relay.
    settings: dict[Any, Any] = {
        line: gpiod.LineSettings(direction=Direction.OUTPUT, active_low=active_low, output_value=Value.INACTIVE)
    }
    if feedback_line is not None:
        settings[feedback_line] = gpiod.LineSettings(direction=Direction.INPUT, active_low=feedback_active_low)
    with gpiod.request_lines(chip, settings, consumer="fvedge") as line_request:
        relay = _Relay(line_request, line, feedback_line)
        try:
            print(READY, flush=True)
            while True:
                timeout_s = None if relay.pulse_end_time is None else relay.pulse_end_time - time.monotonic()
                if timeout_s is not None and timeout_s <= 0:
                    relay.end_pulse()
                elif select.select([_STDIN_FILENO], [], [], timeout_s)[0]:
                    if not (requests := os.read(_STDIN_FILENO, 4096)):
                        return
                    print(relay.handle_request(requests.decode().splitlines()[-1]), flush=True)
        finally:
            relay.end_pulse()


if __name__ == "__main__":
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: sys.exit())
    try:
        run_driver(**json.loads(sys.argv[1]))
    except (OSError, ValueError) as error:
        print(getattr(error, "strerror", None) or error, flush=True)
