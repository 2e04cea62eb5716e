"""Connections to the MJPEG stream or the snapshot URL of an HTTP camera."""

import io
import ssl
import string
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from fvedge.runtime.errors import CameraError, InvalidInputError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video.clocks import FrameCountClock, FrameRateEstimator, TimestampClock
from fvedge.runtime.video.connection import (
    OPEN_TIMEOUT_S,
    Connection,
    Encoding,
    ReceivedFrame,
    create_disconnection_error,
)
from fvedge.runtime.video.images import read_image
from fvedge.runtime.video.mjpeg import MAX_FRAME_BYTES, START_OF_IMAGE, MjpegParser
from fvedge.runtime.video.source_names import redact_source

SNAPSHOT_INTERVAL_S = 0.1
_CHUNK_BYTES = 2**18
_MAX_CORRUPT_FRAME_COUNT = 5  # consecutive
# A frame was queued if the link was idle before it for less than both limits combined.
_MIN_IDLE_S = 0.001
_MIN_IDLE_TO_TRANSFER_RATIO = 0.25


class HttpClient:
    """Requests one URL, with the Basic or Digest credentials in it. No proxy is used, and no error quotes the URL.

    Args:
        url: An http or https URL.

    Attributes:
        display_name: The URL without its path and credentials.
    """

    def __init__(self, url: str) -> None:
        self.display_name = redact_source(url)
        self._url = url

    def send_request(self) -> HTTPResponse:
        """Return the response, whose body is unread.

        Raises:
            CameraError: The request failed, or the status is an error.
        """
        try:
            parts = urlsplit(self._url)
            origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            target = quote(parts._replace(scheme="", netloc="").geturl(), safe=string.punctuation)
            passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
            if parts.username is not None:
                passwords.add_password(None, origin, unquote(parts.username), unquote(parts.password or ""))
            opener = urllib.request.build_opener(
                urllib.request.ProxyHandler({}),
                urllib.request.HTTPSHandler(context=_get_tls_context()),
                urllib.request.HTTPDigestAuthHandler(passwords),
                urllib.request.HTTPBasicAuthHandler(passwords),
            )
            response: HTTPResponse = opener.open(origin + target, timeout=OPEN_TIMEOUT_S)
        except (OSError, HTTPException, ValueError) as error:
            raise CameraError(f"Cannot open the stream {self.display_name}{_describe_cause(error)}.") from None
        return response

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the errors of reading and decoding a response to `CameraError`."""
        try:
            yield
        except (OSError, HTTPException, EOFError, ValueError):
            raise create_disconnection_error(self.display_name) from None
        except OverflowError:
            raise CameraError(
                f"Camera {self.display_name} sent no complete JPEG image in {MAX_FRAME_BYTES >> 20} MiB; specify the "
                "URL of an MJPEG stream."
            ) from None

    def decode_image(self, data: bytes) -> Array:
        """Decode an image file to uint8 of shape (height, width), or raise `CameraError`."""
        try:
            return read_image(_NamedBuffer(data))
        except InvalidInputError as error:
            raise CameraError(f"Camera {self.display_name} sends unusable frames: {error}") from None


class MjpegConnection(Connection):
    """Reads a multipart or concatenated stream of JPEG images.

    Args:
        client: The client that requested `response`.
        response: The open response.
        frame_rate: The source's frame rate, which is used if the parts have no X-Timestamp header.
    """

    encoding = Encoding.JPEG

    def __init__(self, client: HttpClient, response: HTTPResponse, frame_rate: FrameRateEstimator) -> None:
        self._client = client
        self._response = response
        self._parser = MjpegParser(lambda: response.read1(_CHUNK_BYTES))
        self._timestamp_clock = TimestampClock()
        self._frame_count_clock = FrameCountClock(frame_rate)

    def read_frame(self) -> ReceivedFrame:
        for _ in range(_MAX_CORRUPT_FRAME_COUNT - 1):
            data, capture_time = self._read_part()
            with suppress(CameraError):
                return ReceivedFrame(self._client.decode_image(data), capture_time)
        data, capture_time = self._read_part()
        return ReceivedFrame(self._client.decode_image(data), capture_time)

    def close(self) -> None:
        self._response.close()

    def _read_part(self) -> tuple[bytes, float | None]:
        """Return the next JPEG file and its capture time."""
        wait_start_time = time.monotonic()
        with self._client.translate_errors():
            part = self._parser.read_part()
        idle_s, transfer_s = part.start_time - wait_start_time, time.monotonic() - part.start_time
        self.is_age_exact = bool(part.timestamp)
        if part.timestamp:
            return part.data, self._timestamp_clock.estimate_capture_time(part.timestamp, part.start_time)
        was_queued = idle_s < _MIN_IDLE_S + _MIN_IDLE_TO_TRANSFER_RATIO * transfer_s
        return part.data, self._frame_count_clock.estimate_capture_time(part.start_time, was_queued=was_queued)


class SnapshotConnection(Connection):
    """Polls a URL that returns one image. A frame's capture time is the time of its request.

    Args:
        client: The client for the URL.
    """

    encoding = Encoding.JPEG

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._request_time = time.monotonic()

    def read_frame(self) -> ReceivedFrame:
        time.sleep(max(self._request_time + SNAPSHOT_INTERVAL_S - time.monotonic(), 0))
        self._request_time = time.monotonic()
        with self._client.send_request() as response, self._client.translate_errors():
            data = response.read(MAX_FRAME_BYTES)
        return ReceivedFrame(self._client.decode_image(data), self._request_time)

    def close(self) -> None:
        """Do nothing: each request has its own socket."""


def open_http_camera(url: str, frame_rate: FrameRateEstimator) -> Connection | None:
    """Request a URL, and select the connection type by the response.

    Args:
        url: An http or https URL.
        frame_rate: The source's frame rate.

    Returns:
        The connection, or None if the response is in another format, which FFmpeg may decode.

    Raises:
        CameraError: The request failed, or the response is a web page.
    """
    client = HttpClient(url)
    with ExitStack() as stack, client.translate_errors():
        response = stack.enter_context(client.send_request())
        content_type = response.headers.get_content_type()
        first_bytes = response.peek(len(START_OF_IMAGE))
        is_multipart = content_type.startswith("multipart/") or first_bytes.lstrip().startswith(b"--")
        is_jpeg = first_bytes.startswith(START_OF_IMAGE)
        if not is_multipart and (content_type.startswith("image/") or (is_jpeg and response.length is not None)):
            return SnapshotConnection(client)
        if is_multipart or is_jpeg:
            stack.pop_all()
            return MjpegConnection(client, response, frame_rate)
    if content_type == "text/html":
        raise CameraError(f"Camera {client.display_name} returns a web page; specify the URL of a stream or snapshot.")
    return None


class _NamedBuffer(io.BytesIO):
    def __str__(self) -> str:
        return "the frame"


@cache
def _get_tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _describe_cause(error: Exception) -> str:
    if isinstance(error, HTTPError):
        error.close()
        advice = "check the credentials in the URL" if error.code in (401, 403) else "check the URL and the server"
        return f" (HTTP status {error.code}); {advice}"
    cause = getattr(error, "reason", error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f" ({cause.verify_message}); set SSL_CERT_FILE to the certificate of its issuer"
    detail = f" ({cause.strerror.lower()})" if isinstance(cause, OSError) and cause.strerror else ""
    return f"{detail}; check the URL, the credentials and the server"
