"""The request and response models of the HTTP API.

JSON keys and schema names are published and must not change. A field's name is its JSON key, unless it has a
`serialization_alias`. Class docstrings and field descriptions appear in the OpenAPI spec.
"""

import json
import re
from datetime import date, datetime
from typing import Annotated, Any

from pydantic import Base64Bytes, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

from fvedge.runtime import Prompt, Reason
from fvedge.runtime.enrollment import MAX_CAPTURES
from fvedge.runtime.presentation import EnrollmentState
from fvedge.service.console.auth import SESSION_LIFETIME_S
from fvedge.service.console.roles import Role


def _reject_timestamp(value: object) -> object:
    """Keep pydantic from reading a number as Unix time."""
    if not isinstance(value, date) and not (isinstance(value, str) and re.match(r"\d{4}-", value)):
        raise ValueError("expected a date as YYYY-MM-DD")
    return value


CardNumber = Annotated[
    str, Field(pattern=r"^[0-9]{1,19}$", description="A string of digits, because JavaScript rounds large integers.")
]
PersonId = Annotated[int, Field(ge=0, lt=2**53, description="A person's id, which never changes.")]
Lease = Annotated[
    str, Field(pattern=r"^[\w-]{8,64}$", description="A random string that the client chooses for one enrollment.")
]
# A date input turns the year 27 into 0027, and such a first day would grant access immediately.
ValidityDate = Annotated[date, Field(ge=date(1900, 1, 1)), BeforeValidator(_reject_timestamp)]
LogDate = Annotated[date, Field(gt=date(1970, 1, 1), lt=date(9999, 1, 1)), BeforeValidator(_reject_timestamp)]
UnixTime = Annotated[float, Field(allow_inf_nan=False)]


class StrictRequest(BaseModel):
    """Base class of request models. An unknown key is an error, so that a misspelled key is never ignored."""

    model_config = ConfigDict(extra="forbid")


class ErrorResponse(BaseModel):
    """The body of an error response."""

    detail: str = Field(description="The cause and the corrective action.")


class SignInRequest(StrictRequest):
    """A login name and its password."""

    name: str
    password: str


class PasswordChangeRequest(StrictRequest):
    """The current and the new password of the signed-in login."""

    password: str
    new_password: str


class TokenResponse(BaseModel):
    """A bearer token and its lifetime in seconds."""

    token: str
    expires_in_s: int = SESSION_LIFETIME_S


class SessionResponse(BaseModel):
    """The signed-in login."""

    name: str
    is_demo: bool = Field(description="Whether the service was started by `fvedge demo`.")
    role: Role
    local_time: str = Field(description="The device's clock in ISO 8601, with its UTC offset.")
    time_zone: str = Field(description="The device's time zone, for display.", examples=["CET (UTC+01:00)"])


class SiteDoorResponse(BaseModel):
    """One door of the site, as of its latest heartbeat."""

    id: str
    name: str
    last_contact: datetime
    is_online: bool
    lag: int = Field(description="The number of record changes that it has yet to receive, import or publish.")
    is_diverged: bool = Field(description="Whether the server has delivered different records to it.")


class SyncResponse(BaseModel):
    """The state of the sync with the other doors."""

    is_connected: bool
    pending_count: int = Field(description="The changes at this door that the server has not acknowledged.")
    doors: list[SiteDoorResponse]


class HealthResponse(BaseModel):
    """The health of the service."""

    ok: bool
    problems: list[str] = Field([], description="Errors that prevent granting access, and failed outputs.")
    warnings: list[str] = []
    outputs: dict[str, str | None] = Field({}, description="Each output's error message, or null.")
    backend: str | None = None
    frames: int | None = Field(None, description="The number of frames processed.")
    uptime_s: float | None = None
    decision_ms: float | None = Field(None, description="Latency of the last decision, from frame arrival to dispatch.")
    sync: SyncResponse | None = Field(None, description="Null unless the door is part of a site.")
    enrollment_id: str | None = Field(
        None, serialization_alias="enrolment_id", description="The enrollment that suspends identification, if any."
    )


class FingerResponse(BaseModel):
    """An enrolled finger."""

    label: str
    enrollment_time: datetime = Field(serialization_alias="enrolled")
    id: str = Field(description="A string of digits, because JavaScript rounds large integers.")


class PersonResponse(BaseModel):
    """An enrolled person."""

    name: str
    card: CardNumber | None
    valid_from: date | None
    valid_until: date | None
    suspended: bool
    denial_reason: Reason | None = Field(
        serialization_alias="refusal", description="Why access is denied at this door now."
    )
    fingers: list[FingerResponse]
    id: PersonId
    revision: int = Field(description="Changes whenever an attribute does.")
    groups: list[str]
    external_id: str | None


class PeoplePage(BaseModel):
    """A page of people."""

    total: int = Field(description="The number of matches on all pages.")
    people: list[PersonResponse]


class PersonQuery(StrictRequest):
    """One person. An extra parameter is an error, so that a misdirected finger removal deletes nobody."""

    name: str | None = None
    id: PersonId | None = None


class FingerQuery(PersonQuery):
    """One finger of a person."""

    finger: str | None = Field(None, description="The finger's label.")
    finger_id: int | None = None


class PersonAttributes(StrictRequest):
    """Null clears a card or a date. Dates are inclusive, in the device's time zone."""

    card: CardNumber | None = None
    valid_from: ValidityDate | None = None
    valid_until: ValidityDate | None = None
    groups: list[str] = Field([], description="The names of defined access groups. It requires an administrator.")
    allow_similar_name: StrictBool = Field(False, description="Allow a name that equals or resembles another's.")


class NewPersonRequest(PersonAttributes):
    """A person with no finger. Dates are inclusive, in the device's time zone."""

    name: str


class PersonUpdateRequest(PersonAttributes):
    """Omitted fields are unchanged. Null clears a card or a date. Dates are inclusive, in the device's time zone."""

    suspended: StrictBool = False
    name: str = Field("", description="The new name.")
    revision: int | None = Field(None, description="The revision that the change is based on.")


class EnrollmentRequest(StrictRequest):
    """The person, by `name` or `person_id`, and the finger to enroll."""

    name: str | None = Field(
        None, description="A new person. Without a lease, it can also be an enrolled person, who gets the finger."
    )
    finger: str | None = Field(None, description="The finger's label.")
    person_id: PersonId | None = None
    replace: StrictBool = Field(False, description="Allow a different finger to replace the one with this label.")
    allow_similar_name: StrictBool = Field(False, description="Allow a new name that resembles another's.")


class GuidedEnrollmentRequest(EnrollmentRequest):
    """The person and the finger to enroll. With a lease, the finger is stored only on confirmation."""

    lease: Lease | None = None


class ImageEnrollmentRequest(EnrollmentRequest):
    """The person and the finger to enroll, with captures of the finger."""

    images: Annotated[
        list[Base64Bytes],
        Field(min_length=1, max_length=MAX_CAPTURES, description="Image files in Base64. Three are recommended."),
    ]


class UploadEnrollmentRequest(ImageEnrollmentRequest):
    """The person and the finger to enroll, with captures that are stored only on confirmation."""

    lease: Lease


class ConfirmationRequest(StrictRequest):
    """The enrollment to store."""

    lease: Lease


class EnrollmentCancellationQuery(StrictRequest):
    """The enrollment to cancel."""

    lease: Lease | None = None
    id: str | None = Field(None, description="The id of a guided enrollment, which any client can cancel.")


class EnrollmentResponse(BaseModel):
    """The progress of an enrollment."""

    name: str
    finger: str | None
    state: EnrollmentState
    capture_count: int = Field(serialization_alias="captured")
    required_capture_count: int = Field(serialization_alias="needed")
    error: str | None
    id: str
    person_id: PersonId | None = Field(description="The finger's owner, once it is stored.")


class EventFilter(BaseModel):
    """The conditions that an event must meet. Days are inclusive, in the device's time zone."""

    before: UnixTime | None = Field(None, description="Unix time in seconds, or the previous page's `next`.")
    person: str | None = Field(None, description="A full name, up to case, accents and punctuation.")
    event: list[str] | None = Field(None, description="The event types to include.")
    person_id: PersonId | None = None
    actor: str | None = Field(None, description="A login name, or an actor such as `login:maria` or `command`.")
    since: UnixTime | None = Field(None, description="Unix time in seconds, inclusive.")
    first_day: LogDate | None = None
    last_day: LogDate | None = None


class EventPageQuery(EventFilter):
    """A filter and a page size."""

    limit: int = Field(50, ge=1, le=500)


class EventResponse(BaseModel):
    """An entry of the event log."""

    time: str = Field(json_schema_extra={"format": "date-time"})
    event: str = Field(examples=["granted", "denied", "enrolled"])
    person: str | None
    finger: str | None
    reason: str | None = Field(description="For a grant, `match`, or `undelivered` if an output did not deliver it.")
    detail: str | None
    person_id: PersonId | None
    actor: str | None = Field(description="Who made the change.", examples=["login:maria"])
    reader: str | None
    old_value: str | None
    new_value: str | None
    local_time: str = Field(description="`time` in the device's time zone, with its UTC offset.")


class EventPage(BaseModel):
    """A page of events. It can have fewer than `limit` events even if more pages follow."""

    events: list[EventResponse]
    next_cursor: float | None = Field(
        serialization_alias="next", description="The `before` value for the next page, or null on the last page."
    )
    read_time: float = Field(description="The device's Unix time when the log was read.")


class PreviewImage(BaseModel):
    """A downscaled camera frame."""

    jpeg: str = Field(description="A grayscale JPEG file in Base64.")
    outline: list[tuple[float, float]] = Field(description="The finger's outline as (x, y) pixels, or an empty list.")


class LiveStateResponse(BaseModel):
    """The current state of the sensor."""

    prompt: Prompt
    prompt_text: str
    preview: PreviewImage | None = Field(
        serialization_alias="picture", description="Null if the camera is unavailable or unlit, or for a viewer."
    )
    decision: EventResponse | None = Field(description="The most recent decision.")
    decision_age_s: float | None
    enrollment: EnrollmentResponse | None = Field(
        serialization_alias="enrolment", description="The enrollment with `lease`, or else the latest guided one."
    )
    problem: str | None = Field(description="The first problem of the health report.")


class PresentationRequest(StrictRequest):
    """The synthetic finger to present to the simulated sensor."""

    name: str | None = Field(description="Each name has its own synthetic finger. Null selects a new impostor.")


PUBLISHED_SCHEMA_NAMES: dict[type, str] = {
    ConfirmationRequest: "Confirmation",
    EnrollmentResponse: "Enrolment",
    EnrollmentState: "EnrolmentState",
    ErrorResponse: "Refusal",
    EventPage: "Events",
    EventResponse: "LoggedEvent",
    FingerResponse: "Finger",
    GuidedEnrollmentRequest: "NewFinger",
    HealthResponse: "Health",
    ImageEnrollmentRequest: "NewFingerImages",
    LiveStateResponse: "Live",
    NewPersonRequest: "NewPerson",
    PasswordChangeRequest: "PasswordChange",
    PeoplePage: "People",
    PersonResponse: "Person",
    PersonUpdateRequest: "Details",
    PresentationRequest: "Presentation",
    PreviewImage: "Picture",
    Prompt: "Prompt",
    Reason: "Reason",
    Role: "Role",
    SessionResponse: "Identity",
    SignInRequest: "SignIn",
    TokenResponse: "Token",
    UploadEnrollmentRequest: "NewFingerUpload",
}


def apply_published_names(spec: dict[str, Any]) -> dict[str, Any]:
    """Replace class names with `PUBLISHED_SCHEMA_NAMES` in an OpenAPI spec.

    Args:
        spec: The spec that FastAPI generated. It is not modified.

    Returns:
        A copy in which the schemas' keys, titles and references use the published names.
    """
    published_names = {model.__name__: name for model, name in PUBLISHED_SCHEMA_NAMES.items()}
    spec_json = json.dumps(spec)
    for class_name, name in published_names.items():
        spec_json = spec_json.replace(f'"#/components/schemas/{class_name}"', f'"#/components/schemas/{name}"')
    published_spec: dict[str, Any] = json.loads(spec_json)
    schemas = {}
    for class_name, schema in published_spec["components"]["schemas"].items():
        name = published_names.get(class_name, class_name)
        schemas[name] = schema | {"title": name}
    published_spec["components"]["schemas"] = schemas
    return published_spec
