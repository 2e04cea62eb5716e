"""A reverse proxy that terminates TLS, and forwards only the Fleet API calls of registered clients to the SuperLink.

Flower serves its unauthenticated Control API on the same port as the Fleet API, so the SuperLink listens on loopback.
"""

import base64
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fvedge.runtime.errors import ConfigurationError
from fvedge.training.federation.keys import CERTIFICATE_FILE_NAME, SERVER_KEY_FILE_NAME

HANDSHAKE_PATH = "/v1/fvedge/hello"
PUBLIC_KEY_HEADER = "flwr-public-key"
MAX_BODY_BYTES = 8 * 2**20  # Flower sends arrays in chunks of 5 MiB
# Excludes register-node and unregister-node, because only the operator may register clients.
FLEET_ENDPOINTS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. Port 0 selects a free port.

    Raises:
        ConfigurationError: The address is in use or not available.
    """
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot listen on {host} port {port} ({error.strerror}); use another --host or --port."
        ) from error


@contextmanager
def run_gateway(
    listener: socket.socket, server_directory: Path, public_keys: Collection[bytes], superlink_address: str
) -> Iterator[None]:
    """Serve in a background thread for the duration of the block.

    The public key header is only an early filter. The SuperLink authenticates each call by its signature.

    Args:
        listener: The output of `create_listener`.
        server_directory: Contains the certificate and its key.
        public_keys: PEM public keys of the registered clients.
        superlink_address: HOST:PORT to forward to.

    Raises:
        ConfigurationError: The certificate or its key is corrupt.
    """
    allowed_keys = {base64.b64encode(key).decode() for key in public_keys}
    instance_id = secrets.token_hex(8)  # lets a client detect a server restart
    client = httpx.Client(base_url=f"http://{superlink_address}", trust_env=False, timeout=60)

    async def handle_handshake(request: Request) -> Response:
        if request.headers.get(PUBLIC_KEY_HEADER) not in allowed_keys:
            return Response(status_code=401)
        client_keys = sorted(key.decode() for key in public_keys)
        return JSONResponse({"instance": instance_id, "time": time.time(), "clients": client_keys})

    async def forward_request(request: Request) -> Response:
        if request.headers.get(PUBLIC_KEY_HEADER) not in allowed_keys:
            return Response(status_code=401)
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return Response(status_code=413)
        path = request.scope["path"]
        try:
            response = await run_in_threadpool(
                client.post, path, content=await request.body(), headers=_filter_headers(request.headers)
            )
        except (httpx.HTTPError, ClientDisconnect):
            return Response(status_code=503)
        return Response(response.content, response.status_code, _filter_headers(response.headers))

    routes = [
        Route(HANDSHAKE_PATH, handle_handshake),
        *(Route(f"/v1/fleet/{endpoint}", forward_request, methods=["POST"]) for endpoint in FLEET_ENDPOINTS),
    ]
    config = uvicorn.Config(
        Starlette(routes=routes),
        ssl_certfile=server_directory / CERTIFICATE_FILE_NAME,
        ssl_keyfile=server_directory / SERVER_KEY_FILE_NAME,
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise ConfigurationError(
            f"The certificate or the key in {server_directory} is corrupt; restore the original files."
        ) from error
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    with client:
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def _filter_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Keep Flower's headers and the content type, and drop the hop-by-hop headers with all others."""
    return {name: value for name, value in headers.items() if name.startswith("flwr-") or name == "content-type"}
