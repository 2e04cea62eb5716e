"""The result of an identification or a verification."""

from dataclasses import dataclass, field
from enum import Enum


class Reason(str, Enum):
    """The reason for a decision. The values are stored in the event log and published to the outputs."""

    MATCH = "match"
    UNKNOWN = "unknown"
    NO_FINGER = "no_finger"
    TOO_DARK = "too_dark"
    TOO_BRIGHT = "too_bright"
    BLURRED = "blurred"
    MISPLACED = "misplaced"
    SUSPENDED = "suspended"
    NOT_YET_VALID = "not_yet_valid"
    EXPIRED = "expired"
    CLOCK_UNSET = "clock_unset"
    NO_ACCESS_GROUP = "no_access_group"
    OUTSIDE_SCHEDULE = "outside_schedule"
    DOOR_UNCONFIGURED = "door_unconfigured"
    NOT_AUTHORIZED = "not_authorized"
    NO_CLAIM = "no_claim"
    PRESENTATION_ATTACK = "presentation_attack"
    PAUSED = "paused"
    FAULT = "fault"

    @property
    def advice(self) -> str:
        """A plain-language sentence for the person at the sensor."""
        return _ADVICE[self]


EXPOSURE_FAILURES = (Reason.TOO_DARK, Reason.TOO_BRIGHT)

_ADVICE = {
    Reason.MATCH: "The finger is recognized.",
    Reason.UNKNOWN: "The finger is not recognized; try again, or have it enrolled.",
    Reason.NO_FINGER: "No finger is in view; lay one flat on the sensor.",
    Reason.TOO_DARK: "The image is too dark; check the lamp, or raise the exposure.",
    Reason.TOO_BRIGHT: "The image is too bright; cover the sensor with the finger, or lower the exposure.",
    Reason.BLURRED: "Too little vein shows; hold the finger still, and check the focus.",
    Reason.MISPLACED: "The finger is misplaced; lay it straight and all the way in.",
    Reason.SUSPENDED: "This person's access is suspended; ask the manager.",
    Reason.NOT_YET_VALID: "This person's access has not begun; ask the manager.",
    Reason.EXPIRED: "This person's access has ended; ask the manager.",
    Reason.CLOCK_UNSET: "The door does not know the date, and this person's access depends on it; set the clock.",
    Reason.NO_ACCESS_GROUP: "This person has no access to this door; ask the manager.",
    Reason.OUTSIDE_SCHEDULE: "This person has no access at this time; ask the manager.",
    Reason.DOOR_UNCONFIGURED: "This person's access depends on the door's name or time zone; configure them.",
    Reason.NOT_AUTHORIZED: "This person has no access here at this time; ask the manager.",
    Reason.NO_CLAIM: "Present your card first, then your finger.",
    Reason.PRESENTATION_ATTACK: "The finger could not be verified as live; lift it and try again, or ask the manager.",
    Reason.PAUSED: "Too many tries have failed; wait a moment, then try again.",
    Reason.FAULT: "The recognizer failed; try again.",
}


@dataclass(frozen=True)
class Decision:
    """The result of an attempt or a presentation. It is truthy only if accepted.

    Attributes:
        reason: `Reason.MATCH`, or the reason for the rejection.
        person: The name of the accepted person. None for every rejection.
        finger: The label of the accepted finger. None for every rejection.
        score: The comparison score of the best candidate, or None if there is none. Higher is more similar.
        person_id: The `Person.id` of the accepted person. None for every rejection.
        denied_person: For the event log: the name of the person whose finger matched, but who was denied access.
        denied_person_id: That person's `Person.id`.
        denied_finger: The label of that finger.
    """

    reason: Reason
    person: str | None = None
    finger: str | None = None
    score: float | None = None
    person_id: int | None = None
    denied_person: str | None = field(default=None, compare=False, repr=False)
    denied_person_id: int | None = field(default=None, compare=False, repr=False)
    denied_finger: str | None = field(default=None, compare=False, repr=False)

    @property
    def accepted(self) -> bool:
        """Whether `reason` is `Reason.MATCH`."""
        return self.reason is Reason.MATCH

    def deny_access(self, reason: Reason) -> "Decision":
        """Return the rejection with `reason` that overrules this acceptance. It keeps the score."""
        return Decision(
            reason,
            score=self.score,
            denied_person=self.person,
            denied_person_id=self.person_id,
            denied_finger=self.finger,
        )

    def __bool__(self) -> bool:
        return self.accepted
