"""Extraction of the JPEG images of an MJPEG stream."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

MAX_FRAME_BYTES = 32 * 2**20
START_OF_IMAGE = b"\xff\xd8\xff"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_TIMESTAMP_HEADER = re.compile(rb"(?im)^x-timestamp: *(\d{1,11}\.\d{3,9})\s")
_MAX_HEADER_BYTES = 1024


class JpegPart(NamedTuple):
    """One image of a stream.

    Attributes:
        data: The JPEG file.
        timestamp: The part's X-Timestamp header in seconds, or None.
        start_time: The `time.monotonic` time at which its first byte was read.
    """

    data: bytes
    timestamp: float | None
    start_time: float


class MjpegParser:
    """Splits a stream at the JPEG markers, because cameras often send wrong multipart boundaries and lengths.

    Args:
        read_chunk: Blocks until data is available and returns it, or returns no bytes at the end of the stream.
    """

    def __init__(self, read_chunk: Callable[[], bytes]) -> None:
        self._read_chunk = read_chunk
        self._buffer = bytearray()

    def read_part(self) -> JpegPart:
        """Return the next image.

        Raises:
            EOFError: The stream ended.
            OverflowError: `MAX_FRAME_BYTES` bytes contain no complete image.
        """
        start_index = self._find_marker(START_OF_IMAGE, 0)
        start_time = time.monotonic()
        match = _TIMESTAMP_HEADER.search(self._buffer[max(start_index - _MAX_HEADER_BYTES, 0) : start_index])
        end_index = self._find_marker(_END_OF_IMAGE, self._skip_segments(start_index + 2)) + len(_END_OF_IMAGE)
        data = bytes(self._buffer[start_index:end_index])
        del self._buffer[:end_index]
        return JpegPart(data, float(match[1]) if match else None, start_time)

    def _skip_segments(self, index: int) -> int:
        """Return the index of the first scan. The segments before it may contain an EXIF thumbnail."""
        while True:
            while len(self._buffer) < index + 4:
                self._extend_buffer()
            if self._buffer[index] != 0xFF or self._buffer[index + 1] in (_START_OF_SCAN, _END_OF_IMAGE[1], 0xFF):
                return index
            index += 2 + int.from_bytes(self._buffer[index + 2 : index + 4], "big")

    def _find_marker(self, marker: bytes, start_index: int) -> int:
        while (index := self._buffer.find(marker, start_index)) < 0:
            start_index = max(start_index, len(self._buffer) - len(marker))
            self._extend_buffer()
        return index

    def _extend_buffer(self) -> None:
        if len(self._buffer) > MAX_FRAME_BYTES:
            raise OverflowError
        if not (chunk := self._read_chunk()):
            raise EOFError
        self._buffer += chunk
