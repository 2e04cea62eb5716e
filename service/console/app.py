"""Assembles the ASGI application from the routes, the static assets and the middleware."""

from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from fvedge.runtime.errors import FvedgeError
from fvedge.service.console.error_handlers import handle_fvedge_error, handle_validation_error
from fvedge.service.console.middleware import SecurityMiddleware
from fvedge.service.console.routes import DEMO_ROUTER, PROTECTED_ROUTERS, PUBLIC_ROUTERS
from fvedge.service.console.schemas import ErrorResponse, apply_published_names
from fvedge.service.console.state import AppState

_ASSETS_DIRECTORY = Path(__file__).parent / "assets"


class _ConsoleApp(FastAPI):
    """A FastAPI application whose OpenAPI schema names are independent of the Python class names."""

    def openapi(self) -> dict[str, Any]:
        return apply_published_names(super().openapi())


def create_app(state: AppState, allowed_hosts: Collection[str]) -> ASGIApp:
    """Create the console application.

    Args:
        state: The objects that the request handlers operate on.
        allowed_hosts: The accepted `Host` names, besides the connection's local address.

    Returns:
        The application, wrapped in `SecurityMiddleware`.
    """
    app = _ConsoleApp(
        title="fvedge",
        summary="Finger-vein access control. Sign in at /api/session, and send the token as `Authorization: Bearer`.",
        version=version("fvedge"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # Swagger UI and ReDoc load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses={
            "4XX": {"model": ErrorResponse, "description": "The request is invalid or not allowed."},
            503: {"model": ErrorResponse, "description": "The storage, model, backend or camera has failed."},
        },
        exception_handlers={FvedgeError: handle_fvedge_error, RequestValidationError: handle_validation_error},
    )
    app.state.console = state
    for router in PUBLIC_ROUTERS:
        app.include_router(router, prefix="/api")
    # This dependency only declares the scheme in the OpenAPI spec. SecurityMiddleware validates the token.
    bearer_scheme = Depends(HTTPBearer(auto_error=False))
    for router in (*PROTECTED_ROUTERS, DEMO_ROUTER) if state.demo else PROTECTED_ROUTERS:
        app.include_router(router, prefix="/api", dependencies=[bearer_scheme])
    app.mount("/", StaticFiles(directory=_ASSETS_DIRECTORY, html=True))
    return SecurityMiddleware(app, state.sessions, allowed_hosts)
