"""Gallery format 1: schemas, associated data and blob encodings, all of which format 2 keeps.

Every string in this module is stored on disk. None may change, because every later release must read format 1.
"""

from collections.abc import Iterable

from fvedge.runtime.gallery.records import TemplateVersion

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"fved", "big")

# A `sealed` column holds a nonce followed by AES-GCM ciphertext. `recipe` holds `encode_template_version`.
LOG_SCHEMA = """
    CREATE TABLE events (time REAL NOT NULL, person BLOB, sealed BLOB NOT NULL);
    CREATE INDEX events_by_time ON events (time);
    CREATE INDEX events_by_person ON events (person, time)
"""
GALLERY_SCHEMA = f"""
    CREATE TABLE header (salt BLOB NOT NULL, key_check BLOB NOT NULL, sealed BLOB NOT NULL);
    CREATE TABLE model (sealed BLOB NOT NULL);
    CREATE TABLE records (id INTEGER PRIMARY KEY, sealed BLOB NOT NULL);
    CREATE TABLE frames (finger INTEGER NOT NULL UNIQUE, sealed BLOB NOT NULL);
    CREATE TABLE templates (finger INTEGER NOT NULL, recipe TEXT NOT NULL, sealed BLOB NOT NULL);
    CREATE UNIQUE INDEX templates_by_finger ON templates (finger, recipe);
    {LOG_SCHEMA}
"""

# AES-GCM associated data (AAD), which binds each ciphertext to its row.
HEADER_AAD = "header"
MODEL_AAD = "model {model_digest}"
RECORD_AAD = "record {row_id}"
FRAMES_AAD = "frames {finger_id}"
TEMPLATES_AAD = "templates {finger_id} {version}"
EVENT_AAD = "event {timestamp!r}"

# Inputs of the key derivation and of the MACs.
HKDF_INFO = b"fvedge gallery 1"
KEY_CHECK_MAC_INPUT = "key"
CHECKSUM_MAC_INPUT = "record {row_id}"
PERSON_MAC_INPUT = "person {name_key}"

_LENGTH_PREFIX_BYTES = 4


def encode_template_version(version: TemplateVersion) -> str:
    """Return the value of the `recipe` column for a template version."""
    return f"{version.model_digest}/{version.preprocessing_version}"


def pack_blobs(blobs: Iterable[bytes]) -> bytes:
    """Concatenate byte strings, each prefixed with its length as a little-endian uint32."""
    return b"".join(len(blob).to_bytes(_LENGTH_PREFIX_BYTES, "little") + blob for blob in blobs)


def unpack_blobs(data: bytes) -> list[bytes]:
    """Return the byte strings that `pack_blobs` concatenated."""
    blobs, offset = [], 0
    while offset < len(data):
        start = offset + _LENGTH_PREFIX_BYTES
        offset = start + int.from_bytes(data[offset:start], "little")
        blobs.append(data[start:offset])
    return blobs
