"""Instructions for the person at the sensor."""

from enum import Enum


class Prompt(str, Enum):
    """The instruction to display for the current frame. The values are published in the HTTP API."""

    PLACE = "place"
    HOLD = "hold"
    ADJUST = "adjust"
    LIFT = "lift"
    WAIT = "wait"
    NO_CAMERA = "no_camera"

    @property
    def text(self) -> str:
        """The instruction in plain language."""
        return _PROMPT_TEXTS[self]

    @property
    def has_finger(self) -> bool:
        """Whether the prompt implies that a finger is on the sensor."""
        return self in (Prompt.HOLD, Prompt.ADJUST, Prompt.LIFT)


_PROMPT_TEXTS = {
    Prompt.PLACE: "Place your finger",
    Prompt.HOLD: "Hold still",
    Prompt.ADJUST: "Adjust your finger",
    Prompt.LIFT: "Lift your finger",
    Prompt.WAIT: "Too many tries, please wait",
    Prompt.NO_CAMERA: "Out of service",
}
