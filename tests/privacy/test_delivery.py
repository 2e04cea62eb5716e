import dataclasses
import email
import errno
import io
import ipaddress
import re
import ssl
import threading
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from PIL import Image

from fvedge.privacy import BudgetExceededError, DeliveryError, Ledger, Release, delivery, protect, share
from fvedge.runtime.errors import InvalidInputError


def create_self_signed_pem():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name.from_rfc4514_string("CN=vendor")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    encoding = serialization.Encoding.PEM
    key_pem = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(encoding) + key_pem


class UploadHandler(BaseHTTPRequestHandler):
    """Records each request, with the state of the ledger at that time."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.uploads.append((self.path, self.headers, body, Ledger().list_accounts()))
        self.send_response(self.server.status)
        self.send_header("Location", "/redirected")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def https_server(tmp_path, monkeypatch):
    pem_path = tmp_path / "server.pem"
    pem_path.write_bytes(create_self_signed_pem())
    monkeypatch.setenv("SSL_CERT_FILE", str(pem_path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem_path)
    with HTTPServer(("127.0.0.1", 0), UploadHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.uploads, server.status, server.url = [], 201, f"https://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


def test_share_writes_randomly_named_pngs_without_metadata(release, output_directory):
    receipt = share([release, release], output_directory, subject="ada")
    assert sorted(path.name for path in output_directory.iterdir()) == receipt.file_names + receipt.manifest_names
    assert len(receipt.file_names) == receipt.accounts[0].spent_epsilon == 2
    for file_name in receipt.file_names:
        assert re.fullmatch(r"[0-9a-f]{32}\.png", file_name)
        with Image.open(output_directory / file_name) as image:
            assert np.array_equal(image, release.image)
            assert image.info == {}


def test_share_records_matchable_release_as_identifying(fingerprint, output_directory):
    assert share(protect(fingerprint, 0.01, matchable=True), output_directory, subject="ada").accounts[0].is_identified


def test_share_rejects_unverified_release(fingerprint, release, tmp_path, output_directory):
    matchable_release = protect(fingerprint, matchable=True)
    for invalid_release in (
        fingerprint,
        "thumb.png",
        Release(fingerprint, release.report),
        dataclasses.replace(release, image=fingerprint),
        dataclasses.replace(matchable_release, report=release.report),
    ):
        for batch in (invalid_release, [release, invalid_release]):
            with pytest.raises(InvalidInputError, match="Only a protected release"):
                share(batch, output_directory, subject="ada")
    assert list(tmp_path.iterdir()) == []


def test_release_image_is_read_only(fingerprint, release):
    with pytest.raises(ValueError, match="read-only"):
        release.image[:] = fingerprint


def test_share_over_limit_writes_nothing(release, output_directory):
    with pytest.raises(BudgetExceededError, match="limit"):
        share([release] * 11, output_directory, subject="ada")
    assert not output_directory.exists()


def test_share_to_unusable_directory_spends_no_budget(release, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DeliveryError, match="Cannot write"):
        share(release, tmp_path / "file", subject="ada")
    with pytest.raises(InvalidInputError, match="empty"):
        share(release, "", subject="ada")
    assert Ledger().list_accounts() == []


def test_share_removes_partial_batch_on_full_disk(release, output_directory, monkeypatch):
    def write_first_file_only(path, data, mode):
        if any(path.parent.iterdir()):
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(data)

    monkeypatch.setattr(delivery, "write_atomically", write_first_file_only)
    with pytest.raises(DeliveryError, match="No space"):
        share([release] * 3, output_directory, subject="ada")
    assert list(output_directory.iterdir()) == []


def test_upload_posts_one_multipart_request(release, https_server):
    receipt = share([release] * 2, f"{https_server.url}/in box?key=k", subject="ada", token="s3cret")
    [(path, headers, body, _)] = https_server.uploads
    parts = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body).get_payload()
    assert (path, headers["Authorization"]) == ("/in%20box?key=k", "Bearer s3cret")
    assert [part.get_filename() for part in parts] == receipt.file_names + receipt.manifest_names
    assert [part.get_param("name", header="Content-Disposition") for part in parts] == ["image", "image", "manifest"]
    assert np.array_equal(Image.open(io.BytesIO(parts[0].get_payload(decode=True))), release.image)


def test_upload_is_recorded_before_request(release, https_server):
    share([release] * 2, https_server.url, subject="ada")
    [(_, _, _, accounts)] = https_server.uploads
    assert accounts[0].spent_epsilon == 2


def test_upload_omits_subject(release, https_server):
    share(release, https_server.url, subject="ada lovelace")
    [(_, headers, body, _)] = https_server.uploads
    assert b"lovelace" not in headers.as_bytes() + body


def test_ledger_omits_url_query(release, https_server):
    share(release, f"{https_server.url}/?key=k", subject="ada")
    assert b"key=k" not in Ledger().path.read_bytes()


def test_upload_rejects_untrusted_certificate(release, https_server, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(DeliveryError, match="certificate"):
        share(release, https_server.url, subject="ada")
    assert https_server.uploads == Ledger().list_accounts() == []


@pytest.mark.parametrize("status", [307, 500])
def test_unconfirmed_upload_is_sent_and_recorded_once(release, https_server, status):
    https_server.status = status
    with pytest.raises(DeliveryError, match=f"HTTP {status}"):
        share(release, https_server.url, subject="ada")
    assert len(https_server.uploads) == Ledger().list_accounts()[0].spent_epsilon == 1


@pytest.mark.parametrize("prefix", ["http://", "ftp://", "https:/", "https://ada:secret@"])
def test_upload_rejects_invalid_url(release, https_server, prefix):
    with pytest.raises(InvalidInputError, match="https://HOST/PATH"):
        share(release, https_server.url.replace("https://", prefix), subject="ada")
    assert https_server.uploads == Ledger().list_accounts() == []


def test_upload_rejects_token_with_newline(release, https_server):
    with pytest.raises(InvalidInputError, match="token"):
        share(release, https_server.url, subject="ada", token="a\nb")
    assert Ledger().list_accounts() == []
