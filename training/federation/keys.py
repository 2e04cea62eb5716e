"""The server's certificate, the clients' key pairs, and the registry of public keys. Private keys are never sent."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from fvedge.runtime.errors import ConfigurationError, ConflictError, InvalidInputError
from fvedge.runtime.utils.certificates import create_self_signed_certificate
from fvedge.runtime.utils.files import write_atomically

CERTIFICATE_FILE_NAME = "server.pem"
SERVER_KEY_FILE_NAME = "server.key"
CLIENT_KEYS_DIRECTORY_NAME = "sites"
CERTIFICATE_VALIDITY_DAYS = 3650


def create_server_certificate(server_directory: Path, hosts: Sequence[str]) -> Path:
    """Initialize a server directory with a private key and a self-signed certificate.

    Args:
        server_directory: Created if necessary.
        hosts: The host names or IP addresses that clients connect to.

    Returns:
        The path of the certificate.

    Raises:
        ConflictError: The directory already contains a server key.
    """
    key_path, certificate_path = server_directory / SERVER_KEY_FILE_NAME, server_directory / CERTIFICATE_FILE_NAME
    if key_path.exists():
        raise ConflictError(f"{key_path} already exists, and clients trust its certificate; use another directory.")
    certificate, key = create_self_signed_certificate("fvedge federation", hosts, CERTIFICATE_VALIDITY_DAYS)
    (server_directory / CLIENT_KEYS_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    write_atomically(certificate_path, certificate)
    write_atomically(key_path, key, 0o600)
    return certificate_path


def create_client_key(name: str, output_directory: Path) -> tuple[Path, Path]:
    """Generate a client's key pair.

    Args:
        name: The client's name: 1 to 64 letters, digits, underscores or hyphens.
        output_directory: Created if necessary.

    Returns:
        The paths of NAME.key and NAME.pub.

    Raises:
        InvalidInputError: The name is invalid.
        ConflictError: NAME.key already exists.
    """
    _validate_client_name(name)
    private_path, public_path = output_directory / f"{name}.key", output_directory / f"{name}.pub"
    if private_path.exists():
        raise ConflictError(f"{private_path} already exists; use that key, or another name.")
    key = ec.generate_private_key(ec.SECP384R1())
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomically(public_path, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n")
    write_atomically(private_path, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), 0o600)
    return private_path, public_path


def register_client(server_directory: Path, public_key_path: Path) -> str:
    """Authorize a client to join the next run of the server.

    Args:
        server_directory: The output of `create_server_certificate`.
        public_key_path: The client's NAME.pub file.

    Returns:
        The client's name.

    Raises:
        InvalidInputError: The name is invalid.
        ConfigurationError: The key file or the server directory is invalid.
        ConflictError: The name is registered with another key, or the key with another name.
    """
    name, key = _validate_client_name(public_key_path.stem), read_public_key(public_key_path)
    registered_keys = read_registered_keys(server_directory)
    destination = server_directory / CLIENT_KEYS_DIRECTORY_NAME / f"{name}.pub"
    if registered_keys.get(name, key) != key:
        raise ConflictError(f"{name} is registered with another key; delete {destination} to replace it.")
    if other_names := [other for other, other_key in registered_keys.items() if other != name and other_key == key]:
        raise ConflictError(f"This key is already registered as {other_names[0]}; generate one key per client.")
    write_atomically(destination, public_key_path.read_bytes())
    return name


def read_registered_keys(server_directory: Path) -> dict[str, bytes]:
    """Return the PEM public key of each registered client, by name.

    Raises:
        ConfigurationError: `server_directory` is not initialized, or contains an invalid key.
    """
    if not (server_directory / SERVER_KEY_FILE_NAME).is_file():
        raise ConfigurationError(
            f"{server_directory} has no {SERVER_KEY_FILE_NAME}; initialize it with `fvedge federation init`."
        )
    paths = sorted((server_directory / CLIENT_KEYS_DIRECTORY_NAME).glob("[!.]*.pub"))
    return {_validate_client_name(path.stem): read_public_key(path) for path in paths}


def read_public_key(path: Path) -> bytes:
    """Read a client's .pub file, and return the output of `serialize_public_key`.

    Raises:
        ConfigurationError: The file is not an OpenSSH elliptic-curve public key.
    """
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_ssh_public_key(path.read_bytes().strip()), ec.EllipticCurvePublicKey):
            return serialize_public_key(key)
    raise ConfigurationError(f"{path} is not a valid .pub file; generate one with `fvedge federation key`.")


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read a client's .key file.

    Raises:
        ConfigurationError: The file is not an unencrypted OpenSSH elliptic-curve private key.
    """
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_ssh_private_key(path.read_bytes().strip(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise ConfigurationError(f"{path} is not a valid .key file; generate one with `fvedge federation key`.")


def serialize_public_key(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return a key as PEM, which is how Flower identifies a node."""
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def sign_data(private_key: ec.EllipticCurvePrivateKey, data: bytes) -> bytes:
    """Return the ECDSA signature of `data`."""
    return private_key.sign(data, ec.ECDSA(hashes.SHA384()))


def is_signature_valid(public_key: bytes, signature: bytes, data: bytes) -> bool:
    """Return whether `signature` is the output of `sign_data` for `data` and the owner of a PEM public key."""
    with suppress(InvalidSignature, ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(public_key), ec.EllipticCurvePublicKey):
            key.verify(signature, data, ec.ECDSA(hashes.SHA384()))
            return True
    return False


def compute_fingerprint(pem: bytes) -> str:
    """Return 128 bits of the SHA-256 of a PEM file, ignoring whitespace, in groups of four hexadecimal digits."""
    digest = hashlib.sha256(b"".join(pem.split())).hexdigest()
    return "-".join(digest[offset : offset + 4] for offset in range(0, 32, 4))


def _validate_client_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise InvalidInputError(
            f"A client name must be 1 to 64 letters, digits, _ or -, and not start with -, got {name!r}."
        )
    return name
