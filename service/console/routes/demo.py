"""Control of the simulated sensor. Only `fvedge demo` registers this route."""

import asyncio

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool

from fvedge.runtime.errors import ConflictError
from fvedge.service.console.schemas import PresentationRequest
from fvedge.service.console.state import AppStateDependency

router = APIRouter(tags=["demo"])

_PRESENTATION_TIMEOUT_S = 10.0
_POLL_INTERVAL_S = 0.05


@router.post("/demo/present", operation_id="present", status_code=204)
async def present_finger(body: PresentationRequest, state: AppStateDependency) -> None:
    """Present a synthetic finger, and respond after it is removed. Responds with 409 after a timeout of 10 s."""
    assert state.demo
    await run_in_threadpool(state.demo.present_finger, body.name)
    for _ in range(int(_PRESENTATION_TIMEOUT_S / _POLL_INTERVAL_S)):
        if state.demo.camera.is_empty:
            return
        await asyncio.sleep(_POLL_INTERVAL_S)
    raise ConflictError("Too many presentations are queued; present one finger at a time.")
