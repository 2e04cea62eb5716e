"""Weekly schedules, in wall-clock time."""

import re
from dataclasses import dataclass
from datetime import datetime

from fvedge.runtime.errors import InvalidInputError

_DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_WEEKDAYS = {spelling.lower(): index for index, name in enumerate(_DAY_NAMES) for spelling in (name, name[:3])}
_MINUTES_PER_DAY = 24 * 60
_MINUTES_PER_WEEK = 7 * _MINUTES_PER_DAY
_MAX_TEXT_LENGTH = 200
_TIME_PATTERN = r"((?:[01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)"
_RANGE_PATTERN = re.compile(rf"([a-z]+(?:[-,][a-z]+)*)?(?:(?:^| ){_TIME_PATTERN}-{_TIME_PATTERN})?")


@dataclass(frozen=True)
class TimeRange:
    """An interval that recurs on some days of the week.

    Attributes:
        weekdays: The days on which it starts, sorted. Monday is 0.
        start_minute: Minutes after midnight, inclusive.
        end_minute: Minutes after midnight, exclusive. If it is less than `start_minute`, it is on the next day.
    """

    weekdays: tuple[int, ...]
    start_minute: int
    end_minute: int

    def contains_time(self, local_time: datetime) -> bool:
        """Return whether the weekday and the wall-clock time of `local_time` are within the interval."""
        minute = local_time.weekday() * _MINUTES_PER_DAY + local_time.hour * 60 + local_time.minute
        duration = (self.end_minute - self.start_minute) % _MINUTES_PER_DAY or _MINUTES_PER_DAY
        start_minutes = (weekday * _MINUTES_PER_DAY + self.start_minute for weekday in self.weekdays)
        return any((minute - start_minute) % _MINUTES_PER_WEEK < duration for start_minute in start_minutes)

    def __str__(self) -> str:
        first_days = [day for day in self.weekdays if day - 1 not in self.weekdays]
        last_days = [day for day in self.weekdays if day + 1 not in self.weekdays]
        days = ",".join(
            "-".join(_DAY_NAMES[day][:3] for day in sorted(set(span)))
            for span in zip(first_days, last_days, strict=True)
        )
        times = (f"{minute // 60:02}:{minute % 60:02}" for minute in (self.start_minute, self.end_minute))
        return f"{days} {'-'.join(times)}"


def parse_time_range(text: str) -> TimeRange:
    """Parse days, times or both, such as "Mon-Fri 08:00-18:00", "Sat,Sun" or "22:00-06:00".

    Args:
        text: The range. Omitted days mean every day, and omitted times the entire day.

    Returns:
        The range. Its `str` is the canonical text.

    Raises:
        InvalidInputError: `text` is malformed, or its start and end are equal.
    """
    normalized_text = re.sub(r" ?([-,]) ?", r"\1", " ".join(text.lower().replace("\u2013", "-").split()))
    match = _RANGE_PATTERN.fullmatch(normalized_text) if 0 < len(normalized_text) <= _MAX_TEXT_LENGTH else None
    spans = [span.split("-") for span in ((match and match[1]) or "mon-sun").split(",")]
    if not match or any(len(span) > 2 or not _WEEKDAYS.keys() >= set(span) for span in spans):
        raise InvalidInputError(
            f"A time range must have the form 'Mon-Fri 08:00-18:00', got {text[:_MAX_TEXT_LENGTH]!r}; correct it."
        )
    weekdays: set[int] = set()
    for span in spans:
        first_day, last_day = _WEEKDAYS[span[0]], _WEEKDAYS[span[-1]]
        weekdays.update((first_day + offset) % 7 for offset in range((last_day - first_day) % 7 + 1))
    start_minute, end_minute = _parse_minute(match[2] or "00:00"), _parse_minute(match[3] or "24:00")
    if start_minute in (end_minute, _MINUTES_PER_DAY):
        raise InvalidInputError(
            f"A time range must start before 24:00 and end at another time, got {text!r}; "
            "write 00:00-24:00 for an entire day."
        )
    return TimeRange(tuple(sorted(weekdays)), start_minute, end_minute or _MINUTES_PER_DAY)


def _parse_minute(text: str) -> int:
    hour, minute = text.split(":")
    return 60 * int(hour) + int(minute)
