"""Runs uvicorn on sockets that are already listening."""

import asyncio
import logging
import socket
import threading

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from fvedge.service.console.certificate import TlsFiles
from fvedge.service.console.middleware import CONTROL_SOCKET_SCOPE_KEY, UPLOAD_PATHS

MAX_CONNECTIONS = 128
REQUEST_TIMEOUT_S = 10.0  # from the connection or the previous response to the end of a request
_STOP_POLL_INTERVAL_S = 0.1


class _LimitedH11Protocol(H11Protocol):
    """Limits the number of connections, and keeps idle or stalled clients from occupying them.

    uvicorn's keep-alive timer is insufficient, because the first byte of a request cancels it.
    """

    _request_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_request_timer()
        if len(self.connections) > MAX_CONNECTIONS:
            candidates = [
                connection
                for connection in self.connections
                if isinstance(connection, _LimitedH11Protocol) and connection._is_waiting_for_request()
            ]
            oldest = min(candidates, key=lambda connection: connection._request_timer.when())
            self.connections.discard(oldest)
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        self._request_timer.cancel()
        self._start_request_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._request_timer.cancel()
        super().connection_lost(exc)

    def _start_request_timer(self) -> None:
        self._request_timer = self.loop.call_later(REQUEST_TIMEOUT_S, self._close_if_waiting)

    def _close_if_waiting(self) -> None:
        if self._is_waiting_for_request():
            self.transport.close()

    def _is_waiting_for_request(self) -> bool:
        """Return whether a header or a body is incomplete. An upload is authenticated, and has its own timeout."""
        if self.cycle is None or self.cycle.response_complete:
            return True
        return self.cycle.more_body and self.cycle.scope["path"] not in UPLOAD_PATHS


def run_server(
    app: ASGIApp,
    tcp_listener: socket.socket | None,
    tls_files: TlsFiles | None,
    control_listener: socket.socket | None,
    stop_event: threading.Event,
) -> None:
    """Serve an application, blocking until `stop_event` is set.

    Args:
        app: The application.
        tcp_listener: The listening TCP socket, if any.
        tls_files: The certificate for `tcp_listener`, or None for plain HTTP.
        control_listener: The listening Unix socket, if any. Its requests are not authenticated, because a user who
            can connect to it can already read the data directory.
        stop_event: Set by another thread to request shutdown.
    """

    async def handle_control_request(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, CONTROL_SOCKET_SCOPE_KEY: True}, receive, send)

    servers = {}
    if tcp_listener:
        servers[tcp_listener] = _create_server(app, tls_files)
    if control_listener:
        servers[control_listener] = _create_server(handle_control_request)

    async def serve_until_stopped() -> None:
        server_tasks = asyncio.gather(*(server.serve([listener]) for listener, server in servers.items()))
        while not (stop_event.is_set() or server_tasks.done()):
            await asyncio.sleep(_STOP_POLL_INTERVAL_S)
        for server in servers.values():
            server.should_exit = True
        await server_tasks

    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    asyncio.run(serve_until_stopped())


def _create_server(app: ASGIApp, tls_files: TlsFiles | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_LimitedH11Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # query strings contain personal names
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=int(REQUEST_TIMEOUT_S) + 1,
        timeout_graceful_shutdown=1,
        ssl_certfile=tls_files.certificate if tls_files else None,
        ssl_keyfile=tls_files.private_key if tls_files else None,
    )
    return uvicorn.Server(config)
