"""Encrypted storage of people, frames, templates and events. It does not import any inference code."""

from fvedge.runtime.gallery import changes
from fvedge.runtime.gallery.attributes import assign_attributes, normalize_attribute
from fvedge.runtime.gallery.cache_table import STATISTICS_ROW_ID, compute_code_digest
from fvedge.runtime.gallery.csv_export import write_csv
from fvedge.runtime.gallery.directory import GALLERY_FILE, is_uninitialized, open_directory, open_in_memory
from fvedge.runtime.gallery.encryption import Cipher, Key, stretch_passphrase
from fvedge.runtime.gallery.event import Event, acting_as, get_actor
from fvedge.runtime.gallery.event_log import EventLog
from fvedge.runtime.gallery.format1 import pack_blobs, unpack_blobs
from fvedge.runtime.gallery.format2 import decode_event, decode_record, encode_event, encode_record
from fvedge.runtime.gallery.frame_codec import decode_frame, encode_frame
from fvedge.runtime.gallery.merge_rules import merge_records
from fvedge.runtime.gallery.names import clean_label, clean_name, get_label_key, get_name_key, get_similarity_key
from fvedge.runtime.gallery.record_index import RecordIndex
from fvedge.runtime.gallery.record_merger import ImportReport, RecordMerger
from fvedge.runtime.gallery.records import (
    EARLIEST_DATE,
    Finger,
    FingerSignature,
    Person,
    Record,
    SiteRecord,
    TemplateVersion,
    Tombstone,
    get_record_ids,
)
from fvedge.runtime.gallery.storage import GalleryStorage, PathLike
from fvedge.runtime.gallery.store import Store
from fvedge.runtime.gallery.undelivered_grants import MAX_DELIVERY_REPORT_DELAY_S, mark_undelivered_grants

__all__ = [
    "EARLIEST_DATE",
    "GALLERY_FILE",
    "MAX_DELIVERY_REPORT_DELAY_S",
    "STATISTICS_ROW_ID",
    "Cipher",
    "Event",
    "EventLog",
    "Finger",
    "FingerSignature",
    "GalleryStorage",
    "ImportReport",
    "Key",
    "PathLike",
    "Person",
    "Record",
    "RecordIndex",
    "RecordMerger",
    "SiteRecord",
    "Store",
    "TemplateVersion",
    "Tombstone",
    "acting_as",
    "assign_attributes",
    "changes",
    "clean_label",
    "clean_name",
    "compute_code_digest",
    "decode_event",
    "decode_frame",
    "decode_record",
    "encode_event",
    "encode_frame",
    "encode_record",
    "get_actor",
    "get_label_key",
    "get_name_key",
    "get_record_ids",
    "get_similarity_key",
    "is_uninitialized",
    "mark_undelivered_grants",
    "merge_records",
    "normalize_attribute",
    "open_directory",
    "open_in_memory",
    "pack_blobs",
    "stretch_passphrase",
    "unpack_blobs",
    "write_csv",
]
