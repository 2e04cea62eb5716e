"""JSON Lines output on stdout."""

import fcntl
import json
import os
import select
import stat
import sys
import termios
import time

from fvedge.service.outputs.base import Message, Output, OutputError

_STDOUT_FILENO = 1
_POLL_INTERVAL_S = 0.005
_CLOSED_ERROR = "The stream is closed; restart the service and the program that reads it."
_STALLED_ERROR = "The reader did not read a grant before it expired; check the program that reads the stream."


class JsonLinesOutput(Output):
    """Writes each event to stdout as one line of JSON.

    On a pipe or a socket, a grant is delivered only once the reader has read it.
    """

    name = "stdout"

    def __init__(self) -> None:
        self._is_stalled = False
        self._write_error: str | None = None

    def send(self, message: Message) -> None:
        """Write `message`.

        Raises:
            OutputError: stdout is closed or cannot be written, or `message` is a grant that expired unread.
        """
        is_writable = _wait_until_writable(message.seconds_left if message.is_grant else None)
        if is_writable:
            self._write_line(json.dumps(message.to_json()))
        if message.is_grant and not (is_writable and _wait_until_read(message)):
            self._is_stalled = True
            raise OutputError(_STALLED_ERROR)

    def check(self) -> None:
        """Raise `OutputError` if stdout is closed, the last write failed, or the reader is still stalled."""
        is_writable = _wait_until_writable(0)
        self._is_stalled = self._is_stalled and not (is_writable and _count_unread_bytes() == 0)
        if self._write_error or self._is_stalled:
            raise OutputError(self._write_error or _STALLED_ERROR)

    def _write_line(self, line: str) -> None:
        # Bypass sys.stdout: its buffer would emit a failed grant with the next line, and its lock would block exit.
        remaining_bytes = f"{line}\n".encode()
        try:
            while remaining_bytes:
                remaining_bytes = remaining_bytes[os.write(_STDOUT_FILENO, remaining_bytes) :]
        except OSError as error:
            self._write_error = f"The last write failed ({error.strerror}); check the destination of the stream."
            raise OutputError(self._write_error) from error
        self._write_error = None


def _wait_until_writable(timeout_s: float | None) -> bool:
    """Return whether a write would not block. Raises `OutputError` if stdout is closed."""
    if sys.__stdout__ is None:  # It was closed at startup, so its descriptor may now refer to an unrelated file.
        raise OutputError(_CLOSED_ERROR)
    poller = select.poll()
    poller.register(_STDOUT_FILENO, select.POLLOUT)
    poll_events = poller.poll(None if timeout_s is None else 1000 * timeout_s)
    if any(event_mask != select.POLLOUT for _, event_mask in poll_events):
        raise OutputError(_CLOSED_ERROR)
    return bool(poll_events)


def _wait_until_read(message: Message) -> bool:
    while _count_unread_bytes():
        if not message.seconds_left:
            return False
        time.sleep(_POLL_INTERVAL_S)
    return True


def _count_unread_bytes() -> int:
    """Return the size of the kernel's queue for stdout. It is 0 for a file or a terminal."""
    file_type = stat.S_IFMT(os.fstat(_STDOUT_FILENO).st_mode)
    request = {stat.S_IFIFO: termios.FIONREAD, stat.S_IFSOCK: termios.TIOCOUTQ}.get(file_type)
    return int.from_bytes(fcntl.ioctl(_STDOUT_FILENO, request, bytes(4)), sys.byteorder) if request else 0
