"""The health check."""

from datetime import datetime

from fastapi import APIRouter, Request, Response

from fvedge.runtime.presentation import EnrollmentState
from fvedge.service.console.middleware import is_authenticated
from fvedge.service.console.schemas import HealthResponse, SiteDoorResponse, SyncResponse
from fvedge.service.console.state import AppStateDependency
from fvedge.service.sync import SyncStatus

router = APIRouter(tags=["health"])


@router.get(
    "/health",
    operation_id="health",
    response_model_exclude_unset=True,
    responses={503: {"model": HealthResponse, "description": "The service has at least one problem."}},
)
async def get_health(state: AppStateDependency, request: Request, response: Response) -> HealthResponse:
    """Return the health of the service. Without a token, the response contains only `ok`."""
    health = state.service.get_health()
    response.status_code = 200 if health.ok else 503
    if not is_authenticated(request.scope):
        return HealthResponse.model_validate({"ok": health.ok})
    enrollment = state.service.enrollment
    return HealthResponse(
        ok=health.ok,
        problems=health.problems,
        warnings=health.warnings,
        outputs=health.outputs,
        backend=health.backend,
        frames=health.frame_count,
        uptime_s=health.uptime_s,
        decision_ms=health.decision_ms,
        sync=_create_sync_response(health.sync) if health.sync else None,
        enrollment_id=enrollment.id if enrollment and enrollment.state is EnrollmentState.CAPTURING else None,
    )


def _create_sync_response(status: SyncStatus) -> SyncResponse:
    doors = [
        SiteDoorResponse.model_validate(
            vars(door) | {"last_contact": datetime.fromtimestamp(door.last_contact).astimezone()}
        )
        for door in status.doors
    ]
    return SyncResponse(is_connected=status.is_connected, pending_count=status.pending_count, doors=doors)
