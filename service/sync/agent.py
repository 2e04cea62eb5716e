"""The sync loop: receive, import, publish, and report."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from fvedge.runtime.errors import FvedgeError, SyncError
from fvedge.runtime.gallery import GalleryStorage, Record
from fvedge.service.config import SyncConfig
from fvedge.service.sync.events import EventForwarder
from fvedge.service.sync.importer import Importer
from fvedge.service.sync.publisher import Publisher
from fvedge.service.sync.server import Bucket, Entry, SiteServer, connect_to_site
from fvedge.service.sync.site_key import Membership
from fvedge.service.sync.site_state import SiteState
from fvedge.service.sync.status import (
    MIN_HEARTBEAT_INTERVAL_S,
    Heartbeat,
    SyncStatus,
    compare_heartbeats,
    get_heartbeat_interval_s,
)

POLL_INTERVAL_S = 0.05  # for changes that other processes commit to the gallery

_REPORT_INTERVAL_S = 1.0
_MIN_RECONNECT_DELAY_S, _MAX_RECONNECT_DELAY_S = 0.1, 3.0
_STALL_TIMEOUT_S = 10.0
_MIN_RESYNC_INTERVAL_S = 60.0


class SyncAgent:
    """Keeps one gallery and the site's records equal. It runs on one event loop, and blocks it during a merge.

    Args:
        home: Data directory.
        gallery: The gallery in `home`. Other processes may change it at any time.
        config: The `[sync]` section.
        membership: This device's membership.
        door_name: This device's name in the status and in the events.

    Attributes:
        site: The site's records.
        events: Sends the log.
    """

    def __init__(
        self, home: Path, gallery: GalleryStorage, config: SyncConfig, membership: Membership, door_name: str
    ) -> None:
        self._store, self._config, self._membership, self._door_name = gallery.store, config, membership, door_name
        self.site = SiteState(membership.create_cipher())
        self.events = EventForwarder(home, gallery.log, membership.device_id, door_name)
        self._importer = Importer(self._store, self.site)
        self._publisher = Publisher(self._store, self.site)
        self._scanned_records: dict[int, Record] = {}
        self._scanned_revision = -1
        self._record_entries: deque[Entry] = deque()
        self._heartbeat_entries: deque[Entry] = deque()
        self._heartbeats: dict[str, Heartbeat] = {}
        self._digest, self._digest_time = "", 0.0
        self._is_connected = False
        self._error: str | None = None

    @asynccontextmanager
    async def connect_to_server(self) -> AsyncIterator[SiteServer]:
        """Connect, and load all records into `site`. The gallery is unchanged. Raises `SyncError`."""
        async with connect_to_site(self._config, self._membership) as server:
            self._record_entries = await server.watch_bucket(Bucket.RECORDS)
            self.site.forget_server()
            self.receive_records(is_snapshot=True)
            await self._publisher.refresh_captures_keys(server)
            self._publisher.enqueue_records([*self._scanned_records, *self.site.store.index.records])
            self._heartbeat_entries, self._heartbeats = await server.watch_bucket(Bucket.DOORS), {}
            self._is_connected = True
            try:
                yield server
            finally:
                self._is_connected = False

    def receive_records(self, *, is_snapshot: bool = False) -> None:
        """Apply the entries that the watcher has delivered to `site`, and schedule their import."""
        if self._record_entries:
            revisions = self.site.receive_entries(_drain_queue(self._record_entries), is_snapshot=is_snapshot)
            self._importer.enqueue_records(revisions)
            self._publisher.enqueue_received_records(revisions)

    async def synchronize_once(self, server: SiteServer, report_progress: Callable[[int], None] | None = None) -> None:
        """Import and publish until nothing is pending.

        Args:
            server: The result of `connect_to_server`.
            report_progress: Called with the number of remaining records.

        Raises:
            SyncError: The server fails, or stops delivering.
        """
        deadline = time.monotonic() + _STALL_TIMEOUT_S
        while True:
            has_progressed = await self._run_step(server) | await self.events.forward_next_events(server)
            if report_progress:
                report_progress(self._importer.backlog_count + self._publisher.pending_count)
            if has_progressed:
                deadline = time.monotonic() + _STALL_TIMEOUT_S
            elif self._is_settled():
                return self.events.save_cursor()
            elif time.monotonic() > deadline:
                raise _create_stall_error()
            else:
                await _wait_for_update(server)

    async def run_forever(self, report_status: Callable[[SyncStatus], None]) -> None:
        """Synchronize until the task is canceled, reconnecting after every failure.

        Args:
            report_status: Called about once per second.
        """
        self._importer.load_templates()  # The first removal must not wait for that.
        delay_s = _MIN_RECONNECT_DELAY_S
        while True:
            start_time = time.monotonic()
            try:
                async with self.connect_to_server() as server:
                    await server.answer_digest_requests(lambda: self.site.digest if self._is_settled() else None)
                    await self._run_connected(server, report_status)
            except FvedgeError as error:
                self._error = str(error)
            with suppress(FvedgeError):
                self.detect_local_changes()
                self._publisher.check_records()
            report_status(self.get_status())
            if time.monotonic() - start_time > _STALL_TIMEOUT_S:
                delay_s = _MIN_RECONNECT_DELAY_S
            await asyncio.sleep(random.uniform(delay_s / 2, delay_s))
            delay_s = min(2 * delay_s, _MAX_RECONNECT_DELAY_S)

    def get_status(self) -> SyncStatus:
        """Return the state of this device, and that of the other doors as of their latest heartbeats."""
        for device_id, _, value in _drain_queue(self._heartbeat_entries):
            previous = self._heartbeats.pop(device_id, None)
            if value:
                heartbeat = Heartbeat.decode_value(value)
                is_replayed = previous and heartbeat.time < previous.time <= time.time()
                self._heartbeats[device_id] = previous if previous and is_replayed else heartbeat
        return SyncStatus(
            self._is_connected,
            self._error,
            self._publisher.pending_count,
            self._importer.backlog_count,
            self._importer.failed_count,
            len(self.site.rejected_keys),
            compare_heartbeats(self._create_heartbeat(), self._heartbeats),
        )

    def close(self) -> None:
        """Release the model and the replica. The caller closes the gallery."""
        with closing(self.site.store.database):
            self._importer.close()

    async def _run_connected(self, server: SiteServer, report_status: Callable[[SyncStatus], None]) -> None:
        """Return in order to read the bucket again, if another door has received different records."""
        start_time = time.monotonic()
        report_time = heartbeat_time = check_time = -math.inf
        expected_revision, previous_heartbeat = 0, None
        while True:
            has_progressed = await self._run_step(server)
            if (now := time.monotonic()) > report_time + _REPORT_INTERVAL_S:
                has_more_events = await self.events.forward_next_events(server)
                heartbeat, interval_s = self._create_heartbeat(), get_heartbeat_interval_s(len(self._heartbeats))
                summary = heartbeat.digest, heartbeat.pending_count
                if now > heartbeat_time + interval_s / (1 if summary == previous_heartbeat else 5):
                    await server.put_value(Bucket.DOORS, self._membership.device_id, heartbeat.encode_value())
                    heartbeat_time, previous_heartbeat = now, summary
                self._error = None
                report_status(status := self.get_status())
                if now > start_time + _MIN_RESYNC_INTERVAL_S and any(door.is_diverged for door in status.doors):
                    return
                report_time = now - (_REPORT_INTERVAL_S - POLL_INTERVAL_S if has_more_events else 0)
            if now > check_time + MIN_HEARTBEAT_INTERVAL_S:
                expected_revision, check_time = await self._check_server(server, expected_revision), time.monotonic()
                self.events.save_cursor()
            if not has_progressed:
                await _wait_for_update(server)

    async def _check_server(self, server: SiteServer, expected_revision: int) -> int:
        """Detect a stalled watcher or a loss of data, and return the revision that the next check expects."""
        latest_revision, _ = await server.read_state(Bucket.RECORDS)
        if latest_revision < self.site.revision:
            raise SyncError("The sync server has lost records; the doors will write them again.")
        if self.site.revision < expected_revision and not self._record_entries:
            raise _create_stall_error()
        if (await server.read_state(Bucket.CAPTURES))[1] != len(self._publisher.captures_keys):
            await self._publisher.refresh_captures_keys(server)
        return latest_revision

    async def _run_step(self, server: SiteServer) -> bool:
        """Import one batch and publish one, and return whether there was any."""
        server.check_connection()
        server.update_received.clear()
        self.receive_records()
        has_backlog = self._importer.backlog_count > 0
        await self._importer.import_next_batch(server)
        self.detect_local_changes()
        has_published = await self._publisher.publish_next_batch(
            server, may_publish_fingers=not self._importer.has_finger_backlog
        )
        await asyncio.sleep(0)
        return has_backlog or has_published

    def detect_local_changes(self) -> bool:
        """Enqueue the records that have changed since the previous call, and return whether there are any."""
        if self._store.is_current(self._scanned_revision):
            return False
        with self._store.read_transaction() as index:
            previous_records, records = self._scanned_records, dict(index.records)
            self._scanned_records, self._scanned_revision = records, self._store.revision
        changed_ids = [key for key, record in records.items() if previous_records.get(key) is not record]
        changed_ids += previous_records.keys() - records.keys()  # A restore deletes records, which are imported again.
        self._publisher.enqueue_records(changed_ids)
        self._importer.enqueue_records(dict.fromkeys(changed_ids, 0))
        return bool(changed_ids)

    def _is_settled(self) -> bool:
        """Return whether `site` includes every local record, and the gallery every importable one."""
        site = self.site
        return self._store.is_current(self._scanned_revision) and not (
            self._publisher.pending_count
            or self._importer.backlog_count
            or site.own_revisions
            or site.held_records
            or site.superseded_revisions
            or self._record_entries
        )

    def _create_heartbeat(self) -> Heartbeat:
        if self._digest != self.site.digest:
            self._digest, self._digest_time = self.site.digest, time.monotonic()
        pending_count = self._publisher.pending_count + self._importer.backlog_count + self._importer.failed_count
        digest_age_s = time.monotonic() - self._digest_time
        return Heartbeat(self._door_name, time.time(), self.site.revision, pending_count, self._digest, digest_age_s)


def _drain_queue(entries: deque[Entry]) -> Iterator[Entry]:
    while entries:
        yield entries.popleft()


async def _wait_for_update(server: SiteServer) -> None:
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(server.update_received.wait(), POLL_INTERVAL_S)


def _create_stall_error() -> SyncError:
    return SyncError("The sync server has stopped delivering records; check the server.")
