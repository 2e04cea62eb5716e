"""The binary container of templates and references that leave a gallery.

All integers are little-endian:

    magic (4 bytes) | format version (uint8) | preprocessing version (uint16) | model SHA-256 (32 bytes)
    any number of: section tag (uint8) | length (uint16) | data
    CRC-32 of all preceding bytes (uint32)
"""

import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, IntEnum

from fvedge.runtime.errors import InvalidInputError, ModelError

FORMAT_VERSION = 1
MAX_CONTAINER_SIZE = 7680  # bytes; leaves room for the file system and a signature on an 8 KB smart card
SECTION_HEADER = struct.Struct("<BH")

_HEADER = struct.Struct("<4sBH32s")
_CHECKSUM = struct.Struct("<I")


class ContainerType(bytes, Enum):
    """The content of a container. The value is its magic number."""

    TEMPLATE = b"FVET"
    REFERENCE = b"FVER"


class Section(IntEnum):
    """The section tags. An unknown tag is an error, because its section may hold the input of a security check."""

    PACKED_TEMPLATE = 1
    QUALITY = 2
    EMBEDDING = 3
    VEIN_MAPS = 4
    PAD_FEATURES = 5
    FRAME_TEXTURE = 6


@dataclass(frozen=True, repr=False)
class Container:
    """A parsed container.

    Attributes:
        content_type: What the sections describe.
        model_digest: SHA-256 of the model that extracted the features, in hexadecimal.
        preprocessing_version: The `PREPROCESSING_VERSION` of the release that extracted them.
        sections: The data of each section.
    """

    content_type: ContainerType
    model_digest: str
    preprocessing_version: int
    sections: Mapping[Section, bytes]

    def to_bytes(self) -> bytes:
        """Return the header, the sections and the checksum."""
        digest = bytes.fromhex(self.model_digest)
        data = _HEADER.pack(self.content_type.value, FORMAT_VERSION, self.preprocessing_version, digest)
        data += b"".join(SECTION_HEADER.pack(tag, len(section)) + section for tag, section in self.sections.items())
        return data + _CHECKSUM.pack(zlib.crc32(data))


@contextmanager
def parse_container(data: bytes, content_type: ContainerType, preprocessing_version: int) -> Iterator[Container]:
    """Validate and parse `data`. A decoding error in the block is also reported as `InvalidInputError`.

    Args:
        data: The output of `Container.to_bytes`, as any bytes-like object.
        content_type: The expected content.
        preprocessing_version: The expected version.

    Raises:
        InvalidInputError: `data` is damaged, has another content type, or has a newer format.
        ModelError: `data` has another preprocessing version.
    """
    name = content_type.name.lower()
    body = _verify_checksum(data, content_type)
    _, format_version, stored_version, digest = _HEADER.unpack_from(body)
    if format_version != FORMAT_VERSION:
        raise InvalidInputError(f"The {name} has format {format_version}, expected {FORMAT_VERSION}; upgrade fvedge.")
    if stored_version != preprocessing_version:
        raise ModelError(
            f"The {name} has preprocessing version {stored_version}, expected {preprocessing_version}; "
            "create it again with this release."
        )
    try:
        yield Container(content_type, digest.hex(), stored_version, dict(_split_sections(body[_HEADER.size :])))
    except (KeyError, ValueError, struct.error, zlib.error) as error:
        raise InvalidInputError(
            f"The {name} has a missing, malformed or unknown section ({error}); upgrade fvedge, or create it again."
        ) from error


def _verify_checksum(data: bytes, content_type: ContainerType) -> bytes:
    """Return `data` without its checksum."""
    name = content_type.name.lower()
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInputError(f"A serialized {name} must be bytes, got {type(data).__name__}.")
    if not _HEADER.size + _CHECKSUM.size <= len(data) <= MAX_CONTAINER_SIZE:
        raise InvalidInputError(
            f"The {name} has {len(data):,} bytes, expected {_HEADER.size + _CHECKSUM.size} to "
            f"{MAX_CONTAINER_SIZE:,}; pass exactly the output of to_bytes."
        )
    body, checksum = bytes(data[: -_CHECKSUM.size]), bytes(data[-_CHECKSUM.size :])
    if not body.startswith(content_type.value):
        raise InvalidInputError(f"The data is not a {name}: it starts with {body[:4]!r}, not {content_type.value!r}.")
    if _CHECKSUM.pack(zlib.crc32(body)) != checksum:
        raise InvalidInputError(f"The {name} is damaged: its checksum does not match; read or create it again.")
    return body


def _split_sections(data: bytes) -> Iterator[tuple[Section, bytes]]:
    while data:
        tag, length = SECTION_HEADER.unpack_from(data)
        (section,) = struct.unpack_from(f"{length}s", data, SECTION_HEADER.size)
        yield Section(tag), section
        data = data[SECTION_HEADER.size + length :]
