"""The console's TLS certificate, either configured or self-signed.

The X.509 modules are imported on first use, so that a service without TLS does not load them at startup.
"""

import ssl
from collections.abc import Collection
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fvedge.runtime.errors import ConfigurationError, StorageError
from fvedge.runtime.utils.files import write_atomically
from fvedge.service.config import ConsoleConfig, is_loopback
from fvedge.service.console.address import get_host_names

if TYPE_CHECKING:
    from cryptography import x509

CERTIFICATE_FILE = "console.pem"  # also contains the private key, so that both are replaced atomically
_VALIDITY_DAYS = 825  # the maximum that Apple devices accept
_RENEWAL_WINDOW = timedelta(days=90)


class TlsFiles(NamedTuple):
    """The PEM files of a TLS server.

    Attributes:
        certificate: The certificate chain.
        private_key: The private key, or None if it is in the certificate file.
    """

    certificate: Path
    private_key: Path | None


def resolve_tls_files(home: Path, config: ConsoleConfig) -> TlsFiles | None:
    """Select the configured certificate, or a self-signed one for a non-loopback address.

    Args:
        home: The data directory.
        config: The console settings.

    Returns:
        The files, or None for plain HTTP, which is used only on loopback.

    Raises:
        ConfigurationError: The configured certificate or private key is missing or unusable.
        StorageError: The self-signed certificate's file is corrupt.
    """
    if config.certificate is None:
        if config.private_key:
            raise ConfigurationError("console.private_key is set without console.certificate; set both.")
        if is_loopback(config.host):
            return None
        return TlsFiles(ensure_certificate(home, get_host_names(config)), None)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.certificate, config.private_key, password="")
    except OSError as error:
        raise ConfigurationError(
            f"Cannot use {config.certificate} for TLS; console.certificate and console.private_key "
            "must be matching, readable PEM files with no passphrase."
        ) from error
    return TlsFiles(config.certificate, config.private_key)


def ensure_certificate(home: Path, names: Collection[str]) -> Path:
    """Create a self-signed certificate, unless the existing one covers `names` and is valid for 90 more days.

    Args:
        home: The data directory.
        names: The host names and IP addresses that must be subject alternative names.

    Returns:
        The PEM file with the certificate and its private key.

    Raises:
        StorageError: The existing file is corrupt.
    """
    from cryptography import x509

    from fvedge.runtime.utils.certificates import create_self_signed_certificate, parse_alternative_name

    path = home / CERTIFICATE_FILE
    required_names = set(map(parse_alternative_name, names))
    if path.exists():
        certificate = _load_certificate(path)
        covered_names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        renewal_time = certificate.not_valid_after_utc - _RENEWAL_WINDOW
        if datetime.now(timezone.utc) < renewal_time and required_names <= set(covered_names):
            return path
    pem_blocks = create_self_signed_certificate("fvedge door", sorted(names), _VALIDITY_DAYS)
    write_atomically(path, b"".join(pem_blocks), 0o600)
    return path


def compute_certificate_digest(path: Path) -> str:
    """Compute the certificate fingerprint that a browser displays.

    Args:
        path: A PEM certificate file.

    Returns:
        The SHA-256 digest, in hexadecimal.

    Raises:
        StorageError: The file is corrupt.
    """
    from cryptography.hazmat.primitives import hashes

    return _load_certificate(path).fingerprint(hashes.SHA256()).hex()


def _load_certificate(path: Path) -> "x509.Certificate":
    from cryptography import x509

    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError as error:
        raise StorageError(f"{path} is not a valid PEM certificate; delete it to generate a new one.") from error
