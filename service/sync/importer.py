"""Imports the site's records into the local gallery, through `merge_gallery`."""

import asyncio
import heapq
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fvedge.runtime.enrollment import TemplateCache, load_stored_model, merge_gallery
from fvedge.runtime.gallery import (
    Finger,
    ImportReport,
    Person,
    Record,
    RecordIndex,
    RecordMerger,
    Store,
    Tombstone,
    acting_as,
    changes,
    get_record_ids,
    merge_records,
)
from fvedge.runtime.utils.locks import ProcessBoundLock
from fvedge.service.sync.captures import SharedCaptures
from fvedge.service.sync.server import Bucket, SiteServer
from fvedge.service.sync.site_state import SiteState

SYNC_ACTOR = "sync"

# One batch is the longest that a removal waits. Extraction for another model takes most of that time.
_FINGERS_PER_BATCH = 32
_FINGERS_PER_EXTRACTION_BATCH = 4
_MIN_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 1.0, 600.0
_DUPLICATE_MESSAGE = "suspended, because another door enrolled the same finger for {}; remove one, then resume."


class Importer:
    """Imports removals and attributes at once, and new fingers in batches.

    Args:
        store: The local gallery.
        site: The site's records.
    """

    def __init__(self, store: Store, site: SiteState) -> None:
        self._store, self._site = store, site
        self._cache: TemplateCache | None = None
        self._merger = RecordMerger(store, SYNC_ACTOR)
        self._unchecked: dict[int, int] = {}  # revisions by record id
        self._backlog: dict[int, int] = {}  # the same, for the fingers whose captures are needed
        self._retry_times: dict[int, float] = {}  # by finger id
        self._retry_delays_s: dict[int, float] = {}
        self._batch_size = _FINGERS_PER_EXTRACTION_BATCH

    @property
    def backlog_count(self) -> int:
        """The number of records that remain to be imported, except those in `failed_count`."""
        return len(self._unchecked) + len(self._backlog)

    @property
    def has_finger_backlog(self) -> bool:
        """Whether any finger waits for its captures to be fetched."""
        return bool(self._backlog)

    @property
    def failed_count(self) -> int:
        """The number of fingers that could not be imported, and that will be retried."""
        return len(self._retry_times)

    def load_templates(self) -> TemplateCache:
        """Return the gallery's model and templates, which are loaded by the first call."""
        if self._cache is None:
            self._cache = TemplateCache(
                self._store, ProcessBoundLock(), load_stored_model(self._store), "cpu", None, False
            )
        return self._cache

    def close(self) -> None:
        """Release the model."""
        if self._cache:
            self._cache.extractor.close()

    def enqueue_records(self, revisions: Mapping[int, int]) -> None:
        """Schedule the import of records, given as revisions by record id."""
        self._unchecked.update(revisions)

    async def import_next_batch(self, server: SiteServer) -> None:
        """Import every pending record that needs no captures or, if there is none, the next fingers."""
        for finger_id in [key for key, retry_time in self._retry_times.items() if retry_time <= time.monotonic()]:
            del self._retry_times[finger_id]
            self._unchecked[finger_id] = 0
        if records := self._unchecked and self._select_records_without_captures():
            self._merge_records(records, {})
        self._unchecked.clear()
        if self._backlog and not records:
            await self._import_next_fingers(server)
        self._site.release_held_records(min(self._backlog.values(), default=math.inf))

    def _select_records_without_captures(self) -> list[Record]:
        """Sort the unchecked records into those to import now, those for the backlog, and those already imported."""
        site_index, records = self._site.store.index, []
        with self._store.read_transaction() as index:
            for record_id, revision in self._unchecked.items():
                if not (record := site_index.find_record(record_id)):
                    continue
                for known_id in get_record_ids(record):
                    self._retry_times.pop(known_id, None)
                versions = index.find_versions(record)
                if len(versions) == 1 and (versions[0] == record or merge_records(versions[0], record) == versions[0]):
                    continue
                if isinstance(record, Finger) and self._merger.needs_captures(record):
                    self._backlog[record.id] = revision
                elif versions or not site_index.get_fingers(record.id):  # A new person is imported with a finger.
                    records.append(record)
                else:
                    self._backlog.update((finger.id, revision) for finger in site_index.get_fingers(record.id))
        return records

    async def _import_next_fingers(self, server: SiteServer) -> None:
        site = self._site
        next_ids = heapq.nsmallest(self._batch_size, self._backlog, key=self._backlog.__getitem__)
        if site.held_records:
            next_ids = [key for key in next_ids if self._backlog[key] < site.held_records[0][0]]
        fingers = [site.store.index.fingers[key] for key in next_ids if key in site.store.index.fingers]
        entries = await asyncio.gather(*(server.read_entry(Bucket.CAPTURES, site.get_key(item.id)) for item in fingers))
        captures = {
            finger.id: SharedCaptures.decode_value(entry.value)
            for finger, entry in zip(fingers, entries, strict=True)
            if entry and entry.value
        }
        for entry in entries:
            if entry and not entry.value:  # It is not authentic. A door that has the finger will upload it again.
                await server.erase_revision(Bucket.CAPTURES, entry.revision)
        has_own_version = all(item.version == self._store.template_version for item in captures.values())
        self._batch_size = _FINGERS_PER_BATCH if has_own_version else _FINGERS_PER_EXTRACTION_BATCH
        owners = filter(None, (site.store.index.find_record(finger.person_id) for finger in fingers))
        report = self._merge_records([*owners, *(finger for finger in fingers if finger.id in captures)], captures)
        self._suspend_duplicates(report)
        with self._store.read_transaction():
            for finger in fingers:
                if self._merger.needs_captures(finger):
                    self._schedule_retry(finger.id)
        for finger_id in next_ids:
            del self._backlog[finger_id]

    def _merge_records(self, records: Iterable[Record], captures: Mapping[int, SharedCaptures]) -> ImportReport:
        """Call `merge_gallery`, with the captures in the site's replica for the duration of the call."""
        source, selection = self._site.store, self._create_selection(records)
        with source.write_transaction():
            source.template_version = version = self._store.template_version
            for finger_id in selection.fingers:
                captures_version, frames, templates = captures.get(finger_id, (version, [], []))
                source.write_captures(finger_id, frames, templates if captures_version == version else [])
        try:
            with acting_as(SYNC_ACTOR):
                return merge_gallery(self.load_templates(), source, selection, SYNC_ACTOR)
        finally:
            with source.write_transaction():
                for finger_id in captures.keys() & selection.fingers.keys():
                    source.write_captures(finger_id, [], [])

    def _create_selection(self, records: Iterable[Record]) -> RecordIndex:
        """Index `records` and the owners of the fingers. Keys are independent, so an owner may be missing."""
        selection = RecordIndex()
        for record in records:
            owner = self._site.store.index.find_record(record.person_id) if isinstance(record, Finger) else None
            if isinstance(record, Finger) and isinstance(owner, Person):
                selected_records: list[Record] = [owner, replace(record, person_id=owner.id)]
            elif isinstance(record, Finger):
                selected_records = [merge_records(record, Tombstone(record.id))] if owner else []
            else:
                selected_records = [record]
            for selected_record in selected_records:
                if not selection.find_record(selected_record.id):
                    selection.add_record(selected_record)
        return selection

    def _suspend_duplicates(self, report: ImportReport) -> None:
        """An import skips such a finger, but all doors must converge: the retry adds it, so deny both owners."""
        store = self._store
        for finger, local_finger in report.duplicates:
            if finger.id in self._retry_delays_s:
                continue
            with acting_as(SYNC_ACTOR), store.write_transaction() as index:
                for own_finger, other_finger in ((finger, local_finger), (local_finger, finger)):
                    if isinstance(owner := index.find_record(own_finger.person_id), Person):
                        changes.update_person(store, owner, {"suspended": True}, SYNC_ACTOR)
                        self._merger.report_conflict(owner, _DUPLICATE_MESSAGE.format(other_finger.person))

    def _schedule_retry(self, finger_id: int) -> None:
        delay_s = min(2 * self._retry_delays_s.get(finger_id, _MIN_RETRY_DELAY_S / 2), _MAX_RETRY_DELAY_S)
        self._retry_delays_s[finger_id], self._retry_times[finger_id] = delay_s, time.monotonic() + delay_s
