"""Writes to the server whatever it lacks. The gallery is the only queue, so a crash cannot lose a change."""

import asyncio
from collections.abc import Collection, Iterable
from enum import IntEnum
from functools import reduce
from itertools import islice

from fvedge.runtime.enrollment import read_frames, read_packed_templates
from fvedge.runtime.gallery import (
    Finger,
    Person,
    Record,
    Store,
    Tombstone,
    encode_record,
    get_record_ids,
    merge_records,
)
from fvedge.service.sync.captures import SharedCaptures
from fvedge.service.sync.server import Bucket, SiteServer
from fvedge.service.sync.site_state import SiteState

_RECORDS_PER_BATCH = 32


class _Priority(IntEnum):
    """The order of publication. Whatever can deny access precedes whatever grants it."""

    TOMBSTONE = 0
    UPDATE = 1
    NEW_PERSON = 2
    ERASURE = 3
    FINGER = 4


class Publisher:
    """Makes each key on the server equal to the merge of its value with the local and the site's records.

    A value only ever grows in the order of the merge, so doors cannot overwrite each other indefinitely.

    Args:
        store: The local gallery.
        site: The site's records.

    Attributes:
        captures_keys: The keys that the captures bucket is believed to have.
    """

    def __init__(self, store: Store, site: SiteState) -> None:
        self._store, self._site = store, site
        self.captures_keys: set[str] = set()
        self._unchecked_ids: set[int] = set()
        self._pending_ids: dict[_Priority, dict[int, None]] = {priority: {} for priority in _Priority}

    @property
    def pending_count(self) -> int:
        """The number of records that the server has not acknowledged, as of the last `check_records`."""
        return sum(map(len, self._pending_ids.values()))

    def enqueue_records(self, record_ids: Iterable[int]) -> None:
        """Schedule records for `check_records`."""
        self._unchecked_ids.update(record_ids)

    def enqueue_received_records(self, record_ids: Collection[int]) -> None:
        """Like `enqueue_records`, assuming that their writer has uploaded or will erase the captures."""
        self.enqueue_records(record_ids)
        for record in filter(None, map(self._site.store.index.find_record, record_ids)):
            self.captures_keys -= self._find_obsolete_captures(record)
            if isinstance(record, Finger):
                self.captures_keys.add(self._site.get_key(record.id))

    def check_records(self) -> None:
        """Determine which of the enqueued records need a write."""
        if not self._unchecked_ids:
            return
        with self._store.read_transaction():
            for record_id in self._unchecked_ids:
                for pending_ids in self._pending_ids.values():
                    pending_ids.pop(record_id, None)
                if (record := self._find_merged_record(record_id)) and (
                    priority := self._get_priority(record)
                ) is not None:
                    self._pending_ids[priority][record.id] = None
        self._unchecked_ids.clear()

    async def refresh_captures_keys(self, server: SiteServer) -> None:
        """List the captures on the server, and enqueue the fingers whose state differs from the believed one."""
        keys = await server.list_keys(Bucket.CAPTURES)
        self.enqueue_records(self._site.find_record_ids(keys ^ self.captures_keys))
        self.captures_keys = keys

    async def publish_next_batch(self, server: SiteServer, *, may_publish_fingers: bool) -> bool:
        """Publish some of the most urgent records, and erase what they supersede.

        Args:
            server: The connection.
            may_publish_fingers: False postpones fingers, which must first be compared with those being imported.

        Returns:
            Whether the server accepted any write.
        """
        self.check_records()
        priority = next((priority for priority in _Priority if self._pending_ids[priority]), None)
        results = []
        if priority is not None and (may_publish_fingers or priority is not _Priority.FINGER):
            record_ids = list(islice(self._pending_ids[priority], _RECORDS_PER_BATCH))
            with self._store.read_transaction():
                records = {record.id: record for record in map(self._find_merged_record, record_ids) if record}
            self.enqueue_records(record_ids)
            results = await asyncio.gather(*(self._publish_record(server, record) for record in records.values()))
            self.check_records()
        if not (self._pending_ids[_Priority.TOMBSTONE] or self._pending_ids[_Priority.UPDATE]):
            revisions = self._site.superseded_revisions[:_RECORDS_PER_BATCH]
            await asyncio.gather(*(server.erase_revision(Bucket.RECORDS, revision) for revision in revisions))
            del self._site.superseded_revisions[:_RECORDS_PER_BATCH]
        return any(results)

    def _find_merged_record(self, record_id: int) -> Record | None:
        indexes = self._store.index, self._site.store.index
        if not (record := indexes[0].find_record(record_id) or indexes[1].find_record(record_id)):
            return None
        versions = (version for index in indexes for version in index.find_versions(record) if version != record)
        return reduce(merge_records, versions, record)

    def _get_priority(self, record: Record) -> _Priority | None:
        if self._lacks_captures(record):
            return _Priority.FINGER
        if not (writes := self._plan_writes(record)):
            return _Priority.ERASURE if self._find_obsolete_captures(record) else None
        if isinstance(record, Tombstone):
            return _Priority.TOMBSTONE
        if isinstance(record, Finger):
            return _Priority.FINGER
        return _Priority.NEW_PERSON if isinstance(record, Person) and not writes[0][1] else _Priority.UPDATE

    def _plan_writes(self, record: Record) -> list[tuple[str, int, Record]]:
        """Return (key, expected revision, new value) for each outdated key among those of the record's ids."""
        stored_records = self._site.stored_records
        if not (keys := [key for key in map(self._site.get_key, get_record_ids(record)) if key in stored_records]):
            return [(self._site.get_key(record.id), 0, record)]
        writes = []
        for key in keys:
            revision, stored_record = stored_records[key]
            if stored_record != record and stored_record != (merged := merge_records(stored_record or record, record)):
                writes.append((key, revision, merged))
        return writes

    def _lacks_captures(self, record: Record) -> bool:
        is_local_finger = isinstance(record, Finger) and record.id in self._store.index.fingers
        return is_local_finger and self._site.get_key(record.id) not in self.captures_keys

    def _find_obsolete_captures(self, record: Record) -> set[str]:
        obsolete_ids = record.alias_ids if isinstance(record, Finger) else get_record_ids(record)
        return self.captures_keys.intersection(map(self._site.get_key, obsolete_ids))

    async def _publish_record(self, server: SiteServer, record: Record) -> bool:
        """Return False if another door wrote a key first. The watcher then delivers that revision."""
        if isinstance(record, Finger) and self._lacks_captures(record):
            await self._upload_captures(server, record)
        if not (writes := self._plan_writes(record)):
            for key in self._find_obsolete_captures(record):
                if entry := await server.read_entry(Bucket.CAPTURES, key):
                    await server.erase_revision(Bucket.CAPTURES, entry.revision)
                self.captures_keys.discard(key)
        for key, expected_revision, value in writes:
            if not (
                revision := await server.update_value(Bucket.RECORDS, key, encode_record(value), expected_revision)
            ):
                return False
            self._site.register_write(key, revision, value)
        return True

    async def _upload_captures(self, server: SiteServer, finger: Finger) -> None:
        store, key = self._store, self._site.get_key(finger.id)
        with store.read_transaction() as index:
            if finger.id not in index.fingers:  # Another process has removed it.
                return
            frames, templates = read_frames(store, finger), read_packed_templates(store, finger)
            value = SharedCaptures(store.template_version, frames, templates).encode_value(server.max_value_bytes)
        await server.update_value(Bucket.CAPTURES, key, value, 0)
        self.captures_keys.add(key)
