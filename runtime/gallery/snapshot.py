"""Copying a gallery's rows under another key, while other threads make decisions.

The records are not decoded: creating 100,000 objects would start garbage collections, which pause every thread.
"""

import json
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from fvedge.runtime.errors import CorruptDatabaseError
from fvedge.runtime.gallery import format1
from fvedge.runtime.gallery.database import Database, create_corruption_error
from fvedge.runtime.gallery.encryption import Cipher
from fvedge.runtime.gallery.event import Event
from fvedge.runtime.gallery.event_log import EventTable
from fvedge.runtime.gallery.records import TemplateVersion
from fvedge.runtime.utils.progress import track_progress

ItemT = TypeVar("ItemT")

_SALT_BYTES = 16
_PAGE_SIZE = 200
_LAST_EVENT_ROW_ID = 2**27
_TIME_SLICE_S = 0.001
_PAUSE_S = 0.0005
# Each transaction is synced. A decision's own sync waits for these few megabytes at most.
_FINGERS_PER_TRANSACTION = 32
_ROWS_PER_TRANSACTION = 1000

_logger = logging.getLogger(__name__)


class SnapshotWriter:
    """Fills a new database with re-encrypted rows.

    Args:
        target: An empty database with the gallery schema.
        secret: The key of `target`.
    """

    def __init__(self, target: Database, secret: bytes) -> None:
        self._target = target
        self._salt = os.urandom(_SALT_BYTES)
        self._cipher = Cipher(secret, self._salt, target.name)

    def copy_gallery(self, source: Database, cipher: Cipher) -> None:
        """Copy the model, the records, the frames and the active templates, as of one instant.

        Args:
            source: A connection to the gallery that no other thread needs.
            cipher: The gallery's cipher.

        Raises:
            CorruptDatabaseError: The header, the model or a record fails its integrity check.
        """
        with source.transaction():
            header = json.loads(cipher.decrypt(source.query_value("SELECT sealed FROM header"), format1.HEADER_AAD))
            associated_data = format1.MODEL_AAD.format(model_digest=header["model"])
            model_data = cipher.decrypt(source.query_value("SELECT sealed FROM model"), associated_data)
            self._target.execute("INSERT INTO model VALUES (?)", self._cipher.encrypt(model_data, associated_data))
            header["checksum"] = self._copy_records(source, cipher, header["checksum"])
            self._copy_fingers(source, cipher, TemplateVersion(header["model"], header["pipeline"]))
            self._target.execute(f"PRAGMA user_version = {source.query_value('PRAGMA user_version')}")
        key_check = self._cipher.compute_mac(format1.KEY_CHECK_MAC_INPUT)
        ciphertext = self._cipher.encrypt(json.dumps(header).encode(), format1.HEADER_AAD)
        self._target.execute("INSERT INTO header VALUES (?, ?, ?)", self._salt, key_check, ciphertext)

    def copy_events(self, events: Iterable[Event]) -> None:
        """Copy events, given newest first. Descending row ids keep the order of events with equal times."""
        table = EventTable(self._target, self._cipher)
        numbered_events = enumerate(track_progress(events, "Backing up", "event"), 1)
        for number, event in self._iterate_in_transactions(numbered_events, _ROWS_PER_TRANSACTION):
            table.insert_event(event, _LAST_EVENT_ROW_ID - number)

    def _copy_records(self, source: Database, cipher: Cipher, source_checksum: int) -> int:
        """Verify the checksum of the source's row ids, and return that of the target's."""
        target_checksum = 0
        rows = _read_pages(source, "SELECT id, sealed FROM records WHERE id > ?1 ORDER BY id")
        for row_id, ciphertext in self._iterate_in_transactions(rows, _ROWS_PER_TRANSACTION):
            associated_data = format1.RECORD_AAD.format(row_id=row_id)
            copy = self._cipher.encrypt(cipher.decrypt(ciphertext, associated_data), associated_data)
            self._target.execute("INSERT INTO records VALUES (?, ?)", row_id, copy)
            mac_input = format1.CHECKSUM_MAC_INPUT.format(row_id=row_id)
            source_checksum ^= int.from_bytes(cipher.compute_mac(mac_input), "little")
            target_checksum ^= int.from_bytes(self._cipher.compute_mac(mac_input), "little")
        if source_checksum:
            raise create_corruption_error(source.name)
        return target_checksum

    def _copy_fingers(self, source: Database, cipher: Cipher, version: TemplateVersion) -> None:
        def copy_blobs(associated_data: str, query: str, *parameters: object) -> bytes:
            try:
                plaintext = cipher.decrypt(source.query_value(query, *parameters), associated_data)
            except CorruptDatabaseError:
                _logger.warning(
                    "The row '%s' in %s is corrupt, and is empty in the backup; run `fvedge gallery check`.",
                    associated_data,
                    source.name,
                )
                plaintext = format1.pack_blobs([])
            return self._cipher.encrypt(plaintext, associated_data)

        version_key = format1.encode_template_version(version)
        query = "SELECT finger FROM frames WHERE finger > ?1 UNION SELECT finger FROM templates WHERE finger > ?1"
        finger_count = source.query_value("SELECT count(*) FROM frames")
        rows = track_progress(_read_pages(source, f"{query} ORDER BY 1"), "Backing up", "finger", finger_count)
        for (finger_id,) in self._iterate_in_transactions(rows, _FINGERS_PER_TRANSACTION):
            frames_aad = format1.FRAMES_AAD.format(finger_id=finger_id)
            frames = copy_blobs(frames_aad, "SELECT sealed FROM frames WHERE finger = ?", finger_id)
            self._target.execute("INSERT INTO frames VALUES (?, ?)", finger_id, frames)
            templates_aad = format1.TEMPLATES_AAD.format(finger_id=finger_id, version=version_key)
            templates_query = "SELECT sealed FROM templates WHERE finger = ? AND recipe = ?"
            templates = copy_blobs(templates_aad, templates_query, finger_id, version_key)
            self._target.execute("INSERT INTO templates VALUES (?, ?, ?)", finger_id, version_key, templates)

    def _iterate_in_transactions(self, items: Iterable[ItemT], batch_size: int) -> Iterator[ItemT]:
        """Yield each item inside a write transaction on the target, and pause regularly to release the GIL."""
        iterator, pause_time = iter(items), 0.0
        for first_item in iterator:
            self._target.execute("BEGIN")
            for item in chain([first_item], islice(iterator, batch_size - 1)):
                yield item
                if time.perf_counter() > pause_time:
                    time.sleep(_PAUSE_S)
                    pause_time = time.perf_counter() + _TIME_SLICE_S
            self._target.execute("COMMIT")


def _read_pages(database: Database, query: str) -> Iterator[Any]:
    """Yield the rows of a query whose parameter is an exclusive lower bound of its first column."""
    lower_bound = -math.inf
    while rows := database.execute(f"{query} LIMIT {_PAGE_SIZE}", lower_bound):
        yield from rows
        if not isinstance(rows[-1][0], int) or rows[-1][0] <= lower_bound:
            raise create_corruption_error(database.name)
        lower_bound = rows[-1][0]
