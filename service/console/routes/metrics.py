"""The Prometheus scrape target."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fvedge.service.console.middleware import is_authenticated
from fvedge.service.console.routes.session import verify_password
from fvedge.service.console.state import AppStateDependency

router = APIRouter(tags=["health"])

BasicCredentials = Annotated[HTTPBasicCredentials | None, Depends(HTTPBasic(auto_error=False))]


@router.get(
    "/metrics", operation_id="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
)
async def get_metrics(state: AppStateDependency, request: Request, credentials: BasicCredentials) -> Response:
    """Return the Prometheus metrics. A scraper cannot renew a token, so basic authentication is also accepted."""
    if not is_authenticated(request.scope) and not (
        credentials and await verify_password(state, request, credentials.username, credentials.password)
    ):
        raise HTTPException(401, "The metrics require a token, or basic authentication with a login of any role.")
    return Response(generate_latest(state.metrics), media_type=CONTENT_TYPE_LATEST)
