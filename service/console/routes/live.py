"""The live camera preview, with the current prompt, decision and enrollment."""

import asyncio
import base64
import time
from typing import Annotated

import cv2
from fastapi import APIRouter, Depends, Query

from fvedge.runtime.presentation import FrameAnalysis, Prompt
from fvedge.service.console.caller import CallerDependency
from fvedge.service.console.roles import Role
from fvedge.service.console.routes.enrollment import build_enrollment_response, find_enrollment, record_heartbeat
from fvedge.service.console.routes.events import build_event_response
from fvedge.service.console.schemas import Lease, LiveStateResponse, PreviewImage
from fvedge.service.console.state import AppStateDependency
from fvedge.service.door import DoorController

router = APIRouter(tags=["live"])

_ACTIVE_PREVIEW_INTERVAL_S = 1 / 15  # while a finger is present
_IDLE_PREVIEW_INTERVAL_S = 0.5
_JPEG_QUALITY = 80
_OUTLINE_SUPERSAMPLING = 4  # the page upscales the preview, so integer coordinates would be visibly jagged


@router.get("/live", operation_id="live", dependencies=[Depends(record_heartbeat)])
async def get_live_state(
    state: AppStateDependency,
    caller: CallerDependency,
    wait: Annotated[bool, Query(description="Long polling: respond on sensor activity, or within 0.5 s.")] = False,
    lease: Annotated[Lease | None, Query()] = None,
) -> LiveStateResponse:
    """Return the camera preview, the prompt, the last decision and the enrollment. A viewer gets no preview."""
    service = state.service
    if wait:
        await _wait_for_activity(service)
    observation, decision, enrollment = (
        service.latest_observation,
        service.last_decision,
        find_enrollment(state, caller, lease),
    )
    prompt = observation.prompt if observation else Prompt.NO_CAMERA
    analysis = observation.analysis if observation and caller.role.has_permissions_of(Role.ENROLLER) else None
    return LiveStateResponse(
        prompt=prompt,
        prompt_text=prompt.text,
        preview=_encode_preview(analysis) if analysis and not analysis.is_unlit else None,
        decision=build_event_response(decision) if decision else None,
        decision_age_s=time.time() - decision.time if decision else None,
        enrollment=build_enrollment_response(enrollment) if enrollment else None,
        problem=next(iter(service.get_health().problems), None),
    )


def _encode_preview(analysis: FrameAnalysis) -> PreviewImage:
    jpeg = cv2.imencode(".jpg", analysis.gray, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    outline = []
    if analysis.outline:
        supersampled_shape = tuple(_OUTLINE_SUPERSAMPLING * size for size in analysis.gray.shape)
        outline = (analysis.outline.to_polygon(supersampled_shape) / _OUTLINE_SUPERSAMPLING).tolist()
    return PreviewImage(jpeg=base64.b64encode(jpeg.tobytes()).decode(), outline=outline)


async def _wait_for_activity(service: DoorController) -> None:
    """Wait for the active interval if there is a finger or a new decision, otherwise for the idle interval."""
    initial_decision = service.last_decision
    for _ in range(int(_IDLE_PREVIEW_INTERVAL_S / _ACTIVE_PREVIEW_INTERVAL_S)):
        had_finger = _has_finger(service)
        await asyncio.sleep(_ACTIVE_PREVIEW_INTERVAL_S)
        if had_finger or _has_finger(service) or service.last_decision is not initial_decision:
            return


def _has_finger(service: DoorController) -> bool:
    return service.latest_observation is not None and service.latest_observation.prompt.has_finger
