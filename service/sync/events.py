"""The site's event log: each device appends its own events, and any device reads them all."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from fvedge.runtime.gallery import Event, EventLog, decode_event, encode_event, pack_blobs, unpack_blobs
from fvedge.runtime.utils.files import write_atomically
from fvedge.service.sync.importer import SYNC_ACTOR
from fvedge.service.sync.server import Bucket, SiteServer

CURSOR_FILE_NAME = "sync.cursor"

_MAX_CLOCK_SKEW_S = 86400  # between a door and the server


class EventForwarder:
    """Sends new log events to the server. An event may be sent twice, after a crash.

    Args:
        home: Data directory, in which the row ids of the last events sent are stored.
        log: The local log.
        device_id: The sender's id.
        door_name: The sender's name.
    """

    def __init__(self, home: Path, log: EventLog, device_id: str, door_name: str) -> None:
        self._path, self._log = home / CURSOR_FILE_NAME, log
        self._device_id, self._door_name = device_id, door_name
        self._tables = log.change_events, log.access_events
        self._row_ids = [0, 0]
        with suppress(OSError, ValueError, TypeError):  # Without the file, the whole log is sent again.
            change_row_id, access_row_id = map(int, json.loads(self._path.read_bytes()))
            self._row_ids = [change_row_id, access_row_id]
        self._saved_row_ids = list(self._row_ids)

    def skip_existing_events(self) -> None:
        """Start at the end of the log."""
        self._row_ids = [table.get_last_row_id() for table in self._tables]
        self.save_cursor()

    async def forward_next_events(self, server: SiteServer) -> bool:
        """Send one page of each table, and return whether there was any."""
        self._log.follow_moved_file()
        has_rows = False
        for table_index, table in enumerate(self._tables):
            if table.get_last_row_id() < self._row_ids[table_index]:  # The file was replaced.
                self._row_ids[table_index] = 0
            if not (rows := table.read_rows_after(self._row_ids[table_index])):
                continue
            # The door at which a change was made reports it, with the actor.
            events = [(row_id, event) for row_id, event in rows if event and not _is_imported_change(event)]
            if events:
                await self._send_events(server, events)
            self._row_ids[table_index], has_rows = rows[-1][0], True
        return has_rows

    def save_cursor(self) -> None:
        """Store the position in the log, if it has changed."""
        if self._row_ids != self._saved_row_ids:
            with suppress(OSError):  # A full disk must not stop removals from being published.
                write_atomically(self._path, json.dumps(self._row_ids).encode(), 0o600)
                self._saved_row_ids = list(self._row_ids)

    async def _send_events(self, server: SiteServer, events: list[tuple[int, Event]]) -> None:
        header = json.dumps([self._door_name, [row_id for row_id, _ in events]]).encode()
        value = pack_blobs([header, *(encode_event(event) for _, event in events)])
        if len(value) <= server.max_value_bytes:
            await server.put_value(Bucket.EVENTS, self._device_id, value)
        elif len(events) > 1:
            await self._send_events(server, events[: len(events) // 2])
            await self._send_events(server, events[len(events) // 2 :])


async def read_site_events(server: SiteServer, since: float | None) -> list[Event]:
    """Read the events of all doors.

    Args:
        server: The connection.
        since: Inclusive lower bound in Unix seconds, or None.

    Returns:
        The events, newest first. `reader` is the door's name, followed by "/" and the reader's name if there is one.
    """
    start_time = datetime.fromtimestamp(since - _MAX_CLOCK_SKEW_S, timezone.utc) if since else None
    events = {}
    async for entry in server.read_history(Bucket.EVENTS, start_time):
        if not entry.value:
            continue
        header, *encoded_events = unpack_blobs(entry.value)
        door_name, row_ids = json.loads(header)
        for row_id, event in zip(row_ids, map(decode_event, encoded_events), strict=True):
            if event.time >= (since or 0):
                reader = f"{door_name}/{event.reader}" if event.reader else door_name
                events[event.time, row_id, entry.key] = replace(event, reader=reader)
    return [events[key] for key in sorted(events, reverse=True)]


def _is_imported_change(event: Event) -> bool:
    return event.actor == SYNC_ACTOR and event.event != "conflict"
