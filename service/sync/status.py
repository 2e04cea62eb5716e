"""The heartbeats of the doors, and the status that is derived from them."""

import json
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

MIN_HEARTBEAT_INTERVAL_S = 5.0
_MAX_HEARTBEATS_PER_S = 10  # of all doors together; each door receives all of them
_MISSED_HEARTBEAT_COUNT = 4  # after which a door is offline


@dataclass(frozen=True)
class Heartbeat:
    """A door's report of its own state. The field names are part of the stored format.

    Attributes:
        name: The door's name.
        time: Unix time on the door's clock.
        revision: The latest revision that it has received.
        pending_count: The records that it has yet to publish or import.
        digest: The digest of the records that it has received.
        digest_age_s: The time since that digest last changed.
    """

    name: str
    time: float
    revision: int
    pending_count: int
    digest: str
    digest_age_s: float

    def encode_value(self) -> bytes:
        """Serialize the heartbeat as JSON."""
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode_value(cls, value: bytes) -> "Heartbeat":
        """Parse the output of `encode_value`."""
        return cls(**json.loads(value))


@dataclass(frozen=True)
class DoorStatus:
    """The state of one door of the site.

    Attributes:
        id: The door's device id.
        name: The door's name.
        last_contact: Unix time of its latest heartbeat, on its own clock.
        is_online: Whether that heartbeat is recent.
        lag: The number of record changes that it had yet to receive, import or publish.
        is_diverged: Whether it is online and its records have differed from this device's for several heartbeats.
    """

    id: str
    name: str
    last_contact: float
    is_online: bool
    lag: int
    is_diverged: bool


@dataclass(frozen=True)
class SyncStatus:
    """The state of the sync of this device.

    Attributes:
        is_connected: Whether it is connected to a server.
        error: Why it is not, with the corrective action.
        pending_count: The local changes that the server has not acknowledged.
        backlog_count: The site's records that remain to be imported.
        failed_count: The site's fingers that could not be imported.
        rejected_count: The records on the server that fail authentication.
        doors: All doors, including this one, by name.
    """

    is_connected: bool = False
    error: str | None = None
    pending_count: int = 0
    backlog_count: int = 0
    failed_count: int = 0
    rejected_count: int = 0
    doors: list[DoorStatus] = field(default_factory=list)

    def encode_line(self) -> str:
        """Serialize the status as one line of JSON."""
        return json.dumps(asdict(self))

    @classmethod
    def decode_line(cls, line: str | bytes) -> "SyncStatus":
        """Parse the output of `encode_line`."""
        values = json.loads(line)
        return cls(**values | {"doors": [DoorStatus(**door) for door in values["doors"]]})

    def get_warnings(self) -> list[str]:
        """Return a message for each condition that needs an operator."""
        warnings = [f"Changes at other doors do not reach this one. {self.error}"] if self.error else []
        if self.failed_count:
            warnings.append(
                f"{self.failed_count} fingers of the site are unavailable at this door; "
                "use the model that enrolled them, or enroll them again at a door that keeps images."
            )
        if self.rejected_count:
            warnings.append(f"{self.rejected_count} records on the sync server are not authentic; check the server.")
        if self.is_connected and (names := _join_names(door for door in self.doors if not door.is_online)):
            warnings.append(f"No recent contact with {names}; check the network and clocks, or `fvedge sync forget`.")
        if self.is_connected and (names := _join_names(door for door in self.doors if door.is_diverged)):
            warnings.append(f"The sync server has delivered different records to {names}; check the server.")
        return warnings


def get_heartbeat_interval_s(door_count: int) -> float:
    """Return the time between two heartbeats of one door."""
    return max(MIN_HEARTBEAT_INTERVAL_S, door_count / _MAX_HEARTBEATS_PER_S)


def compare_heartbeats(own: Heartbeat, heartbeats: dict[str, Heartbeat]) -> list[DoorStatus]:
    """Derive the status of each door.

    Args:
        own: The current state of this device.
        heartbeats: The latest heartbeat of each door, by device id.

    Returns:
        The doors by name, except an offline one that an online one of the same name has replaced.
    """
    timeout_s, doors = _MISSED_HEARTBEAT_COUNT * get_heartbeat_interval_s(len(heartbeats)), []
    for device_id, other in heartbeats.items():
        is_online, is_equal = abs(time.time() - other.time) < timeout_s, other.digest == own.digest
        lag = other.pending_count + (0 if is_equal else max(own.revision - other.revision, 0))
        is_diverged = is_online and not is_equal and min(own.digest_age_s, other.digest_age_s) > timeout_s
        doors.append(DoorStatus(device_id, other.name, other.time, is_online, lag, is_diverged))
    online_names = {door.name for door in doors if door.is_online}
    current_doors = (door for door in doors if door.is_online or door.name not in online_names)
    return sorted(current_doors, key=lambda door: (door.name, door.id))


def _join_names(doors: Iterable[DoorStatus]) -> str:
    names = [door.name for door in doors]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
