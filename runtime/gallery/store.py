"""Transactional access to the encrypted rows of gallery.db.

Each ciphertext is bound to its row, so a modified or moved row fails authentication. The header contains a keyed
checksum of the record row ids, which also detects a deleted or replayed record.
"""

import copy
import hashlib
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from fvedge.runtime.errors import DatabaseBusyError, DecryptionError, StorageError
from fvedge.runtime.gallery import format1, format2
from fvedge.runtime.gallery.cache_table import CacheTable
from fvedge.runtime.gallery.database import Database, create_corruption_error
from fvedge.runtime.gallery.encryption import Cipher
from fvedge.runtime.gallery.event_log import EventTable
from fvedge.runtime.gallery.history import generate_id
from fvedge.runtime.gallery.migration import convert_records
from fvedge.runtime.gallery.record_directory import SITE_RECORDS_KEY, RecordDirectory
from fvedge.runtime.gallery.record_index import RecordIndex
from fvedge.runtime.gallery.records import Finger, Record, TemplateVersion, Tombstone
from fvedge.runtime.utils.progress import track_progress

_SALT_BYTES = 16
_JOURNAL_LENGTH = 128
MAX_DIRECTORY_LAG = _JOURNAL_LENGTH  # rows inserted or deleted since the record directory was stored


class Store:
    """Reads and writes a gallery's rows. Call the row methods inside `read_transaction` or `write_transaction`.

    Args:
        database: The open gallery database.
        secret: The gallery key.

    Attributes:
        index: The decrypted records. Valid inside a transaction.
        template_version: The version of the active templates.
        keep_images: Whether enrollment frames are stored.
        change_events: The log of gallery changes.
        revision: A counter that increases whenever `index` or `template_version` may have changed.

    Raises:
        DecryptionError: `secret` is not this gallery's key.
        CorruptDatabaseError: The header is missing or malformed.
    """

    def __init__(self, database: Database, secret: bytes) -> None:
        database.check_format(format2.FORMAT_VERSION)
        rows = database.execute("SELECT salt, key_check FROM header")
        if len(rows) != 1 or not isinstance(rows[0][0], bytes):
            raise create_corruption_error(database.name)
        salt, key_check = rows[0]
        self.database = database
        self.cipher = Cipher(secret, salt, database.name)
        if self.cipher.compute_mac(format1.KEY_CHECK_MAC_INPUT) != key_check:
            raise DecryptionError(f"The key does not decrypt {database.name}; pass the key that it was created with.")
        self.change_events = EventTable(database, self.cipher)
        self.template_version = TemplateVersion("", 0)
        self.keep_images = True
        self.revision = 0
        self._is_writing = False
        self._in_transaction = False
        self._is_modified = False
        self._needs_wal_truncation = False
        self._uses_directory = False
        self._changed_row_count = 0  # in the last synchronization
        self._data_version: int | None = None
        self._row_ids: dict[int, int]  # by record id
        self._record_ids: dict[int, int]  # by row id
        self._journal: deque[int]
        self._invalidate_cache()

    @classmethod
    def create(cls, database: Database, secret: bytes, model_data: bytes, preprocessing_version: int) -> "Store":
        """Initialize an empty gallery.

        Args:
            database: A new database with `GALLERY_SCHEMA`.
            secret: The gallery key.
            model_data: Contents of the gallery's model.onnx.
            preprocessing_version: The preprocessing version of its templates.

        Returns:
            The store of the new gallery.
        """
        salt = os.urandom(_SALT_BYTES)
        key_check = Cipher(secret, salt, database.name).compute_mac(format1.KEY_CHECK_MAC_INPUT)
        database.execute("INSERT INTO header VALUES (?, ?, ?)", salt, key_check, b"")
        store = cls(database, secret)
        with database.transaction(write=True):
            store.write_model(model_data, preprocessing_version)
            store._write_header()
        return store

    @property
    def cache(self) -> CacheTable:
        """The table of derived values."""
        return CacheTable(self.database, self.cipher)

    def open_index(self, preload: bool) -> None:
        """Load and authenticate every record if `preload`. Otherwise use the record directory, and keep it recent."""
        self._uses_directory = not preload
        with self.read_transaction():
            pass
        if not preload and self._changed_row_count > MAX_DIRECTORY_LAG:
            self.update_cache(self._write_directory)

    def update_cache(self, write_values: Callable[[], None]) -> bool:
        """Call `write_values` in a write transaction of its own, and return whether that was possible without waiting.

        A cache is optional, so a busy, full or read-only database is not an error.
        """
        with self.database.lock, suppress(StorageError):
            if not self._in_transaction:
                with self.database.disable_busy_timeout(), self._open_transaction(write=True):
                    write_values()
                return True
        return False

    @contextmanager
    def open_second_connection(self) -> Iterator["Store"]:
        """Yield a store with its own lock, whose long transaction does not block recognition on this one.

        An in-memory store yields itself, and so does one on which this thread has a transaction.
        """
        with self.database.lock:
            store = self if self._in_transaction or self.database.path is None else copy.copy(self)
        if store is self:
            yield self
            return
        with self.database.open_second_connection() as database:
            store.database, store.change_events = database, EventTable(database, self.cipher)
            store._invalidate_cache()
            yield store

    def is_current(self, revision: int) -> bool:
        """Return whether no process has changed the gallery since `revision`. It takes microseconds."""
        with self.database.lock:
            return revision == self.revision and self.database.get_data_version() == self._data_version

    @contextmanager
    def lock_index(self) -> Iterator[RecordIndex]:
        """Yield the index as of the last transaction, with the database lock held. It normally executes no SQL."""
        with self.database.lock:
            if self._data_version is not None:
                yield self.index
            else:
                with self.read_transaction() as index:
                    yield index

    @contextmanager
    def read_transaction(self) -> Iterator[RecordIndex]:
        """Hold the database lock, and yield the index of a current snapshot. It may be nested in any transaction.

        Raises:
            CorruptDatabaseError: A record or the header fails its integrity check.
        """
        with self.database.lock:
            if self._in_transaction:
                yield self.index
                return
            with self._open_transaction(write=False):
                yield self.index

    @contextmanager
    def write_transaction(self, outer_lock: AbstractContextManager[object] | None = None) -> Iterator[RecordIndex]:
        """Run the block as one durable transaction, then erase the rows that it deleted from the write-ahead log.

        Within another write transaction of the same thread, it joins that one.

        Args:
            outer_lock: A lock that precedes the database lock in the lock order. It is held for the transaction, but
                not while waiting for other processes before and after it.

        Yields:
            The current index.

        Raises:
            DatabaseBusyError: Another process blocked the transaction, or the erasure after the commit.
            StorageError: The transaction failed and was rolled back.
        """
        with self.database.lock:
            if self._is_writing:  # Only the thread that holds the lock can observe this.
                yield self.index
                return
        self.database.wait_for_writers()
        with outer_lock or nullcontext(), self.database.lock:
            self._is_modified = self._needs_wal_truncation = False
            try:
                with self._open_transaction(write=True):
                    yield self.index
                    if self._is_modified:
                        self._write_header()
            except BaseException:
                if self._is_modified:
                    self._invalidate_cache()
                raise
            finally:
                self.revision += self._is_modified
            needs_wal_truncation = self._needs_wal_truncation
        if needs_wal_truncation and not self.database.truncate_wal():
            raise DatabaseBusyError(
                "The change is committed, but a read transaction in another process keeps the deleted data on disk; "
                "run `fvedge gallery check` when that has finished."
            )

    def migrate_records(self) -> None:
        """Rewrite a format 1 gallery in format 2, in one transaction. Frames, templates and events stay as they are."""
        if self.database.check_format(format2.FORMAT_VERSION) == format2.FORMAT_VERSION:
            return
        with self.write_transaction() as index:
            self._is_modified = True
            self.database.execute("DELETE FROM records")
            self.database.execute(f"PRAGMA user_version = {format2.FORMAT_VERSION}")
            self._row_ids, self._record_ids, self._checksum = {}, {}, 0
            for record in track_progress(index.records.values(), "Migrating", "record"):
                self._insert_row(record)

    def put_record(self, record: Record) -> None:
        """Store a record in place of all that share an id with it. Follow a new finger with `write_captures`."""
        versions = self.index.find_versions(record)
        if versions == [record]:
            return
        self._is_modified = True
        self.revision += 1
        for version in versions:
            if isinstance(record, Tombstone) or (isinstance(record, Finger) and version.id != record.id):
                self.delete_record(version)
            else:
                self._delete_row(version.id)
        self._insert_row(record)
        self.index.add_record(record)

    def delete_record(self, record: Record) -> None:
        """Erase a record, including a finger's frames and templates. It leaves no tombstone."""
        self._is_modified = self._needs_wal_truncation = True
        self._delete_row(record.id)
        if isinstance(record, Finger):
            self.database.execute("DELETE FROM frames WHERE finger = ?", record.id)
            self.database.execute("DELETE FROM templates WHERE finger = ?", record.id)
            self.cache.delete_finger(record.id)

    def write_captures(self, finger_id: int, frames: Sequence[bytes], templates: Sequence[bytes]) -> None:
        """Store a finger's serialized templates of the active version and, if `keep_images`, its JPEG frames.

        The cache must have no value of the finger: it is new, or this transaction has called `write_model`.
        """
        self._write_frames(finger_id, frames if self.keep_images else ())
        self._write_template_row(finger_id, self.template_version, templates)

    def set_keep_images(self, keep_images: bool) -> None:
        """Change `keep_images`. False erases all stored frames."""
        self._is_modified = self._needs_wal_truncation = True
        self.keep_images = keep_images
        for finger_id in () if keep_images else self.index.fingers:
            self._write_frames(finger_id, ())

    def read_frames(self, finger_id: int) -> list[bytes]:
        """Return a finger's enrollment frames as JPEGs."""
        ciphertext = self.database.query_value("SELECT sealed FROM frames WHERE finger = ?", finger_id)
        return format1.unpack_blobs(self.cipher.decrypt(ciphertext, format1.FRAMES_AAD.format(finger_id=finger_id)))

    def read_templates(self, finger_id: int, version: TemplateVersion | None = None) -> list[bytes]:
        """Return a finger's serialized templates of `version`, by default the active one."""
        version_key = format1.encode_template_version(version or self.template_version)
        query = "SELECT sealed FROM templates WHERE finger = ? AND recipe = ?"
        ciphertext = self.database.query_value(query, finger_id, version_key)
        associated_data = format1.TEMPLATES_AAD.format(finger_id=finger_id, version=version_key)
        return format1.unpack_blobs(self.cipher.decrypt(ciphertext, associated_data))

    def write_templates(self, finger_id: int, version: TemplateVersion, templates: Sequence[bytes]) -> None:
        """Insert or replace a finger's serialized templates of `version`."""
        self._write_template_row(finger_id, version, templates)
        if version == self.template_version:
            self.cache.delete_finger(finger_id)

    def find_fingers_without_templates(self, version: TemplateVersion) -> list[int]:
        """Return the ids of the fingers that have no template row of `version`."""
        version_key = format1.encode_template_version(version)
        rows = self.database.execute("SELECT finger FROM templates WHERE recipe = ?", version_key)
        return list(self.index.fingers.keys() - {finger_id for (finger_id,) in rows})

    def find_fingers_with_templates(self, finger_ids: Iterable[int]) -> list[int]:
        """Return those of `finger_ids` that have a template row, without loading their records."""
        query = f"SELECT finger FROM templates WHERE finger IN ({','.join(map(str, finger_ids))})"
        return [finger_id for (finger_id,) in self.database.execute(query)]

    def delete_inactive_templates(self, max_row_count: int) -> bool:
        """Delete up to `max_row_count` template rows of inactive versions, and return whether there were any."""
        version_key = format1.encode_template_version(self.template_version)
        query = "DELETE FROM templates WHERE rowid IN (SELECT rowid FROM templates WHERE recipe != ? LIMIT ?)"
        self.database.execute(query, version_key, max_row_count)
        return bool(self.database.query_value("SELECT changes()"))

    def read_model(self) -> bytes:
        """Return the contents of the gallery's model.onnx."""
        associated_data = format1.MODEL_AAD.format(model_digest=self.template_version.model_digest)
        return self.cipher.decrypt(self.database.query_value("SELECT sealed FROM model"), associated_data)

    def write_model(self, model_data: bytes, preprocessing_version: int) -> None:
        """Replace the gallery's model, and activate the corresponding template version."""
        self._is_modified = True
        model_digest = hashlib.sha256(model_data).hexdigest()
        self.template_version = TemplateVersion(model_digest, preprocessing_version)
        ciphertext = self.cipher.encrypt(model_data, format1.MODEL_AAD.format(model_digest=model_digest))
        self.cache.delete_all_values()
        self.database.execute("DELETE FROM model")
        self.database.execute("INSERT INTO model VALUES (?)", ciphertext)

    @contextmanager
    def _open_transaction(self, *, write: bool) -> Iterator[None]:
        with self.database.transaction(write=write):
            self._in_transaction, self._is_writing = True, write
            try:
                self._synchronize_index()
                yield
            finally:
                self._in_transaction = self._is_writing = False

    def _synchronize_index(self) -> None:
        """Apply the commits of other connections to `index` and `template_version`."""
        data_version = self.database.get_data_version()
        if data_version == self._data_version:
            return
        self.revision += 1
        try:
            ciphertext = self.database.query_value("SELECT sealed FROM header")
            header = format2.decode_header(self.cipher.decrypt(ciphertext, format1.HEADER_AAD))
            self.template_version, self.keep_images = header.template_version, header.keep_images
            if self._uses_directory and not self._checksum and (directory := RecordDirectory.read_from(self.cache)):
                self.index, self._checksum = RecordIndex(directory, self._load_pending_records), directory.checksum
            if self._checksum != header.checksum:
                if header.format_version == format1.FORMAT_VERSION:
                    self._load_format1_records()
                else:
                    self._load_changed_records(self._find_changed_row_ids(header))
            if self._checksum != header.checksum:
                raise create_corruption_error(self.database.name)
            self._load_pending_records(SITE_RECORDS_KEY)
            self._journal = deque(header.journal, _JOURNAL_LENGTH)
        except BaseException:
            self._invalidate_cache()
            raise
        self._data_version = data_version

    def _find_changed_row_ids(self, header: format2.Header) -> set[int]:
        """Return the rows inserted or deleted since the last load. A scan would delay a decision."""
        if not self._checksum:
            return set()
        checksum, row_ids = header.checksum, set[int]()
        for row_id in reversed(header.journal):
            checksum ^= self._compute_row_mac(row_id)
            row_ids ^= {row_id}
            if checksum == self._checksum:
                return row_ids
        pending_row_ids = self.index.directory.find_pending_row_ids() if self.index.directory else set()
        stored_row_ids = {row_id for (row_id,) in self.database.execute("SELECT id FROM records")}
        return (self._record_ids.keys() | pending_row_ids) ^ stored_row_ids

    def _load_changed_records(self, row_ids: set[int]) -> None:
        """Load all rows into an empty index, or else `row_ids`. Rows are immutable, and an update inserts a new one."""
        rows = self._read_rows(self._unregister_deleted_rows(row_ids) if self._checksum else None)
        self._changed_row_count = max(len(row_ids), len(rows))
        for row_id, plaintext in self._decrypt_rows(rows):
            self._toggle_checksum(row_id)
            record = format2.decode_record(plaintext)
            if self.index.find_versions(record):  # a replayed row
                raise create_corruption_error(self.database.name)
            self._register_row(row_id, record)

    def _unregister_deleted_rows(self, changed_row_ids: set[int]) -> set[int]:
        """Unregister the changed rows that were known, and return the others, which are new."""
        loaded_row_ids = {row_id for row_id in changed_row_ids if row_id in self._record_ids}
        for row_id in loaded_row_ids:
            self._unregister_row(self._record_ids[row_id])
        if not (directory := self.index.directory):
            return changed_row_ids - loaded_row_ids
        pending_row_ids = directory.take_rows(changed_row_ids)
        self.index.changed_finger_ids.update(directory.get_finger_ids(pending_row_ids))
        for row_id in pending_row_ids:
            self._toggle_checksum(row_id)
        return changed_row_ids - loaded_row_ids - pending_row_ids

    def _load_pending_records(self, key: int | None) -> None:
        """Load the pending rows that have `key` in the record directory, or with None all of them."""
        with self.read_transaction() as index:
            if not (directory := index.directory):
                return
            row_ids = directory.take_rows(directory.find_pending_row_ids(key))
            if key is None:
                index.directory = None
            try:
                rows = self._read_rows(None if key is None else row_ids)
                rows = [row for row in rows if row[0] not in self._record_ids]
                if {row_id for row_id, _ in rows} != row_ids:  # a deleted or replayed row
                    raise create_corruption_error(self.database.name)
                for row_id, plaintext in self._decrypt_rows(rows):
                    self._register_row(row_id, format2.decode_record(plaintext))
            except BaseException:
                self._invalidate_cache()
                raise

    def _write_directory(self) -> None:
        records = {row_id: self.index.get_loaded_record(record_id) for row_id, record_id in self._record_ids.items()}
        directory = self.index.directory or RecordDirectory.create_empty()
        directory.create_updated(self._checksum, records).write_to(self.cache)

    def _load_format1_records(self) -> None:
        """Convert the records in memory, which is all that a read-only backup needs."""
        self._invalidate_cache()
        rows = self._read_rows(None)
        for row_id, _ in rows:
            self._toggle_checksum(row_id)
        try:
            records = convert_records(plaintext for _, plaintext in self._decrypt_rows(rows))
        except KeyError:  # The row of a finger's owner is missing.
            raise create_corruption_error(self.database.name) from None
        for record in records:
            self.index.add_record(record)

    def _read_rows(self, row_ids: Collection[int] | None) -> list[tuple[int, bytes]]:
        condition = "" if row_ids is None else f" WHERE id IN ({','.join(map(str, row_ids))})"
        return self.database.execute(f"SELECT id, sealed FROM records{condition}")

    def _register_row(self, row_id: int, record: Record) -> None:
        self.index.add_record(record)
        self._row_ids[record.id], self._record_ids[row_id] = row_id, record.id

    def _decrypt_rows(self, rows: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        for row_id, ciphertext in track_progress(rows, "Opening", "record"):
            yield row_id, self.cipher.decrypt(ciphertext, format1.RECORD_AAD.format(row_id=row_id))

    def _insert_row(self, record: Record) -> None:
        row_id = generate_id()
        ciphertext = self.cipher.encrypt(format2.encode_record(record), format1.RECORD_AAD.format(row_id=row_id))
        self.database.execute("INSERT INTO records VALUES (?, ?)", row_id, ciphertext)
        self._row_ids[record.id], self._record_ids[row_id] = row_id, record.id
        self._toggle_checksum(row_id)

    def _delete_row(self, record_id: int) -> None:
        self.database.execute("DELETE FROM records WHERE id = ?", self._row_ids[record_id])
        self._unregister_row(record_id)

    def _unregister_row(self, record_id: int) -> None:
        row_id = self._row_ids.pop(record_id)
        del self._record_ids[row_id]
        self.index.remove_record(record_id)
        self._toggle_checksum(row_id)

    def _write_frames(self, finger_id: int, frames: Sequence[bytes]) -> None:
        ciphertext = self.cipher.encrypt(format1.pack_blobs(frames), format1.FRAMES_AAD.format(finger_id=finger_id))
        self.database.execute("INSERT OR REPLACE INTO frames VALUES (?, ?)", finger_id, ciphertext)

    def _write_template_row(self, finger_id: int, version: TemplateVersion, templates: Sequence[bytes]) -> None:
        version_key = format1.encode_template_version(version)
        associated_data = format1.TEMPLATES_AAD.format(finger_id=finger_id, version=version_key)
        ciphertext = self.cipher.encrypt(format1.pack_blobs(templates), associated_data)
        self.database.execute("INSERT OR REPLACE INTO templates VALUES (?, ?, ?)", finger_id, version_key, ciphertext)

    def _write_header(self) -> None:
        header = format2.encode_header(
            format2.Header(self.template_version, self._checksum, self.keep_images, journal=tuple(self._journal))
        )
        self.database.execute("UPDATE header SET sealed = ?", self.cipher.encrypt(header, format1.HEADER_AAD))

    def _toggle_checksum(self, row_id: int) -> None:
        """Add a row id to the XOR checksum, or remove it."""
        self._checksum ^= self._compute_row_mac(row_id)
        self._journal.append(row_id)

    def _compute_row_mac(self, row_id: int) -> int:
        return int.from_bytes(self.cipher.compute_mac(format1.CHECKSUM_MAC_INPUT.format(row_id=row_id)), "little")

    def _invalidate_cache(self) -> None:
        self.index = RecordIndex()
        self._row_ids, self._record_ids = {}, {}
        self._checksum = 0
        self._journal = deque(maxlen=_JOURNAL_LENGTH)
        self._data_version = None
