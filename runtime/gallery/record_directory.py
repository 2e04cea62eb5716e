"""A compact list of the record rows, with which a command decrypts only the records that it needs."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from fvedge.runtime.gallery.cache_table import RECORD_DIRECTORY_ROW_ID, CacheTable, compute_code_digest
from fvedge.runtime.gallery.format1 import pack_blobs, unpack_blobs
from fvedge.runtime.gallery.format2 import derive_id
from fvedge.runtime.gallery.names import get_similarity_key
from fvedge.runtime.gallery.records import Finger, Person, Record, SiteRecord, get_record_ids
from fvedge.runtime.utils.arrays import Array

SITE_RECORDS_KEY = -1
FINGER_DTYPE = np.dtype([("id", "<i8"), ("person_id", "<i8"), ("enrolled_at", "<f8")])

_ID_DTYPE = np.dtype("<i8")
_COLUMN_DTYPES = (_ID_DTYPE, _ID_DTYPE, _ID_DTYPE, _ID_DTYPE, _ID_DTYPE, FINGER_DTYPE)


class RecordDirectory:
    """The record rows of one state of a gallery, by lookup key. A row is pending until it is loaded or deleted.

    A record's keys are its ids, and the `get_name_lookup_key` of a person, the owner's id of a finger, or
    `SITE_RECORDS_KEY`. The directory has no name, attribute or biometric data.

    Args:
        checksum: The header's checksum in that state.
        columns: The sorted row ids; the sorted keys, and the row id of each; the row ids of the people; the row ids of
            the fingers, and the `FINGER_DTYPE` entry of each.
    """

    def __init__(self, checksum: int, columns: Iterable[Array]) -> None:
        self.checksum = checksum
        self._columns = tuple(columns)
        self._row_ids, self._keys, self._key_row_ids, self._person_row_ids, self._finger_row_ids, self._fingers = (
            self._columns
        )
        self._taken_row_ids: set[int] = set()

    @classmethod
    def create_empty(cls) -> "RecordDirectory":
        """Return the directory of a gallery without records."""
        return cls(0, (np.empty(0, dtype) for dtype in _COLUMN_DTYPES))

    @classmethod
    def read_from(cls, cache: CacheTable) -> "RecordDirectory | None":
        """Return the stored directory, which may be of an earlier state, or None if it is missing or corrupt."""
        if not (data := cache.read_values([RECORD_DIRECTORY_ROW_ID], _get_stamp()).get(RECORD_DIRECTORY_ROW_ID)):
            return None
        checksum, *columns = unpack_blobs(data)
        return cls(int(checksum), map(np.frombuffer, columns, _COLUMN_DTYPES))

    def write_to(self, cache: CacheTable) -> None:
        """Store the directory."""
        data = pack_blobs([b"%d" % self.checksum, *(column.tobytes() for column in self._columns)])
        cache.write_values({RECORD_DIRECTORY_ROW_ID: data}, _get_stamp())

    def create_updated(self, checksum: int, records: Mapping[int, Record]) -> "RecordDirectory":
        """Return the directory of the state `checksum`, which has the pending rows and `records`, given by row id."""
        pairs = [(key, row_id) for row_id, record in records.items() for key in _get_lookup_keys(record)]
        fingers = {row_id: record for row_id, record in records.items() if isinstance(record, Finger)}
        person_row_ids = [row_id for row_id, record in records.items() if isinstance(record, Person)]

        def extend_column(column: Array, row_ids: Array, values: Array | list[int]) -> Array:
            return np.concatenate([column[self._is_pending(row_ids)], np.asarray(values, column.dtype)])

        keys = extend_column(self._keys, self._key_row_ids, [key for key, _ in pairs])
        key_order = keys.argsort()
        columns = (
            np.sort(extend_column(self._row_ids, self._row_ids, list(records))),
            keys[key_order],
            extend_column(self._key_row_ids, self._key_row_ids, [row_id for _, row_id in pairs])[key_order],
            extend_column(self._person_row_ids, self._person_row_ids, person_row_ids),
            extend_column(self._finger_row_ids, self._finger_row_ids, list(fingers)),
            extend_column(self._fingers, self._finger_row_ids, create_finger_table(fingers.values())),
        )
        return RecordDirectory(checksum, columns)

    def find_pending_row_ids(self, key: int | None = None) -> set[int]:
        """Return the pending rows that have `key`, or with None all of them."""
        if key is None:
            return set(self._row_ids.tolist()) - self._taken_row_ids
        start, end = self._keys.searchsorted(key), self._keys.searchsorted(key, "right")
        return set(self._key_row_ids[start:end].tolist()) - self._taken_row_ids

    def take_rows(self, row_ids: Collection[int]) -> set[int]:
        """Return those of `row_ids` that are pending. They are not pending afterward."""
        candidates = np.fromiter(row_ids, _ID_DTYPE, len(row_ids))
        is_listed = self._row_ids.searchsorted(candidates) < self._row_ids.searchsorted(candidates, "right")
        pending_row_ids = set(candidates[is_listed].tolist()) - self._taken_row_ids
        self._taken_row_ids |= pending_row_ids
        return pending_row_ids

    def get_finger_ids(self, row_ids: Collection[int]) -> list[int]:
        """Return the ids of the fingers among `row_ids`."""
        finger_ids: list[int] = self._fingers["id"][np.isin(self._finger_row_ids, list(row_ids))].tolist()
        return finger_ids

    def get_pending_fingers(self) -> Array:
        """Return the `FINGER_DTYPE` entries of the pending fingers."""
        fingers: Array = self._fingers[self._is_pending(self._finger_row_ids)]
        return fingers

    def count_pending_people(self) -> int:
        """Return the number of pending people."""
        return int(self._is_pending(self._person_row_ids).sum())

    def _is_pending(self, row_ids: Array) -> Array:
        return np.isin(row_ids, np.fromiter(self._taken_row_ids, _ID_DTYPE), invert=True)


def create_finger_table(fingers: Iterable[Finger]) -> Array:
    """Return one `FINGER_DTYPE` entry for each of `fingers`."""
    return np.array([(finger.id, finger.person_id, finger.enrolled_at) for finger in fingers], FINGER_DTYPE)


def get_name_lookup_key(name: str) -> int:
    """Return the key of the people whose name is similar to the normalized `name`."""
    return derive_id("name", get_similarity_key(name))


def _get_lookup_keys(record: Record) -> tuple[int, ...]:
    if isinstance(record, Person):
        return *get_record_ids(record), get_name_lookup_key(record.name)
    if isinstance(record, Finger):
        return *get_record_ids(record), record.person_id
    return (record.id, SITE_RECORDS_KEY) if isinstance(record, SiteRecord) else get_record_ids(record)


def _get_stamp() -> str:
    return f"{compute_code_digest('gallery')} {unicodedata.unidata_version}"
