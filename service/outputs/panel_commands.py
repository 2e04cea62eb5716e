"""The LED and buzzer commands of a control panel, independent of libosdp."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class LedPattern:
    """An LED state that alternates between two colors. It is steady if `on_s` or `off_s` is 0.

    Attributes:
        on_color: "black" (off), "red", "green", "amber", "blue", "magenta", "cyan" or "white".
        off_color: One of the same values.
        on_s: Duration of `on_color` in each cycle.
        off_s: Duration of `off_color` in each cycle.
    """

    on_color: str
    off_color: str
    on_s: float
    off_s: float


@dataclass(frozen=True)
class LedCommand:
    """Sets the reader's LED. A temporary pattern overrides the permanent one until it ends.

    Attributes:
        permanent: The new permanent pattern, or None to keep the current one.
        temporary: A temporary pattern to start, or None.
        temporary_s: Duration of `temporary`. 0 cancels the current temporary pattern, and None keeps it.
    """

    permanent: LedPattern | None
    temporary: LedPattern | None
    temporary_s: float | None

    def to_json(self) -> dict[str, Any]:
        """Return the attributes as a JSON object, with `"command": "led"`."""
        return {"command": "led"} | asdict(self)


@dataclass(frozen=True)
class BuzzerCommand:
    """Sounds or silences the reader's buzzer.

    Attributes:
        is_on: False silences the buzzer, and the other attributes do not apply.
        on_s: Duration of the tone in each cycle.
        off_s: Duration of the silence in each cycle.
        cycle_count: Number of cycles. 0 repeats until the next command.
    """

    is_on: bool
    on_s: float
    off_s: float
    cycle_count: int

    def to_json(self) -> dict[str, Any]:
        """Return the attributes as a JSON object, with `"command": "buzzer"`."""
        return {"command": "buzzer"} | asdict(self)


PanelCommand = LedCommand | BuzzerCommand
