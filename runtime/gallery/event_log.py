"""The encrypted log of access events and gallery changes."""

import heapq
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

from fvedge.runtime.errors import CorruptDatabaseError, DatabaseBusyError
from fvedge.runtime.gallery import format1, format2
from fvedge.runtime.gallery.database import Database, create_corruption_error
from fvedge.runtime.gallery.encryption import Cipher
from fvedge.runtime.gallery.event import Event
from fvedge.runtime.gallery.log_file import reopen_log_file
from fvedge.runtime.gallery.names import clean_name, get_name_key
from fvedge.runtime.gallery.pruning import prune_events
from fvedge.runtime.gallery.records import Person, get_record_ids
from fvedge.runtime.gallery.retention import record_clocks, start_imported_period
from fvedge.runtime.utils.progress import track_progress

MAX_EVENTS = 1_000_000  # per table
_MAX_IMPORTED_EVENTS = 2**32
_PAGE_SIZE = 200
_SECONDS_PER_DAY = 86400

_logger = logging.getLogger(__name__)


class EventTable:
    """The `events` table of one database.

    Args:
        database: The database that contains the table.
        cipher: The gallery's cipher.
    """

    def __init__(self, database: Database, cipher: Cipher) -> None:
        self.database = database
        self._cipher = cipher

    def add_event(self, event: Event) -> None:
        """Insert an event, as part of the current transaction if there is one."""
        with self.database.transaction(write=True):
            self.insert_event(event, record_clocks(self.database))

    def import_events(self, events: Iterable[Event]) -> None:
        """Insert the events of another log, given newest first. They age from the time of the newest."""
        with self.database.transaction(write=True):
            row_id = None
            for event in events:
                if row_id is None:  # Descending row ids keep the order of events with equal times.
                    row_id = start_imported_period(self.database, event.time) + _MAX_IMPORTED_EVENTS
                row_id -= 1
                self.insert_event(event, row_id)

    def insert_event(self, event: Event, row_id: int | None = None) -> None:
        """Insert an event without recording the state of the clocks. `row_id` defaults to the next one."""
        associated_data = format1.EVENT_AAD.format(timestamp=float(event.time))
        ciphertext = self._cipher.encrypt(format2.encode_event(event), associated_data)
        person_mac = self._compute_person_mac(event.person)
        statement = "INSERT INTO events (rowid, time, person, sealed) VALUES (?, ?, ?, ?)"
        self.database.execute(statement, row_id, event.time, person_mac, ciphertext)

    def read_events(
        self,
        before: float | None = None,
        person: str | None = None,
        report_corruption: Callable[[str], None] = _logger.warning,
    ) -> Iterator[Event]:
        """Yield events, newest first. The database lock is released between pages.

        Args:
            before: Exclusive upper bound on the event time, in Unix seconds.
            person: Yield only the events of the person with this normalized name.
            report_corruption: Called with a message for each corrupt event, which is skipped.
        """
        condition, parameters = ("person = ? AND", [self._compute_person_mac(person)]) if person else ("", [])
        selection = f"""FROM events WHERE {condition} (time, rowid) < (?, ?)
                        ORDER BY time DESC, rowid DESC LIMIT {_PAGE_SIZE}"""
        cursor = (math.inf if before is None else before, 0)
        try:
            while rows := self._read_page(selection, *parameters, *cursor):
                for timestamp, row_id, ciphertext in rows:
                    if event := self._decrypt_event(timestamp, ciphertext):
                        yield event
                    else:
                        report_corruption(f"Event {row_id} in {self.database.name} is corrupt, and was skipped.")
                if not isinstance(rows[-1][0], float) or rows[-1][:2] >= cursor:
                    raise create_corruption_error(self.database.name)
                cursor = rows[-1][:2]
        except CorruptDatabaseError:
            report_corruption(f"The event index of {self.database.name} is corrupt; older events were skipped.")

    def get_last_row_id(self) -> int:
        """Return the highest row id, or 0 if the table is empty."""
        return int(self.database.query_value("SELECT max(rowid) FROM events") or 0)

    def read_rows_after(self, row_id: int) -> list[tuple[int, Event | None]]:
        """Return the next page of (row id, event) after `row_id`, in row order. A corrupt event is None."""
        rows = self._read_page(f"FROM events WHERE rowid > ? ORDER BY rowid LIMIT {_PAGE_SIZE}", row_id)
        return [(row[1], self._decrypt_event(row[0], row[2])) for row in rows]

    def _read_page(self, selection: str, *parameters: object) -> list[Any]:
        try:
            return self.database.execute(f"SELECT time, rowid, sealed {selection}", *parameters)
        except CorruptDatabaseError:  # Read the keys from the index, so that only the corrupt page's rows are lost.
            keys = self.database.execute(f"SELECT time, rowid {selection}", *parameters)
            return [(timestamp, row_id, self._read_ciphertext(row_id)) for timestamp, row_id in keys]

    def _read_ciphertext(self, row_id: int) -> Any:
        try:
            return self.database.query_value("SELECT sealed FROM events WHERE rowid = ?", row_id)
        except CorruptDatabaseError:
            return None

    def _decrypt_event(self, timestamp: float, ciphertext: bytes) -> Event | None:
        try:
            plaintext = self._cipher.decrypt(ciphertext, format1.EVENT_AAD.format(timestamp=timestamp))
        except CorruptDatabaseError:
            return None
        return format2.decode_event(plaintext)

    def _compute_person_mac(self, person: str | None) -> bytes | None:
        if not person:
            return None
        return self._cipher.compute_mac(format1.PERSON_MAC_INPUT.format(name_key=get_name_key(person)))


class EventLog:
    """A merged view of a gallery's two event tables.

    Args:
        change_events: The table in gallery.db. A change and its event are committed in one transaction.
        access_events: The table in log.db. It is a separate file, so that logging a decision never waits for a long
            write transaction on the gallery.

    Attributes:
        retention_days: The age at which `prune` deletes an event. Unlimited until the application sets it.
    """

    def __init__(self, change_events: EventTable, access_events: EventTable) -> None:
        self.retention_days = math.inf
        self.change_events = change_events
        self.access_events = access_events

    def record(self, event: Event) -> None:
        """Append an event, and return once it is synced to disk. A corrupt or missing log.db is replaced first.

        Args:
            event: The event to append to log.db.

        Raises:
            StorageError: The log cannot be written, for example because the disk is full.
        """
        with self.access_events.database.lock:
            self.follow_moved_file()
            try:
                self.access_events.add_event(event)
            except CorruptDatabaseError:
                self._reopen_file()
                self.access_events.add_event(event)

    def events(
        self,
        limit: int | None = None,
        *,
        before: float | None = None,
        since: float | None = None,
        person: str | Person | None = None,
    ) -> Iterator[Event]:
        """Iterate over the log.

        Args:
            limit: Maximum number of events.
            before: Exclusive upper bound in Unix seconds. For the next page, pass the last event's `time`.
            since: Inclusive lower bound in Unix seconds.
            person: Return only the events with this name or, for a `Person`, that person's under any name.

        Returns:
            The events, newest first. A corrupt event is skipped, with a warning through `logging`.

        Raises:
            InvalidInputError: `person` is not a valid name.
        """
        self.follow_moved_file()
        names: Iterable[str | None]
        if isinstance(person, Person):
            names = self._find_name_keys(person)
        else:
            names = [clean_name(person, allow_invisible=True) if person else None]
        tables = self.change_events, self.access_events
        streams = [table.read_events(before, name) for table in tables for name in names]
        events: Iterable[Event] = heapq.merge(*streams, key=lambda event: event.time, reverse=True)
        if since is not None:
            events = takewhile(lambda event: event.time >= since, events)
        if isinstance(person, Person):  # An event of format 1 has no person id.
            person_ids = {None, *get_record_ids(person)}
            events = (event for event in events if event.person_id in person_ids)
        return islice(events, limit)

    def check(self) -> None:
        """Authenticate every event.

        Raises:
            CorruptDatabaseError: Some events are corrupt. The other events and the gallery remain usable.
        """
        messages: list[str] = []
        self.follow_moved_file()
        for table in (self.change_events, self.access_events):
            for _ in track_progress(table.read_events(report_corruption=messages.append), "Checking", "event"):
                pass
        if messages:
            raise CorruptDatabaseError(f"{messages[0]} Errors in the log: {len(messages)}; the rest remains usable.")

    def prune(self) -> None:
        """Delete the events older than `retention_days`, and the oldest in excess of `MAX_EVENTS` in each table.

        A change of the wall clock does not age an event. The call can take minutes, and does not block other threads.
        A database that another writer keeps locked, such as during an import, is left for the next call.

        Raises:
            StorageError: The log cannot be written, or was closed by another thread.
        """
        self.follow_moved_file()
        for table in (self.access_events, self.change_events):
            with suppress(DatabaseBusyError):
                prune_events(table.database, self.retention_days * _SECONDS_PER_DAY, MAX_EVENTS)

    def _find_name_keys(self, person: Person) -> list[str]:
        """Return the keys of a person's current name, and of the earlier names in the log."""
        name_keys = [get_name_key(person.name)]
        for name_key in name_keys:  # The list grows during the loop.
            for event in self.change_events.read_events(person=name_key):
                is_renaming = event.detail == "name" and event.person_id in get_record_ids(person)
                if is_renaming and event.old_value and get_name_key(event.old_value) not in name_keys:
                    name_keys.append(get_name_key(event.old_value))
        return name_keys

    def follow_moved_file(self) -> None:
        """Reopen log.db if another process has replaced it."""
        with self.access_events.database.lock:
            if self.access_events.database.is_moved():
                self._reopen_file()

    def _reopen_file(self) -> None:
        database = self.access_events.database
        database.check_open()
        self.change_events.database.check_not_moved()
        if database.path and (loss_event := reopen_log_file(database, database.path)):
            self.access_events.add_event(loss_event)
