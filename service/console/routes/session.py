"""Sign-in, sign-out and password changes."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from fvedge.runtime import Event, FvedgeError
from fvedge.service.console.auth import FAILURE_WINDOW_S, MAX_FAILED_ATTEMPTS, Session
from fvedge.service.console.logins import Credential
from fvedge.service.console.middleware import SESSION_SCOPE_KEY
from fvedge.service.console.schemas import PasswordChangeRequest, SessionResponse, SignInRequest, TokenResponse
from fvedge.service.console.state import AppState, AppStateDependency

public_router = APIRouter(tags=["session"])
router = APIRouter(tags=["session"])


async def _require_session(request: Request) -> Session:
    session: Session | None = request.scope.get(SESSION_SCOPE_KEY)
    if session is None:
        raise HTTPException(400, "Requests on the control socket have no session; use the console's TCP port.")
    return session


SessionDependency = Annotated[Session, Depends(_require_session)]


@public_router.post("/session", operation_id="sign_in")
async def create_session(body: SignInRequest, state: AppStateDependency, request: Request) -> TokenResponse:
    """Exchange a login name and a password for a token. Responds with 401 if they are wrong, or 429 if rate-limited."""
    credential = await verify_password(state, request, body.name, body.password)
    if credential is None:
        raise HTTPException(401, "The name or the password is wrong; try again.")
    session = state.sessions.create_session(body.name, credential)
    await _record_event(state, "signed_in", f"{session.login_name} from {_get_client_address(request)}", session.actor)
    return TokenResponse(token=session.token)


@router.get("/session", operation_id="who_am_i")
async def get_session(session: SessionDependency, state: AppStateDependency) -> SessionResponse:
    """Return the login that the token belongs to, and the device's clock."""
    now = datetime.now().astimezone()
    utc_offset = f"UTC{now.isoformat()[-6:]}"
    zone_name = now.tzname() or ""
    return SessionResponse(
        name=session.login_name,
        is_demo=state.demo is not None,
        role=session.credential.role,
        local_time=now.isoformat(timespec="seconds"),
        time_zone=f"{zone_name} ({utc_offset})" if zone_name.isalpha() and zone_name != "UTC" else utc_offset,
    )


@router.delete("/session", operation_id="sign_out", status_code=204)
async def delete_session(session: SessionDependency, state: AppStateDependency) -> None:
    """Revoke the token."""
    state.sessions.revoke_session(session)


@router.put("/password", operation_id="change_password")
async def change_password(
    body: PasswordChangeRequest, session: SessionDependency, state: AppStateDependency, request: Request
) -> TokenResponse:
    """Change the login's password, revoke all of its tokens, and return a new token."""
    if await verify_password(state, request, session.login_name, body.password) is None:
        raise HTTPException(403, "The current password is wrong; type it again.")
    credential = await run_in_threadpool(state.sessions.logins.set_password, session.login_name, body.new_password)
    await _record_event(
        state, "password_changed", f"{session.login_name} from {_get_client_address(request)}", session.actor
    )
    return TokenResponse(token=state.sessions.create_session(session.login_name, credential).token)


async def verify_password(state: AppState, request: Request, login_name: str, password: str) -> Credential | None:
    """Verify a password under a lock, so that concurrent attempts are counted and hashing uses at most one core.

    Args:
        state: The application state.
        request: The request, whose client address is rate-limited.
        login_name: The login name as typed.
        password: The password as typed.

    Returns:
        The login's credential, or None if the name or the password is wrong.

    Raises:
        HTTPException: The client has no attempts left (429).
    """
    client_address = _get_client_address(request)
    async with state.password_lock:
        remaining_attempts = state.rate_limiter.count_remaining_attempts(client_address)
        if not remaining_attempts:
            headers = {"Retry-After": f"{FAILURE_WINDOW_S:.0f}"}
            raise HTTPException(429, "Too many wrong passwords; wait a minute, then try again.", headers)
        credential = await run_in_threadpool(state.sessions.logins.verify_password, login_name, password)
        if credential is None:
            state.rate_limiter.record_failure(client_address)
            # Log only the first failure in a window, so that password guessing cannot evict access events.
            if remaining_attempts == MAX_FAILED_ATTEMPTS:
                await _record_event(state, "sign_in_refused", f"from {client_address}", None)
        return credential


async def _record_event(state: AppState, event_type: str, detail: str, actor: str | None) -> None:
    with suppress(FvedgeError):  # an operator must be able to sign in to diagnose a full disk
        await run_in_threadpool(state.service.gallery.log.record, Event(event_type, detail=detail, actor=actor))


def _get_client_address(request: Request) -> str:
    return request.client.host if request.client else "this machine"
