"""Self-signed TLS server certificates."""

import ipaddress
import re
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fvedge.runtime.errors import InvalidInputError


def create_self_signed_certificate(common_name: str, hosts: Iterable[str], validity_days: int) -> tuple[bytes, bytes]:
    """Generate a P-256 key and a self-signed server certificate.

    Args:
        common_name: The common name of the subject and the issuer.
        hosts: The hostnames and IP addresses for the subject alternative names.
        validity_days: The validity period. It starts one day in the past, to tolerate clock skew.

    Returns:
        The certificate and the unencrypted PKCS #8 private key, both PEM-encoded.

    Raises:
        InvalidInputError: A host is neither a hostname nor an IP address.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    not_before = datetime.now(timezone.utc) - timedelta(days=1)
    not_after = not_before + timedelta(days=validity_days)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), not_before, not_after)
        .add_extension(x509.SubjectAlternativeName(map(parse_alternative_name, hosts)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(Encoding.PEM), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def parse_alternative_name(host: str) -> x509.GeneralName:
    """Convert a host to a subject alternative name.

    Args:
        host: An ASCII hostname or an IP address, without a port.

    Returns:
        An `x509.IPAddress` or an `x509.DNSName`.

    Raises:
        InvalidInputError: `host` is neither a hostname nor an IP address.
    """
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"\w[\w.-]{0,252}", host, re.ASCII):
            raise InvalidInputError(
                f"host must be an ASCII hostname or an IP address, with no port, got {host!r}."
            ) from None
        return x509.DNSName(host)
