"""The log entry, and its published JSON representation."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from fvedge.runtime.decision import Decision

_actor: ContextVar[str | None] = ContextVar("actor", default=None)


@contextmanager
def acting_as(actor: str) -> Iterator[None]:
    """Name `actor` in every event that the current thread or task creates within the block."""
    token = _actor.set(actor)
    try:
        yield
    finally:
        _actor.reset(token)


def get_actor() -> str | None:
    """Return the actor of the enclosing `acting_as` block, or None."""
    return _actor.get()


def _get_current_time() -> float:
    return time.time()


@dataclass(frozen=True)
class Event:
    """One log entry. It contains no biometric data, score or card number.

    Attributes:
        event: The event type, such as "granted", "denied" or "enrolled".
        person: Name of the person concerned.
        finger: Label of the finger concerned.
        reason: The `Reason` value of a decision, or the cause of a gallery change, such as "import".
        detail: Free text.
        time: Unix time in seconds. Defaults to the current time.
        person_id: The `Person.id` of the person concerned.
        actor: Who caused the event, such as "login:ada", "command:root" or "api". Defaults to that of `acting_as`.
        reader: Name of the reader that made a decision.
        old_value: The changed attribute's previous value, as text.
        new_value: Its new value.
    """

    event: str
    person: str | None = None
    finger: str | None = None
    reason: str | None = None
    detail: str | None = None
    time: float = field(default_factory=_get_current_time)
    person_id: int | None = None
    actor: str | None = field(default_factory=get_actor)
    reader: str | None = None
    old_value: str | None = None
    new_value: str | None = None

    @classmethod
    def of(cls, decision: Decision, detail: str | None = None, *, reader: str | None = None) -> "Event":
        """Create the event for a decision.

        Args:
            decision: The decision to log.
            detail: Free text.
            reader: Name of the reader.

        Returns:
            A "granted" or "denied" event with the current time. A denial names the person if the finger matched.
        """
        return cls(
            "granted" if decision else "denied",
            decision.person or decision.denied_person,
            decision.finger or decision.denied_finger,
            decision.reason.value,
            detail,
            person_id=decision.person_id if decision else decision.denied_person_id,
            reader=reader,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json`, CSV, HTTP and MQTT publish, with the time in ISO 8601 and UTC."""
        return {
            "event": self.event,
            "person": self.person,
            "finger": self.finger,
            "reason": self.reason,
            "detail": self.detail,
            "time": datetime.fromtimestamp(self.time, timezone.utc).isoformat(timespec="milliseconds"),
            "person_id": self.person_id,
            "actor": self.actor,
            "reader": self.reader,
            "old_value": self.old_value,
            "new_value": self.new_value,
        }
