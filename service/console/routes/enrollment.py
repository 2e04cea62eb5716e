"""Enrollment, either guided at the sensor or from uploaded images.

A client that sends a lease must confirm the enrollment. Without a lease, its first poll after the last capture does.
"""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query

from fvedge.runtime.errors import ConflictError, FvedgeError
from fvedge.runtime.gallery import Person
from fvedge.runtime.presentation import EnrollmentState, EnrollmentTarget, GuidedEnrollment, Prompt
from fvedge.service.console.caller import Caller, CallerDependency
from fvedge.service.console.enrollment_registry import Enrollment
from fvedge.service.console.roles import Role
from fvedge.service.console.routes.people import load_person_response, resolve_person
from fvedge.service.console.schemas import (
    ConfirmationRequest,
    EnrollmentCancellationQuery,
    EnrollmentRequest,
    EnrollmentResponse,
    GuidedEnrollmentRequest,
    ImageEnrollmentRequest,
    Lease,
    PersonResponse,
    UploadEnrollmentRequest,
)
from fvedge.service.console.state import AppState, AppStateDependency
from fvedge.service.console.upload_enrollment import UploadEnrollment

router = APIRouter(tags=["enrolment"])

_LEASE_SEPARATOR = " "  # occurs in no caller id


def record_heartbeat(
    state: AppStateDependency, caller: CallerDependency, lease: Annotated[Lease | None, Query()] = None
) -> None:
    """Renew the lease of the guided enrollment, if the requesting client holds it. A FastAPI dependency.

    Args:
        state: The application state.
        caller: The requesting client.
        lease: The lease that the client started the enrollment with, if any.
    """
    enrollment = state.service.enrollment
    if enrollment is None or not caller.role.has_permissions_of(Role.ENROLLER):
        return
    enrollment.record_heartbeat(_get_client_id(caller, lease))
    if lease is None and enrollment.client == caller.id and enrollment.state is EnrollmentState.CAPTURED:
        with suppress(FvedgeError):  # the response reports it as `error`
            enrollment.confirm()


def find_enrollment(state: AppState, caller: Caller, lease: str | None) -> Enrollment | None:
    """Return the caller's enrollment with `lease` or, if that is None, the latest guided enrollment of any client."""
    return state.enrollments.find_enrollment(_get_client_id(caller, lease)) if lease else state.service.enrollment


def build_enrollment_response(enrollment: Enrollment) -> EnrollmentResponse:
    """Take a snapshot of an enrollment that another thread may be updating.

    Args:
        enrollment: An active or finished enrollment.

    Returns:
        Its progress, with the stored name and label once the finger is enrolled.
    """
    enrollment_state = enrollment.state  # read first, because it is written last
    has_lease = isinstance(enrollment, UploadEnrollment) or _LEASE_SEPARATOR in (enrollment.client or "")
    if enrollment_state is EnrollmentState.CAPTURED and not has_lease:
        enrollment_state = EnrollmentState.CAPTURING  # the client must poll once more
    finger = enrollment.enrolled_finger
    return EnrollmentResponse(
        name=finger.person if finger else enrollment.name,
        finger=finger.label if finger else enrollment.finger,
        state=enrollment_state,
        capture_count=enrollment.capture_count,
        required_capture_count=enrollment.required_capture_count,
        error=enrollment.error,
        id=enrollment.id,
        person_id=finger.person_id if finger else None,
    )


@router.post("/enrolment", operation_id="start_enrolment", status_code=201)
def start_enrollment(
    body: GuidedEnrollmentRequest, state: AppStateDependency, caller: CallerDependency
) -> EnrollmentResponse:
    """Capture a finger from the next three presentations. Identification is suspended until the last capture.

    Poll `/enrolment` or `/live` with the same `lease` at least once per second, or the enrollment times out.
    """
    service, client_id = state.service, _get_client_id(caller, body.lease)

    def start_capture() -> GuidedEnrollment:
        if service.latest_observation and service.latest_observation.prompt is Prompt.NO_CAMERA:
            raise ConflictError("The camera is not delivering frames; check the Health page, then try again.")
        who = _resolve_owner(state, body, is_name_new=body.lease is not None)
        return service.start_enrollment(who, body.finger, client_id, **_authorize_overrides(body, caller))

    enrollment = state.enrollments.start_once(client_id, start_capture) if body.lease else start_capture()
    return build_enrollment_response(enrollment)


@router.post("/enrolment/images", operation_id="start_enrolment_from_images", status_code=201)
def start_upload_enrollment(
    body: UploadEnrollmentRequest, state: AppStateDependency, caller: CallerDependency
) -> EnrollmentResponse:
    """Hold image files in memory for 60 s, until `/enrolment/confirmation`. The limits are those of `/fingers`."""
    client_id = _get_client_id(caller, body.lease)
    enrollment = state.enrollments.start_once(client_id, lambda: _create_upload(state, body, caller, is_name_new=True))
    return build_enrollment_response(enrollment)


@router.get("/enrolment", operation_id="read_enrolment", dependencies=[Depends(record_heartbeat)])
async def get_enrollment(
    state: AppStateDependency, caller: CallerDependency, lease: Annotated[Lease | None, Query()] = None
) -> EnrollmentResponse:
    """Return the enrollment with `lease`, or else the latest guided one. Responds with 404 if there is none."""
    return build_enrollment_response(_require_enrollment(find_enrollment(state, caller, lease)))


@router.post("/enrolment/confirmation", operation_id="confirm_enrolment")
def confirm_enrollment(
    body: ConfirmationRequest, state: AppStateDependency, caller: CallerDependency
) -> EnrollmentResponse:
    """Store the finger of an enrollment whose state is `captured`. A repeated request has the same result."""
    enrollment = _require_enrollment(find_enrollment(state, caller, body.lease))
    enrollment.confirm()
    return build_enrollment_response(enrollment)


@router.delete("/enrolment", operation_id="cancel_enrolment")
def cancel_enrollment(
    query: Annotated[EnrollmentCancellationQuery, Query()], state: AppStateDependency, caller: CallerDependency
) -> EnrollmentResponse:
    """Cancel the enrollment with `lease` or `id`, or else the active one. A finished one is returned unchanged."""
    enrollment = find_enrollment(state, caller, query.lease)
    enrollment = _require_enrollment(enrollment if enrollment and query.id in (None, enrollment.id) else None)
    enrollment.cancel()
    return build_enrollment_response(enrollment)


@router.post("/fingers", operation_id="enrol_from_images", status_code=201)
def enroll_from_images(
    body: ImageEnrollmentRequest, state: AppStateDependency, caller: CallerDependency
) -> PersonResponse:
    """Enroll one finger from image files. The limits are 16 MB per request and 4096 x 4096 pixels per image."""
    finger = _create_upload(state, body, caller, is_name_new=False).confirm()
    return load_person_response(state.service.recognizer, finger.person_id)


def _get_client_id(caller: Caller, lease: str | None) -> str:
    return f"{caller.id}{_LEASE_SEPARATOR}{lease}" if lease else caller.id


def _require_enrollment(enrollment: Enrollment | None) -> Enrollment:
    if enrollment is None:
        raise HTTPException(404, "There is no such enrollment; start one first.")
    return enrollment


def _resolve_owner(state: AppState, body: EnrollmentRequest, *, is_name_new: bool) -> str | Person:
    gallery = state.service.gallery
    if body.person_id is not None or body.name is None:
        return resolve_person(gallery, body.person_id, body.name)
    if is_name_new and body.name in gallery:
        raise ConflictError(f"{body.name} is already enrolled; add the finger to that person, or use another name.")
    return body.name


def _authorize_overrides(body: EnrollmentRequest, caller: Caller) -> dict[str, Any]:
    if body.replace:
        caller.role.check_permission(Role.ADMINISTRATOR, "Replacing a finger")
    return {"replace": body.replace, "allow_similar_name": body.allow_similar_name}


def _create_upload(
    state: AppState, body: ImageEnrollmentRequest, caller: Caller, *, is_name_new: bool
) -> UploadEnrollment:
    who = _resolve_owner(state, body, is_name_new=is_name_new)
    target = EnrollmentTarget(state.service.recognizer, who, body.finger, **_authorize_overrides(body, caller))
    return UploadEnrollment(target, body.images)
