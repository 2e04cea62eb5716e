"""Asynchronous delivery of messages to an output."""

import logging
import math
import queue
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.video import redact_source
from fvedge.service.outputs.base import MAX_QUEUED_MESSAGES, Message, Output, UndeliverableGrantError
from fvedge.service.outputs.panel_commands import PanelCommand

CHECK_INTERVAL_S = 0.1
CLOSE_TIMEOUT_S = 3.0
BLOCKED_TIMEOUT_S = 2.0  # An output is reported as blocked after one call has taken this long.
GRANT_GRACE_PERIOD_S = 1.0  # The time after its deadline in which an output must report the result of a grant.
SEND_ERROR_DURATION_S = 3.0  # A failed delivery is reported for this long, although the output's check succeeds.

_EXPIRED_ERROR = "The grant expired before this output delivered it; check the latency of this output."
_QUEUE_FULL_ERROR = f"The queue is full ({MAX_QUEUED_MESSAGES} messages); check what blocks this output."
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://\S+")

_logger = logging.getLogger(__name__)


class OutputWorker:
    """The message queue and delivery thread of one output. The thread starts immediately.

    Args:
        output: The output to deliver to.
        on_undelivered_grant: Called once with each grant that expired or failed, and the error text. Any thread that
            uses the worker may call it.
    """

    def __init__(self, output: Output, on_undelivered_grant: Callable[[Message, str], None]) -> None:
        self.output = output
        self._on_undelivered_grant = on_undelivered_grant
        self._queue: queue.Queue[Message | PanelCommand | None] = queue.Queue(MAX_QUEUED_MESSAGES)
        self._pending_grants: dict[int, Message] = {}  # By object ID. Only atomic dict operations are used.
        self._check_error: str | None = None
        self._send_error: str | None = None
        self._send_error_end_time = 0.0
        self._call_start_time = math.inf
        self._is_closing = False
        self._thread = threading.Thread(target=self._process_queue, name=output.name, daemon=True)
        self._thread.start()

    @property
    def error_message(self) -> str | None:
        """The reason that the output is currently unavailable, or None."""
        if self._queue.full():
            return _QUEUE_FULL_ERROR
        if not self._check_error and time.monotonic() - self._call_start_time > BLOCKED_TIMEOUT_S:
            return f"The output has not responded for {BLOCKED_TIMEOUT_S:g} s; check what blocks it."
        return self._check_error or self._send_error

    def enqueue_message(self, message: Message) -> None:
        """Queue a message without waiting for the output.

        Args:
            message: The message to deliver. It is discarded if the queue is full.
        """
        if message.is_grant:
            self._pending_grants[id(message)] = message
        try:
            self._queue.put_nowait(message)
        except queue.Full:
            self._report_result(message, _QUEUE_FULL_ERROR)

    def enqueue_panel_command(self, command: PanelCommand) -> None:
        """Queue a command of the OSDP panel, unless the output ignores commands or its queue is full."""
        if type(self.output).handle_panel_command is not Output.handle_panel_command:
            with suppress(queue.Full):
                self._queue.put_nowait(command)

    def report_overdue_grants(self) -> None:
        """Report the expired grants of a blocked output as undelivered. Call it periodically."""
        for message in self._pending_grants.copy().values():
            if time.monotonic() > message.deadline + GRANT_GRACE_PERIOD_S:
                self._report_result(message, _EXPIRED_ERROR)

    def close(self) -> None:
        """Drain the queue and close the output. Blocks for at most `CLOSE_TIMEOUT_S`."""
        self._is_closing = True
        with suppress(queue.Full):
            self._queue.put_nowait(None)  # Wakes the delivery thread.
        self._thread.join(CLOSE_TIMEOUT_S)
        for message in self._pending_grants.copy().values():
            self._report_result(message, _EXPIRED_ERROR)

    def _process_queue(self) -> None:
        next_check_time = time.monotonic() + CHECK_INTERVAL_S
        while not (self._is_closing and self._queue.empty()):
            try:
                item = self._queue.get(timeout=max(next_check_time - time.monotonic(), 0))
            except queue.Empty:
                self._check_output()
                next_check_time = time.monotonic() + CHECK_INTERVAL_S
                continue
            if isinstance(item, Message):
                self._deliver_message(item)
            elif item:
                self._call_output(partial(self.output.handle_panel_command, item))
        self._call_output(self.output.close)

    def _check_output(self) -> None:
        error = self._call_output(self.output.check)
        if error or time.monotonic() > self._send_error_end_time:  # A failed check supersedes a failed delivery.
            self._check_error, self._send_error = _describe_error(error), None
        else:
            self._check_error = None

    def _deliver_message(self, message: Message) -> None:
        if message.is_grant and not message.seconds_left:
            self._set_send_error(_EXPIRED_ERROR, SEND_ERROR_DURATION_S)
            self._report_result(message, _EXPIRED_ERROR)
            return
        error = self._call_output(lambda: self.output.send(message))
        if not isinstance(error, UndeliverableGrantError):
            # Without a check, the result of the last delivery is the only indication of the output's state.
            has_check = type(self.output).check is not Output.check
            self._set_send_error(_describe_error(error), SEND_ERROR_DURATION_S if has_check else math.inf)
        self._report_result(message, _describe_error(error))

    def _set_send_error(self, error_message: str | None, duration_s: float) -> None:
        self._send_error, self._send_error_end_time = error_message, time.monotonic() + duration_s

    def _report_result(self, message: Message, error_message: str | None) -> None:
        if self._pending_grants.pop(id(message), None) and error_message:
            self._on_undelivered_grant(message, f"{self.output.name}: {error_message}")

    def _call_output(self, method: Callable[[], None]) -> Exception | None:
        """Call `method`, and return its exception, or None. Repeated errors are logged once."""
        self._call_start_time = time.monotonic()
        try:
            method()
        except Exception as error:  # No failure of an output may stop the service.
            if (error_message := _describe_error(error)) not in (self._check_error, self._send_error):
                _logger.warning("%s: %s", self.output.name, error_message)
            return error
        finally:
            self._call_start_time = math.inf
        return None


def _describe_error(error: Exception | None) -> str | None:
    """Return the text of `error`, or None. A URL, which may contain a password or a token, is redacted."""
    if error is None:
        return None
    text = str(error) if isinstance(error, FvedgeError) else f"{type(error).__name__}: {error}"
    return _URL_PATTERN.sub(lambda match: redact_source(match[0]), text)
