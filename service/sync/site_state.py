"""An in-memory replica of the records on the server."""

from collections import deque
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from fvedge.runtime.extraction import PREPROCESSING_VERSION
from fvedge.runtime.gallery import Record, decode_record, encode_record, get_record_ids, merge_records, open_in_memory
from fvedge.service.sync.server import Entry
from fvedge.service.sync.site_key import SiteCipher


class StoredRecord(NamedTuple):
    """The value of a key at one revision. `record` is None if the value is not authentic."""

    revision: int
    record: Record | None


class SiteState:
    """What the server has now, and the merge of everything that it has delivered.

    The merge never moves back, so a server that replays or loses a record changes only `stored_records`, from which
    the publisher repairs it.

    Args:
        cipher: The site's cipher.

    Attributes:
        store: The merged records, as a gallery from which `merge_gallery` imports. Only this thread uses it.
        stored_records: The latest revision of each key.
        rejected_keys: The keys whose latest revision is not authentic.
        superseded_revisions: Earlier revisions that this device is to erase.
        revision: The latest revision that the watcher has delivered.
        own_revisions: The writes of this device that the watcher has not yet delivered.
        held_records: Those that it has delivered, and that are not yet in `store`. Some merge rules apply only to a
            record that the source lacks, so each waits until all earlier revisions have been imported.
    """

    def __init__(self, cipher: SiteCipher) -> None:
        self.store, log_database = open_in_memory(b"", PREPROCESSING_VERSION)
        log_database.close()
        self.stored_records: dict[str, StoredRecord] = {}
        self.rejected_keys: set[str] = set()
        self.superseded_revisions: list[int] = []
        self.revision = 0
        self.own_revisions: set[int] = set()
        self.held_records: deque[tuple[int, Record]] = deque()
        self._cipher = cipher
        self._digest = 0
        self._keys: dict[int, str] = {}
        self._record_ids: dict[str, int] = {}

    @property
    def digest(self) -> str:
        """A keyed hash of the merged records, which is equal on all devices that have received the same ones."""
        return f"{self._digest:032x}"

    def get_key(self, record_id: int) -> str:
        """Return the server's key for a record id."""
        if not (key := self._keys.get(record_id)):
            key = self._keys[record_id] = self._cipher.derive_key(record_id)
            self._record_ids[key] = record_id
        return key

    def find_record_ids(self, keys: Iterable[str]) -> list[int]:
        """Invert `get_key`, omitting the keys that it has never returned."""
        return [self._record_ids[key] for key in keys if key in self._record_ids]

    def forget_server(self) -> None:
        """Prepare for a new watcher. The server may have lost data since the previous one."""
        self.stored_records.clear()
        self.rejected_keys.clear()
        self.superseded_revisions.clear()
        self.own_revisions.clear()
        self.held_records.clear()
        self.revision = 0

    def receive_entries(self, entries: Iterable[Entry], *, is_snapshot: bool = False) -> dict[int, int]:
        """Apply the entries of the watcher.

        Args:
            entries: In the order of their revisions.
            is_snapshot: Whether they were stored before the watcher started. Each writer erases the revision that it
                supersedes, so one that remains in a snapshot has been abandoned.

        Returns:
            The revision of each record id that another device has written.
        """
        revisions = {}
        with self.store.write_transaction():
            for key, revision, value in entries:
                record = decode_record(value) if value else None
                self.revision = max(self.revision, revision)
                if (previous := self.stored_records.get(key)) is None or previous.revision < revision:
                    self.stored_records[key] = StoredRecord(revision, record)
                    (self.rejected_keys.discard if record else self.rejected_keys.add)(key)
                    if previous and is_snapshot:
                        self.superseded_revisions.append(previous.revision)
                if record and revision in self.own_revisions:
                    self.own_revisions.remove(revision)
                    self.held_records.append((revision, record))
                elif record:
                    self._add_record(record)
                    revisions[record.id] = revision
                else:
                    revisions.update(dict.fromkeys(self.find_record_ids([key]), revision))
        return revisions

    def register_write(self, key: str, revision: int, record: Record) -> None:
        """Account for a write of this device that the server has acknowledged."""
        if previous := self.stored_records.get(key):
            self.superseded_revisions.append(previous.revision)
        self.stored_records[key] = StoredRecord(revision, record)
        self.rejected_keys.discard(key)
        self.own_revisions.add(revision)

    def release_held_records(self, end_revision: float) -> None:
        """Add the held records that precede `end_revision` to `store`."""
        if self.held_records:
            with self.store.write_transaction():
                while self.held_records and self.held_records[0][0] < end_revision:
                    self._add_record(self.held_records.popleft()[1])

    def _add_record(self, record: Record) -> None:
        versions = self.store.index.find_versions(record)
        if versions == [merged := reduce(merge_records, versions, record)]:
            return
        for changed_record in (*versions, merged):
            self._digest ^= self._cipher.hash_record(encode_record(changed_record))
        for record_id in get_record_ids(merged):
            self.get_key(record_id)
        self.store.put_record(merged)
