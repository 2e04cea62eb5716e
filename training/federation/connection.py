"""A client's connection to the server: the handshake, and a task loop that reconnects after a server restart."""

import base64
import re
import ssl
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from fvedge.runtime.errors import ConfigurationError
from fvedge.training.federation.daemon import LOG_FILE_NAME, DaemonStoppedError
from fvedge.training.federation.flower import SHUTDOWN_MESSAGE, ClientTransport, run_supernode
from fvedge.training.federation.gateway import HANDSHAKE_PATH, PUBLIC_KEY_HEADER
from fvedge.training.federation.keys import (
    CERTIFICATE_FILE_NAME,
    compute_fingerprint,
    read_private_key,
    serialize_public_key,
)
from fvedge.training.fedpsfv import TrainingError

RETRY_INTERVAL_S = 1
HEALTH_CHECK_INTERVAL_S = 5
# Flower rejects a signed timestamp outside these limits.
MAX_CLOCK_LEAD_S = 5
MAX_CLOCK_LAG_S = 300


@dataclass(frozen=True)
class Handshake:
    """The server's description of itself.

    Attributes:
        instance_id: Changes when the server restarts.
        client_keys: PEM public keys of the registered clients.
    """

    instance_id: str
    client_keys: frozenset[bytes]


class RemoteServer:
    """The server's address, with the credentials that a client uses to connect to it.

    Args:
        address: HOST:PORT.
        certificate_path: The server's certificate, which is the only trusted one.
        private_key_path: The client's NAME.key file.

    Attributes:
        fingerprint: The certificate's fingerprint. Each argument is also an attribute.
        private_key: The content of `private_key_path`.
        public_key: Its public key, as PEM.

    Raises:
        ConfigurationError: The address, the certificate or the key is invalid.
    """

    def __init__(self, address: str, certificate_path: Path, private_key_path: Path) -> None:
        if not re.fullmatch(r"([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\]):\d{1,5}", address):
            raise ConfigurationError(f"--server must be HOST:PORT, got {address!r}.")
        self.address, self.certificate_path, self.private_key_path = address, certificate_path, private_key_path
        self.private_key = read_private_key(private_key_path)
        self.public_key = serialize_public_key(self.private_key.public_key())
        self._headers = {PUBLIC_KEY_HEADER: base64.b64encode(self.public_key).decode()}
        try:
            self.fingerprint = compute_fingerprint(certificate_path.read_bytes())
            self._ssl_context = ssl.create_default_context(cafile=certificate_path)
        except ssl.SSLError as error:
            raise ConfigurationError(
                f"{certificate_path} is not a certificate; pass the server's {CERTIFICATE_FILE_NAME}."
            ) from error

    def fetch_handshake(self) -> Handshake | None:
        """Perform the handshake, and diagnose the permanent errors that Flower reports only as a failed connection.

        Returns:
            The server's response, or None if it is unreachable.

        Raises:
            ConfigurationError: The key is not registered, certificate verification failed, or the clocks differ.
        """
        request_time = time.time()
        try:
            url = f"https://{self.address}{HANDSHAKE_PATH}"
            response = httpx.get(url, headers=self._headers, verify=self._ssl_context)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise ConfigurationError(
                    f"{self.private_key_path} is not registered with {self.address}; ask the operator to run "
                    "`fvedge federation admit` on its .pub file, and to restart the server."
                )
            body = response.raise_for_status().json()
            client_keys = frozenset(str(key).encode() for key in body.get("clients", []))
            handshake, server_time = Handshake(str(body["instance"]), client_keys), float(body["time"])
        except (httpx.HTTPError, ValueError, KeyError, TypeError, AttributeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigurationError(
                    f"Certificate verification failed for {self.address}; check {self.certificate_path}, "
                    "and use a host name that it lists."
                ) from error
            return None
        if not server_time - MAX_CLOCK_LAG_S < time.time() or not request_time < server_time + MAX_CLOCK_LEAD_S:
            raise ConfigurationError(
                f"The local clock differs from the server's by {request_time - server_time:+.0f} s; "
                "synchronize both with NTP."
            )
        return handshake


class ClientConnection:
    """Processes a server's tasks until the run ends.

    Args:
        server: The server to connect to.
        check_client_keys: Called with `Handshake.client_keys` before each connection. It may raise to end the loop.
        handle_task: Maps a serialized task to its reply.
        is_finished: Returns whether `handle_task` has processed the final task.
        timeout_s: Maximum time without contact with the server.
    """

    def __init__(
        self,
        server: RemoteServer,
        check_client_keys: Callable[[frozenset[bytes]], None],
        handle_task: Callable[[bytes], bytes],
        is_finished: Callable[[], bool],
        timeout_s: float,
    ) -> None:
        self._server, self._handle_task, self._is_finished = server, handle_task, is_finished
        self._check_client_keys, self._timeout_s = check_client_keys, timeout_s
        self._last_contact_time = time.monotonic()
        self._received_shutdown = False

    def run_client_loop(self, log_directory: Path) -> None:
        """Connect, process tasks, and reconnect as necessary.

        Args:
            log_directory: Receives Flower's log.

        Raises:
            ConfigurationError: The handshake failed permanently.
            TrainingError: The timeout expired, or the run ended without sending this client the final task.
        """
        server = self._server
        print(f"Joining {server.address}, certificate fingerprint {server.fingerprint}.", file=sys.stderr)
        handshake, checked_handshake = server.fetch_handshake(), None
        while not self._should_stop(handshake):
            if handshake:
                if handshake != checked_handshake:
                    self._check_client_keys(handshake.client_keys)
                    checked_handshake = handshake
                # A SuperNode exits if the server has restarted, or still lists its previous connection as active.
                with (
                    suppress(DaemonStoppedError),
                    run_supernode(
                        server.address, server.certificate_path, server.private_key_path, log_directory
                    ) as transport,
                ):
                    self._process_tasks(transport, handshake)
            if not self._received_shutdown:
                time.sleep(RETRY_INTERVAL_S)
                handshake = server.fetch_handshake()
        if not self._is_finished():
            raise TrainingError(
                f"The run ended without this client, or {server.address} was unreachable for {self._timeout_s:g} s; "
                f"check the server and {log_directory / LOG_FILE_NAME}, then join again."
            )

    def _process_tasks(self, transport: ClientTransport, initial_handshake: Handshake) -> None:
        """Return when the loop must stop or the server restarts, but not on a transient network failure."""
        handshake: Handshake | None = initial_handshake
        last_check_time = time.monotonic()
        while handshake in (initial_handshake, None) and not self._should_stop(handshake):
            if transport.process_next_task(self._handle_message):
                self._last_contact_time = time.monotonic()
            elif time.monotonic() - last_check_time > HEALTH_CHECK_INTERVAL_S:
                handshake, last_check_time = self._server.fetch_handshake(), time.monotonic()
                if handshake:
                    self._last_contact_time = last_check_time

    def _handle_message(self, data: bytes) -> bytes:
        self._received_shutdown = data == SHUTDOWN_MESSAGE
        return data if self._received_shutdown else self._handle_task(data)

    def _should_stop(self, handshake: Handshake | None) -> bool:
        grace_period_s = 2 * HEALTH_CHECK_INTERVAL_S if handshake else 0
        has_timed_out = time.monotonic() - self._last_contact_time > self._timeout_s + grace_period_s
        return self._received_shutdown or has_timed_out or (handshake is None and self._is_finished())
