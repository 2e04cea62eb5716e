"""The state that all request handlers share."""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from fastapi import Depends, Request
from prometheus_client import CollectorRegistry

from fvedge.service.console.auth import LoginRateLimiter, SessionStore
from fvedge.service.console.enrollment_registry import EnrollmentRegistry
from fvedge.service.door import DoorController

if TYPE_CHECKING:
    from fvedge.service.demo import Demo


@dataclass(frozen=True)
class AppState:
    """The objects that request handlers operate on.

    Attributes:
        service: The running access-control service.
        sessions: The authenticated sessions.
        metrics: The Prometheus metrics.
        demo: The simulated device of `fvedge demo`, otherwise None.
        enrollments: The recent enrollments that have a lease.
        rate_limiter: The recent failed password attempts.
        password_lock: Serializes password verification.
    """

    service: DoorController
    sessions: SessionStore
    metrics: CollectorRegistry
    demo: "Demo | None" = None
    enrollments: EnrollmentRegistry = field(default_factory=EnrollmentRegistry)
    rate_limiter: LoginRateLimiter = field(default_factory=LoginRateLimiter)
    password_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


async def _get_app_state(request: Request) -> AppState:
    state: AppState = request.app.state.console
    return state


AppStateDependency = Annotated[AppState, Depends(_get_app_state)]
