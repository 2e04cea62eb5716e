"""The security checks that run before a request's body is read, and the security headers of every response."""

import asyncio
import re
from collections.abc import Collection
from urllib.parse import unquote

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.gallery import acting_as
from fvedge.service.console.auth import ACTOR_HEADER, InvalidSessionError, SessionStore
from fvedge.service.console.roles import PermissionDeniedError, get_required_role

CONTROL_SOCKET_SCOPE_KEY = "fvedge.control_socket"  # present if the request arrived on the control socket
SESSION_SCOPE_KEY = "fvedge.session"  # the request's `Session`, or None
MAX_BODY_BYTES = 16 * 2**10
MAX_UPLOAD_BYTES = 16 * 2**20
UPLOAD_PATHS = {"/api/fingers", "/api/enrolment/images", "/api/people/import"}
UPLOAD_READ_TIMEOUT_S = 20.0

# These routes need no token, or check the credentials themselves.
_PUBLIC_ROUTES = {"POST /api/session", "GET /api/health", "GET /api/metrics", "GET /api/openapi.json"}
_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[^\[\]:]+))(?::\d+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_authenticated(scope: Scope) -> bool:
    """Return whether a request has a valid token, or arrived on the control socket."""
    return bool(scope.get(SESSION_SCOPE_KEY)) or CONTROL_SOCKET_SCOPE_KEY in scope


def _get_actor(scope: Scope, headers: Headers) -> str:
    if CONTROL_SOCKET_SCOPE_KEY in scope:
        return unquote(headers.get(ACTOR_HEADER, "")) or "api"
    return scope[SESSION_SCOPE_KEY].actor if scope[SESSION_SCOPE_KEY] else "anonymous"


class SecurityMiddleware:
    """ASGI middleware that validates the host, the origin, the bearer token, the role and the body size.

    Every path under `/api` requires a token unless it is in `_PUBLIC_ROUTES`, so a new route is protected by default.
    Requests on the control socket are checked for size only. The login is the actor of the events of a request.

    Args:
        app: The wrapped application.
        sessions: The store in which tokens are looked up.
        allowed_hosts: The accepted `Host` names, besides the connection's local address.
    """

    def __init__(self, app: ASGIApp, sessions: SessionStore, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._sessions = sessions
        self._allowed_hosts = allowed_hosts
        self._upload_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        async def receive_with_timeout() -> Message:
            return await asyncio.wait_for(receive(), UPLOAD_READ_TIMEOUT_S)

        headers = Headers(scope=scope)
        try:
            if CONTROL_SOCKET_SCOPE_KEY not in scope:
                self._check_host_and_origin(scope, headers)
                self._authorize_request(scope, headers)
            self._check_body_size(scope, headers)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            return await response(scope, receive, send_with_headers)
        with acting_as(_get_actor(scope, headers)):
            if scope["path"] not in UPLOAD_PATHS:
                return await self._app(scope, receive, send_with_headers)
            async with self._upload_lock:  # serializing uploads bounds their memory use
                return await self._app(scope, receive_with_timeout, send_with_headers)

    def _check_host_and_origin(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        match = _HOST_PATTERN.fullmatch(host)
        local_address = scope["server"][0].removeprefix("::ffff:")
        if not match or (match["ipv6"] or match["name"]) not in (local_address, *self._allowed_hosts):
            raise HTTPException(421, "The Host header is not an allowed name; add it to console.names in fvedge.toml.")
        if headers.get("origin", f"https://{host}").lower() not in (f"https://{host}", f"{scope['scheme']}://{host}"):
            raise HTTPException(403, "Cross-origin requests are not allowed; open the console at its own URL.")

    def _authorize_request(self, scope: Scope, headers: Headers) -> None:
        method, path = scope["method"], scope["path"]
        is_public = not path.startswith("/api") or f"{method} {path}" in _PUBLIC_ROUTES
        scheme, _, token = headers.get("authorization", "").partition(" ")
        scope[SESSION_SCOPE_KEY] = None
        try:
            scope[SESSION_SCOPE_KEY] = session = self._sessions.get_session(token if scheme.lower() == "bearer" else "")
            if not is_public:
                session.credential.role.check_permission(get_required_role(method, path), "This request")
        except PermissionDeniedError as error:
            raise HTTPException(403, str(error)) from error
        except FvedgeError as error:
            if not (is_public and isinstance(error, InvalidSessionError)):
                raise HTTPException(401, str(error), {"WWW-Authenticate": "Bearer"}) from error

    def _check_body_size(self, scope: Scope, headers: Headers) -> None:
        """Check the declared length. The HTTP parser enforces that the body does not exceed it."""
        if "transfer-encoding" in headers:
            raise HTTPException(411, "Transfer-Encoding is not supported; send a Content-Length header.")
        max_bytes = MAX_UPLOAD_BYTES if scope["path"] in UPLOAD_PATHS else MAX_BODY_BYTES
        if (content_length := int(headers.get("content-length", 0))) > max_bytes:
            raise HTTPException(413, f"The request body must be at most {max_bytes:,} bytes, got {content_length:,}.")
