"""Readiness and watchdog notifications to systemd, using the sd_notify protocol."""

import os
import socket
import time
from contextlib import suppress

KEEPALIVE_INTERVAL_S = 1.0


class Watchdog:
    """A client of the socket in `NOTIFY_SOCKET`. If that variable is not set, all methods are no-ops."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address  # @ marks an abstract socket.
        self._last_keepalive_time = float("-inf")

    def send_state(self, state: str) -> None:
        """Send a notification without blocking. Socket errors are ignored.

        Args:
            state: An sd_notify assignment, such as "READY=1".
        """
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
                notify_socket.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)

    def send_keepalive(self) -> None:
        """Reset the watchdog timer, at most once in `KEEPALIVE_INTERVAL_S`."""
        if time.monotonic() - self._last_keepalive_time >= KEEPALIVE_INTERVAL_S:
            self._last_keepalive_time = time.monotonic()
            self.send_state("WATCHDOG=1")
