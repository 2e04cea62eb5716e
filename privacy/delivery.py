"""`share`: record protected releases in the ledger, then deliver them to a directory or an HTTPS URL."""

import contextlib
import http.client
import os
import re
import secrets
import ssl
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

import cv2

from fvedge.privacy.attributes import Traits
from fvedge.privacy.batch import Batch, verify_batch
from fvedge.privacy.ledger import Account, Ledger
from fvedge.privacy.manifest import encode_manifest
from fvedge.privacy.release import Release, Report, verify_release
from fvedge.runtime.errors import FvedgeError, InvalidInputError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.files import write_atomically

TIMEOUT_S = 30
_Files = dict[str, bytes]  # The contents by file name, in delivery order.
_Sender = Callable[[_Files], None]


class DeliveryError(FvedgeError):
    """The destination is unreachable or not writable, or did not confirm the delivery."""


@dataclass(frozen=True)
class Receipt:
    """The result of `share`.

    Attributes:
        file_names: The random names of the images, sorted so that they do not reveal the input order.
        manifest_names: The names of the manifests: one for each combination of mode and epsilon.
        accounts: The account of each subject, including this delivery.
        recipient: The file: URL of the directory, or the https: URL of the host.
    """

    file_names: list[str]
    manifest_names: list[str]
    accounts: list[Account]
    recipient: str


def share(
    releases: Release | Iterable[Release] | Batch,
    to: str | os.PathLike[str],
    *,
    subject: str | None = None,
    home: str | os.PathLike[str] | None = None,
    token: str | None = None,
) -> Receipt:
    """Deliver protected images, each as `<random name>.png` without metadata, followed by their manifest.

    The delivery is recorded in the ledger after the destination has been opened and before any data is sent.
    The record is kept even if the delivery then fails.

    Args:
        releases: Unmodified results of `protect` for one person, or of `protect_batch`, from this process.
        to: A directory, or an https:// URL that accepts a multipart POST.
        subject: The person's name, which is stored in the ledger and is not sent. None for a batch.
        home: The data directory of the ledger. See `Ledger`.
        token: A bearer token for the HTTPS request.

    Returns:
        The delivered file names and the updated accounts.

    Raises:
        InvalidInputError: An argument is invalid, or a release fails verification.
        BudgetExceededError: The delivery would exceed a subject's limit.
        StorageError: The ledger is unusable.
        DeliveryError: The destination cannot be opened, or the delivery failed.
    """
    images_by_report: dict[Report, list[Array]] = defaultdict(list)
    if isinstance(releases, Batch):
        verify_batch(releases)
        if subject is not None:
            raise InvalidInputError(f"subject must be None for a batch, which names its subjects; got {subject!r:.60}.")
        images_by_report[releases.report] += releases.images
        means, epsilons_by_subject = releases.means, releases.epsilons_by_subject
    else:
        for release in map(verify_release, releases if isinstance(releases, Iterable) else [releases]):
            images_by_report[release.report].append(release.image)
        if not images_by_report:
            raise InvalidInputError("releases is empty; pass at least one release.")
        if subject is None:
            raise InvalidInputError("subject is required for the results of protect(); pass the person's name.")
        epsilons = tuple(report.true_epsilon for report, images in images_by_report.items() for _ in images)
        means, epsilons_by_subject = None, {subject: epsilons}
    ledger, destination = Ledger(home), os.fspath(to)
    ledger.check_budgets(epsilons_by_subject)
    image_files, manifest_files = _encode_files(images_by_report, means)
    is_url = re.match(r"\s*[A-Za-z][\w+.-]+:/", destination)
    with _connect_https(destination, token) if is_url else _open_directory(destination) as (recipient, send_files):
        accounts = ledger.record_releases(epsilons_by_subject, recipient)
        send_files(image_files | manifest_files)
    return Receipt(list(image_files), list(manifest_files), accounts, recipient)


def _encode_files(images_by_report: dict[Report, list[Array]], means: Traits | None) -> tuple[_Files, _Files]:
    """Return the PNG files, sorted by their random names, and the manifest files."""
    image_files, manifest_files = {}, {}
    for report, images in images_by_report.items():
        files = {f"{secrets.token_hex(16)}.png": cv2.imencode(".png", image)[1].tobytes() for image in images}
        image_files.update(files)
        manifest_name, manifest_data = encode_manifest(report, means, list(files))
        manifest_files[manifest_name] = manifest_data
    return dict(sorted(image_files.items())), manifest_files


@contextlib.contextmanager
def _open_directory(destination: str) -> Iterator[tuple[str, _Sender]]:
    """Yield the URL of a writable directory, and a sender that removes its files if a write fails."""
    if not destination.strip():
        raise InvalidInputError("The destination is empty; specify a directory or an https:// URL.")
    output_directory = Path(destination)

    def send_files(files: _Files) -> None:
        with contextlib.ExitStack() as rollback:
            for file_name, data in files.items():
                rollback.callback((output_directory / file_name).unlink, missing_ok=True)
                write_atomically(output_directory / file_name, data, 0o600)
            rollback.pop_all()

    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output_directory).close()
        yield output_directory.resolve().as_uri(), send_files
    except OSError as error:
        raise DeliveryError(
            f"Cannot write to {output_directory} ({error.strerror}); check its permissions and the free disk space."
        ) from error


@contextlib.contextmanager
def _connect_https(url: str, token: str | None) -> Iterator[tuple[str, _Sender]]:
    """Yield the URL of the connected host, and a sender that posts one request and follows no redirect."""
    host, port, path = _parse_url(url)
    if token and not re.fullmatch(r"[!-~]+", token):
        raise InvalidInputError("token must contain only printable ASCII characters, without spaces; check its value.")

    def send_files(files: _Files) -> None:
        boundary = secrets.token_hex(16)
        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            connection.request("POST", path, _encode_multipart(files, boundary), headers)
            failure = "" if 200 <= (status := connection.getresponse().status) < 300 else f"HTTP {status}"
        except (OSError, http.client.HTTPException) as error:
            failure = type(error).__name__
        if failure:
            raise DeliveryError(
                f"{host} did not confirm the upload ({failure}), which remains recorded in the ledger; check the URL."
            )

    try:
        connection = http.client.HTTPSConnection(host, port, timeout=TIMEOUT_S, context=ssl.create_default_context())
        connection.connect()
    except (OSError, ValueError, http.client.InvalidURL) as error:
        raise DeliveryError(
            f"Cannot open a TLS connection to {host} ({error}); check the URL and the server's certificate."
        ) from error
    with contextlib.closing(connection):
        yield f"https://{host}", send_files


def _parse_url(url: str) -> tuple[str, int, str]:
    """Return the host, port and request path. Error messages omit the URL, whose query may contain a secret."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme == "https" and parts.hostname and parts.username is None:
            path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            return parts.hostname, parts.port or 443, quote(path, safe="%/?&=+:;,@!$'()*")
    raise InvalidInputError("The destination URL must have the form https://HOST/PATH, without a user name.")


def _encode_multipart(files: _Files, boundary: str) -> bytes:
    parts = []
    for file_name, data in files.items():
        part_name, media_type = (
            ("image", "image/png") if file_name.endswith(".png") else ("manifest", "application/json")
        )
        disposition = f'form-data; name="{part_name}"; filename="{file_name}"'
        header = f"--{boundary}\r\nContent-Disposition: {disposition}\r\nContent-Type: {media_type}\r\n\r\n"
        parts.append(header.encode() + data + b"\r\n")
    return b"".join(parts) + f"--{boundary}--\r\n".encode()
