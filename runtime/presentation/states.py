"""The states and the transition table of `Watch`."""

from enum import Enum, auto


class WatchState(Enum):
    """The state of a `Watch`.

    Attributes:
        IDLE: No finger is on the sensor.
        IDENTIFYING: A finger is on the sensor, and its decision is pending.
        ENROLLING: The presentation is reserved for a guided enrollment. It is never identified, even if that ends.
        AWAITING_REMOVAL: The presentation is complete, aborted or a repetition, and the finger is still on the sensor.
        FALSE_DETECTION: The detector reports a finger, but the frames show no veins or a different scene.
    """

    IDLE = auto()
    IDENTIFYING = auto()
    ENROLLING = auto()
    AWAITING_REMOVAL = auto()
    FALSE_DETECTION = auto()


class Trigger(Enum):
    """An input that causes a state transition."""

    FINGER_DETECTED = auto()
    FINGER_REMOVED = auto()
    VEINS_DETECTED = auto()
    VEINS_LOST = auto()
    DECISION_MADE = auto()
    ENROLLMENT_STARTED = auto()
    CAPTURE_STORED = auto()
    CAMERA_LOST = auto()
    REPETITION_DETECTED = auto()


TRANSITIONS: dict[WatchState, dict[Trigger, WatchState]] = {
    WatchState.IDLE: {
        Trigger.FINGER_DETECTED: WatchState.IDENTIFYING,
    },
    WatchState.IDENTIFYING: {
        Trigger.DECISION_MADE: WatchState.AWAITING_REMOVAL,
        Trigger.ENROLLMENT_STARTED: WatchState.ENROLLING,
        Trigger.CAMERA_LOST: WatchState.AWAITING_REMOVAL,
        Trigger.REPETITION_DETECTED: WatchState.AWAITING_REMOVAL,
        Trigger.FINGER_REMOVED: WatchState.IDLE,
        Trigger.VEINS_LOST: WatchState.FALSE_DETECTION,
    },
    WatchState.ENROLLING: {
        Trigger.CAPTURE_STORED: WatchState.AWAITING_REMOVAL,
        Trigger.CAMERA_LOST: WatchState.AWAITING_REMOVAL,
        Trigger.REPETITION_DETECTED: WatchState.AWAITING_REMOVAL,
        Trigger.FINGER_REMOVED: WatchState.IDLE,
        Trigger.VEINS_LOST: WatchState.FALSE_DETECTION,
    },
    WatchState.AWAITING_REMOVAL: {
        Trigger.FINGER_REMOVED: WatchState.IDLE,
        Trigger.VEINS_LOST: WatchState.FALSE_DETECTION,
    },
    WatchState.FALSE_DETECTION: {
        Trigger.FINGER_REMOVED: WatchState.IDLE,
        Trigger.VEINS_DETECTED: WatchState.IDENTIFYING,
    },
}
