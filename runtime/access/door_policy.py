"""The access decision for a recognized person at one door."""

import time
from datetime import datetime, timezone
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from fvedge.runtime.access.groups import AccessGroup, read_groups
from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.gallery import EARLIEST_DATE, Person, RecordIndex, clean_name, get_label_key

# Of the results of a person's groups, the first in this order applies. None grants access.
_PRECEDENCE = (None, Reason.DOOR_UNCONFIGURED, Reason.CLOCK_UNSET, Reason.OUTSIDE_SCHEDULE)


class DoorPolicy:
    """Applies suspensions, validity dates and access groups at one door.

    Args:
        name: The door's name in access groups, ignoring case. With None, only groups for all doors grant access.
        time_zone: An IANA time zone, such as "Europe/Berlin". With None, only groups for all times grant access, and
            validity dates are in the system's time zone.

    Attributes:
        name: The normalized name, or None.
        time_zone: The `ZoneInfo`, or None.

    Raises:
        InvalidInputError: `name` is malformed.
        ConfigurationError: `time_zone` is not in the time zone database.
    """

    def __init__(self, name: str | None = None, time_zone: str | None = None) -> None:
        self.name = None if name is None else clean_name(name, "A door name")
        try:
            self.time_zone = None if time_zone is None else ZoneInfo(time_zone)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError) as error:
            raise ConfigurationError(
                f"time_zone must be an IANA name such as 'Europe/Berlin', got {time_zone!r}; correct it, or install "
                "the time zone database (tzdata)."
            ) from error

    def get_denial_reason(self, person: Person, index: RecordIndex) -> Reason | None:
        """Decide whether a person has access at the current time.

        Args:
            person: The current record.
            index: The gallery's records, which include the groups.

        Returns:
            The reason for the denial, or None if access is allowed.
        """
        if denial_reason := person.get_denial_reason(self.time_zone):
            return denial_reason
        if (groups := read_groups(index)) is None:
            return None
        results = {self._apply_group(group) for group in groups.values() if group.has_member(person)}
        return next((result for result in _PRECEDENCE if result in results), Reason.NO_ACCESS_GROUP)

    def list_problems(self, index: RecordIndex) -> list[str]:
        """Return a message for each fault that keeps the groups of `index` from granting access. It needs no lock."""
        if (groups := read_groups(index)) is None:
            return []
        local_groups = [group for group in groups.values() if self._includes_door(group)]
        has_schedule = any(group.schedule for group in local_groups)
        problems = []
        if self.name is None and any(group.doors for group in groups.values()):
            problems.append("The door has no name, so groups for specific doors admit nobody; set door.name.")
        elif not local_groups:
            problems.append("No access group includes this door, so everybody is denied; define one.")
        if has_schedule and self.time_zone is None:
            problems.append("The door has no time zone, so groups with a schedule admit nobody; set door.time_zone.")
        if has_schedule and self._get_local_time().date() < EARLIEST_DATE:
            problems.append("The system clock is not set, so groups with a schedule admit nobody; set the clock.")
        if review_count := sum(group.needs_review for group in groups.values()):
            problems.append(
                f"Access groups with a conflicting or unreadable definition ({review_count}) admit nobody; "
                "define them again."
            )
        return problems

    def _apply_group(self, group: AccessGroup) -> Reason | None:
        if not self._includes_door(group):
            return Reason.DOOR_UNCONFIGURED if group.doors and self.name is None else Reason.NO_ACCESS_GROUP
        if group.schedule is None:
            return None
        if self.time_zone is None:
            return Reason.DOOR_UNCONFIGURED
        if (local_time := self._get_local_time()).date() < EARLIEST_DATE:
            return Reason.CLOCK_UNSET
        is_scheduled = any(time_range.contains_time(local_time) for time_range in group.schedule)
        return None if is_scheduled else Reason.OUTSIDE_SCHEDULE

    def _includes_door(self, group: AccessGroup) -> bool:
        if group.doors is None:
            return True
        return self.name is not None and get_label_key(self.name) in map(get_label_key, group.doors)

    def _get_local_time(self) -> datetime:
        return datetime.fromtimestamp(time.time(), self.time_zone or timezone.utc)
