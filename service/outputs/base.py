"""The interface that all outputs implement."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

from fvedge.runtime.errors import FvedgeError
from fvedge.runtime.gallery import Event
from fvedge.runtime.presentation import MAX_FRAME_AGE_S
from fvedge.service.outputs.panel_commands import PanelCommand

GRANT_LIFETIME_S = MAX_FRAME_AGE_S
MAX_QUEUED_MESSAGES = 1000


class OutputError(FvedgeError):
    """An output is disconnected, or failed to deliver a message."""


class UndeliverableGrantError(OutputError):
    """One grant cannot be delivered, although the output is available. It does not affect the health report."""


@dataclass(frozen=True)
class Message:
    """An event that is dispatched to the outputs.

    Attributes:
        event: The event, as recorded in the log, except that a denial names no person or finger.
        card: For a grant, the person's card number, if one is assigned.
        deadline: For a grant, the `time.monotonic` value after which it must not be delivered.
        expires: For a grant, `deadline` as Unix time in seconds. None for other events.
    """

    event: Event
    card: int | None = None
    deadline: float = 0.0
    expires: float | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.is_grant:
            object.__setattr__(self, "expires", time.time() + self.deadline - time.monotonic())

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object of `event`. A grant also has `expires`, in the same format as `time`."""
        if self.expires is None:
            return self.event.to_json()
        return self.event.to_json() | {"expires": replace(self.event, time=self.expires).to_json()["time"]}

    def create_undelivered_event(self, error_message: str) -> Event:
        """Return the event that reports this grant as undelivered, with `error_message` as its detail."""
        return replace(self.event, event="undelivered", reason=None, detail=error_message, time=time.time())

    @property
    def is_grant(self) -> bool:
        """Whether the event grants access."""
        return self.event.event == "granted"

    @property
    def seconds_left(self) -> float:
        """Time until `deadline`, or 0 if it has passed. An expired grant could unlock for a different person."""
        return max(self.deadline - time.monotonic(), 0.0)


class Output(ABC):
    """Base class of event destinations.

    Each output runs on a dedicated thread, so its methods may block and may raise. It never receives an expired grant.

    Attributes:
        name: Identifies the output in the health report and in log messages.
    """

    name = "output"

    @abstractmethod
    def send(self, message: Message) -> None:
        """Deliver a message. An implementation must not buffer or retry a grant beyond its deadline.

        Args:
            message: The message to deliver.

        Raises:
            Exception: Delivery failed. For a grant, an `undelivered` event is logged.
        """

    def check(self) -> None:  # noqa: B027 - overriding is optional
        """Check the connection, and reconnect if necessary. Called several times a second while idle.

        Raises:
            Exception: The output is unavailable. The message appears in the health report.
        """

    def check_card(self, card: int) -> None:  # noqa: B027 - overriding is optional
        """Check a card number before it is assigned to a person. Called from any thread.

        Args:
            card: The card number.

        Raises:
            InvalidInputError: This output cannot transmit `card`.
        """

    def handle_panel_command(self, command: PanelCommand) -> None:  # noqa: B027 - overriding is optional
        """Apply or forward a command of the OSDP panel.

        Args:
            command: An `LedCommand` or a `BuzzerCommand`.

        Raises:
            Exception: The command failed. The error is written to stderr.
        """

    def read_panel_commands(self) -> list[PanelCommand]:
        """Return the commands received since the last call. The frame loop calls it, so it must not block or raise."""
        return []

    def close(self) -> None:  # noqa: B027 - overriding is optional
        """Return the device to its locked state, and release it."""
