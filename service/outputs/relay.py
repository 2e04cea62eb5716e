"""Relay output on a GPIO line, controlled through the `relay_driver` subprocess."""

import select
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

from fvedge.runtime.errors import ConfigurationError, MissingDependencyError
from fvedge.service import relay_driver
from fvedge.service.config import RelayConfig
from fvedge.service.outputs.base import Message, Output, OutputError

_START_TIMEOUT_S = 10.0
_STOP_TIMEOUT_S = 1.0
_REPLY_GRACE_PERIOD_S = 0.5
_RESTART_INTERVAL_S = 2.0
_CHECK_TIMEOUT_S = 2.0
_NO_FEEDBACK_ERROR = "relay.feedback_line did not follow the last pulse; check the pinmux, the wiring and the relay."
_EXPIRED_ERROR = "The relay did not switch before the grant expired; check the CPU load."
_STUCK_ERROR = "relay.feedback_line is active while locked; check the relay and relay.feedback_active_low."


class RelayOutput(Output):
    """Pulses a GPIO line for each grant. The constructor requests the line in its locked state.

    Args:
        config: The `[relay]` section.

    Raises:
        MissingDependencyError: gpiod is not installed.
        ConfigurationError: The line cannot be requested.
    """

    name = "relay"

    def __init__(self, config: RelayConfig) -> None:
        if find_spec("gpiod") is None:
            raise MissingDependencyError("The relay requires gpiod; install it with `pip install 'fvedge[gpio]'`.")
        self._config = config
        self._next_restart_time = 0.0
        self._start_error = ""
        self._is_feedback_missing = False
        self._start_driver()

    def send(self, message: Message) -> None:
        """If `message` is a grant, start or extend the unlock pulse.

        Raises:
            OutputError: The driver did not unlock before the deadline, or the feedback input did not follow.
            ConfigurationError: The driver has exited and cannot be restarted.
        """
        if not message.is_grant:
            return
        request = f"{message.deadline} {self._config.seconds}"
        reply = self._send_request(request, message.seconds_left + _REPLY_GRACE_PERIOD_S)
        if reply in (relay_driver.UNLOCKED, relay_driver.NO_FEEDBACK):
            self._is_feedback_missing = reply == relay_driver.NO_FEEDBACK
        if reply != relay_driver.UNLOCKED:
            errors = {relay_driver.NO_FEEDBACK: _NO_FEEDBACK_ERROR, relay_driver.STUCK: _STUCK_ERROR}
            raise OutputError(errors.get(reply, _EXPIRED_ERROR))

    def check(self) -> None:
        """Restart the driver if it has exited. This also locks a line that a killed driver left unlocked.

        Raises:
            OutputError: The feedback input is active while the line is locked, or did not follow the last pulse.
            ConfigurationError: The line cannot be requested.
        """
        if self._send_request(relay_driver.CHECK, _CHECK_TIMEOUT_S) == relay_driver.STUCK:
            raise OutputError(_STUCK_ERROR)
        if self._is_feedback_missing:
            raise OutputError(_NO_FEEDBACK_ERROR)

    def close(self) -> None:
        """Stop the driver, which locks the line before it exits."""
        with suppress(subprocess.TimeoutExpired):
            if self._driver.stdout and not self._driver.stdout.closed:
                self._driver.communicate(timeout=_STOP_TIMEOUT_S)
        self._driver.kill()
        self._driver.wait()

    def _send_request(self, request: str, timeout_s: float) -> str:
        """Return the driver's reply. A driver that does not reply is stopped, and restarted by the next request."""
        if self._driver.poll() is not None:
            if time.monotonic() < self._next_restart_time:
                raise ConfigurationError(self._start_error)
            self.close()
            self._start_driver()
        assert self._driver.stdin
        with suppress(BrokenPipeError):
            self._driver.stdin.write(f"{request}\n".encode())
        if not (reply := self._read_reply(timeout_s)):
            self.close()
        return reply

    def _start_driver(self) -> None:
        config = self._config
        command = [sys.executable, "-m", relay_driver.__name__, config.model_dump_json(exclude={"seconds"})]
        # A new session isolates the driver from signals to the service's process group.
        self._driver = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        if (reply := self._read_reply(_START_TIMEOUT_S)) != relay_driver.READY:
            self.close()
            self._next_restart_time = time.monotonic() + _RESTART_INTERVAL_S
            self._start_error = (
                f"Cannot request line {config.line} of {config.chip} ({reply or 'no reply from the driver'}); "
                "check relay.chip and relay.line with gpioinfo, and that this user is in group gpio."
            )
            raise ConfigurationError(self._start_error)

    def _read_reply(self, timeout_s: float) -> str:
        """Return the driver's next line, or an empty string after a timeout."""
        assert self._driver.stdout
        readable_files, _, _ = select.select([self._driver.stdout], [], [], timeout_s)
        return self._driver.stdout.readline().decode().strip() if readable_files else ""
