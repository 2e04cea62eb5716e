"""Deletion of expired and excess events, in transactions that are too short to delay a decision."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from fvedge.runtime.gallery.database import Database
from fvedge.runtime.gallery.records import EARLIEST_DATE
from fvedge.runtime.gallery.retention import delete_empty_periods, read_periods, record_clocks

_TIMEOUT_S = 1.0
_BATCH_SIZE = 100
_BATCH_INTERVAL_S = 0.012  # SQLite's busy handler retries 1, 3 and 8 ms after a conflict, which falls in this interval.
_BY_TIME = "FROM events INDEXED BY events_by_time WHERE rowid >= ? AND rowid < ?"
_BY_ROW_ID = "FROM events WHERE rowid >= ? AND rowid < ?"


class _Selection(NamedTuple):
    """The FROM, WHERE and ORDER BY clauses that select events to delete, oldest first, and their parameters."""

    clauses: str
    parameters: tuple[float, ...]


def prune_events(database: Database, retention_s: float, max_event_count: int) -> None:
    """Delete the expired events of a database, then the oldest in excess of `max_event_count`.

    Args:
        database: A database with an `events` table. If it is a file, a second connection does the work.
        retention_s: The age at which an event expires.
        max_event_count: The number of events to keep at most.

    Raises:
        StorageError: The database cannot be written, or was closed by another thread.
    """
    with database.open_second_connection(_TIMEOUT_S) as connection:
        connection.execute("PRAGMA synchronous = NORMAL")  # Sync in the checkpoint, which holds no write lock.
        with connection.transaction(write=True):
            record_clocks(connection)
            delete_empty_periods(connection)
        for selection in _select_expired_events(connection, retention_s):
            _delete_events(database, connection, selection)
        for selection in _select_excess_events(connection, max_event_count):
            _delete_events(database, connection, selection)


def _select_expired_events(connection: Database, retention_s: float) -> Iterator[_Selection]:
    earliest_time = time.mktime(EARLIEST_DATE.timetuple())
    for period in reversed(list(read_periods(connection))):
        # A time before `earliest_time` has a known age only if the period's own clock was unset.
        start_time = earliest_time if period.is_imported or period.boot_time >= earliest_time else -math.inf
        parameters = period.first_row_id, period.end_row_id, start_time, period.current_time - retention_s
        yield _Selection(f"{_BY_TIME} AND time >= ? AND time < ? ORDER BY time", parameters)


def _select_excess_events(connection: Database, max_event_count: int) -> list[_Selection]:
    """Select by bounds, not by counts, so that two concurrent calls do not delete twice as many."""
    selections: list[_Selection] = []
    with connection.transaction():
        excess_count = connection.query_value("SELECT count(*) FROM events") - max_event_count
        for period in reversed(list(read_periods(connection))):
            if excess_count <= 0:
                break
            bounds = period.first_row_id, period.end_row_id
            clauses, key = (_BY_TIME, "time, rowid") if period.is_imported else (_BY_ROW_ID, "rowid")
            query = f"SELECT {key} {clauses} ORDER BY {key} LIMIT 1 OFFSET ?"
            if rows := connection.execute(query, *bounds, excess_count):
                condition = f"({key}) < ({', '.join('?' * len(rows[0]))})"
                return [*selections, _Selection(f"{clauses} AND {condition} ORDER BY {key}", (*bounds, *rows[0]))]
            selections.append(_Selection(f"{clauses} ORDER BY {key}", bounds))
            excess_count -= connection.query_value(f"SELECT count(*) {_BY_ROW_ID}", *bounds)
    return selections


def _delete_events(database: Database, connection: Database, selection: _Selection) -> None:
    query = f"SELECT rowid, CAST(time AS REAL) {selection.clauses} LIMIT {_BATCH_SIZE}"
    while rows := connection.execute(query, *selection.parameters):
        database.check_open()
        row_ids = ",".join(str(row_id) for row_id, _ in rows)
        newest_time = max(timestamp for _, timestamp in rows)  # Excludes a new event that has reused a row id.
        connection.execute(f"DELETE FROM events WHERE rowid IN ({row_ids}) AND +time <= ?", newest_time)
        if not connection.query_value("SELECT changes()"):  # Another process is pruning, or the index is corrupt.
            return
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")  # Otherwise a decision's commit would run it.
        time.sleep(_BATCH_INTERVAL_S)
