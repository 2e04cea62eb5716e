"""The age of logged events, measured independently of changes to the wall clock.

The `clock_periods` table divides a database's events into row id ranges, each logged during one boot with one setting
of the wall clock. The monotonic clock then gives the time that has passed since each period.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from fvedge.runtime.gallery.database import Database

MAX_DOWNTIME_S = 4 * 86400  # A longer interval between two boots is treated as a clock jump.
_CLOCK_TOLERANCE_S = 5.0
_MAX_ROW_ID = 2**63 - 1
_SCHEMA = """CREATE TABLE IF NOT EXISTS clock_periods (id INTEGER PRIMARY KEY, first_row_id INTEGER,
             is_imported INTEGER, boot_id TEXT, boot_time REAL, uptime_s REAL)"""
# The conversions keep a corrupt row from blocking the log.
_PERIODS_QUERY = """SELECT id, coalesce(first_row_id + 0, 0), is_imported, boot_id, coalesce(boot_time + 0, 0),
                    coalesce(uptime_s + 0, 0) FROM clock_periods ORDER BY id DESC"""


@dataclass(frozen=True)
class ClockReading:
    """Both clocks at one instant.

    Attributes:
        boot_id: Identifies the boot.
        boot_time: The wall clock minus the monotonic clock. It changes when the wall clock is set.
        uptime_s: The monotonic clock.
    """

    boot_id: str
    boot_time: float
    uptime_s: float

    @property
    def wall_time(self) -> float:
        """Unix time in seconds."""
        return self.boot_time + self.uptime_s

    def is_same_boot(self, earlier: "ClockReading") -> bool:
        """Return whether the monotonic clock has run continuously since `earlier`."""
        return self.boot_id == earlier.boot_id and self.uptime_s >= earlier.uptime_s


@dataclass(frozen=True)
class ClockPeriod:
    """The events that were logged with one setting of the wall clock.

    Attributes:
        first_row_id: Inclusive lower bound of the events' row ids.
        end_row_id: Exclusive upper bound.
        is_imported: The events come from a backup or from format 1, so their row ids may be in any order.
        boot_time: The `ClockReading.boot_time` of the period.
        current_time: A lower bound of the present time, on the period's wall clock.
    """

    first_row_id: int
    end_row_id: int
    is_imported: bool
    boot_time: float
    current_time: float


def read_clocks() -> ClockReading:
    """Return the present state of both clocks."""
    uptime_s = time.monotonic()
    return ClockReading(_read_boot_id(), time.time() - uptime_s, uptime_s)


def record_clocks(database: Database) -> int:
    """Extend the current period, or start one after a reboot or a clock jump. Call it in a write transaction.

    Args:
        database: A database with an `events` table.

    Returns:
        The row id for the next event.
    """
    row_id, reading = _get_next_row_id(database), read_clocks()
    if rows := database.execute(f"{_PERIODS_QUERY} LIMIT 1"):
        (period_id, _, is_imported), previous = rows[0][:3], ClockReading(*rows[0][3:])
        is_clock_unchanged = abs(reading.boot_time - previous.boot_time) < _CLOCK_TOLERANCE_S
        if reading.is_same_boot(previous) and is_clock_unchanged and not is_imported:
            if reading.uptime_s - previous.uptime_s > _CLOCK_TOLERANCE_S:
                database.execute("UPDATE clock_periods SET uptime_s = ? WHERE id = ?", reading.uptime_s, period_id)
            return row_id
    elif (newest_time := database.query_value("SELECT max(time) FROM events")) is not None:
        _insert_imported_period(database, 0, newest_time)
    _insert_period(database, row_id, reading)
    return row_id


def start_imported_period(database: Database, newest_time: float) -> int:
    """Start a period for events from another log. Call it in a write transaction.

    Args:
        database: A database with an `events` table.
        newest_time: The time of the newest of these events, from which the age of the others is measured.

    Returns:
        The row id for the first event.
    """
    row_id = record_clocks(database)
    _insert_imported_period(database, row_id, newest_time)
    return row_id


def read_periods(database: Database) -> Iterator[ClockPeriod]:
    """Yield the periods, newest first, as of the last `record_clocks`.

    Only the wall clock measures the downtime between two boots, so a jump can pass for downtime. The longest downtime
    is therefore not counted, and backward jumps are subtracted.

    Args:
        database: A database on which `record_clocks` has been called.
    """
    rows = database.execute(_PERIODS_QUERY)
    later, end_row_id = ClockReading(*rows[0][3:]), _MAX_ROW_ID
    running_time_s = downtime_s = longest_downtime_s = 0.0
    for _, first_row_id, is_imported, *values in rows:
        reading = ClockReading(*values)
        is_same_boot = later.is_same_boot(reading)
        measured_s = later.uptime_s - (reading.uptime_s if is_same_boot else 0)
        unmeasured_s = later.wall_time - reading.wall_time - measured_s
        running_time_s += measured_s
        if -MAX_DOWNTIME_S <= unmeasured_s <= (0 if is_same_boot else MAX_DOWNTIME_S):
            downtime_s += unmeasured_s
            longest_downtime_s = max(longest_downtime_s, unmeasured_s)
        elapsed_s = running_time_s + max(downtime_s - longest_downtime_s, 0)
        current_time = reading.wall_time + elapsed_s
        yield ClockPeriod(first_row_id, end_row_id, bool(is_imported), reading.boot_time, current_time)
        later, end_row_id = reading, first_row_id


def delete_empty_periods(database: Database) -> None:
    """Delete the periods that precede the first event."""
    database.execute(
        """DELETE FROM clock_periods WHERE id < (SELECT max(id) FROM clock_periods
           WHERE first_row_id <= coalesce((SELECT min(rowid) FROM events), ?))""",
        math.inf,
    )


def _get_next_row_id(database: Database) -> int:
    """SQLite would reuse the row ids of deleted events, which belong to earlier periods."""
    database.execute(_SCHEMA)
    query = """SELECT max(coalesce((SELECT max(rowid) FROM events), 0) + 1,
                          coalesce((SELECT first_row_id FROM clock_periods ORDER BY id DESC LIMIT 1), 0))"""
    return int(database.query_value(query))


def _insert_imported_period(database: Database, first_row_id: int, newest_time: float) -> None:
    """Insert a period that ends now, at `newest_time` unless that is in the future."""
    reading = read_clocks()
    boot_time = min(newest_time, reading.wall_time) - reading.uptime_s
    _insert_period(database, first_row_id, ClockReading(reading.boot_id, boot_time, reading.uptime_s), is_imported=True)


def _insert_period(database: Database, first_row_id: int, reading: ClockReading, *, is_imported: bool = False) -> None:
    database.execute(
        "INSERT INTO clock_periods VALUES (NULL, ?, ?, ?, ?, ?)", first_row_id, is_imported, *astuple(reading)
    )


@cache
def _read_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
