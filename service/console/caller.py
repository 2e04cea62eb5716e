"""The identity of the client that sent a request."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from fvedge.service.console.middleware import CONTROL_SOCKET_SCOPE_KEY, SESSION_SCOPE_KEY
from fvedge.service.console.roles import Role


@dataclass(frozen=True)
class Caller:
    """An authenticated client.

    Attributes:
        id: The session token, or a constant for the control socket.
        role: The current role.
    """

    id: str
    role: Role


async def _get_caller(request: Request) -> Caller:
    if CONTROL_SOCKET_SCOPE_KEY in request.scope:
        return Caller("control-socket", Role.ADMINISTRATOR)
    session = request.scope[SESSION_SCOPE_KEY]
    return Caller(session.token, session.credential.role)


CallerDependency = Annotated[Caller, Depends(_get_caller)]
