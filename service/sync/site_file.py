"""The site file: everything that a device needs to join a site, encrypted with a passphrase."""

import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from fvedge.runtime.errors import CorruptDatabaseError, DecryptionError, InvalidInputError
from fvedge.runtime.gallery import Cipher, stretch_passphrase
from fvedge.runtime.utils.files import write_atomically

MIN_PASSPHRASE_LENGTH = 8

_MAGIC = b"fvedge site file 1\n"
_SALT_BYTES = 16
_MAX_FILE_BYTES = 2**20
_ASSOCIATED_DATA = "site file"


@dataclass(frozen=True)
class SiteFile:
    """The contents of a site file. The field names are part of the stored format.

    Attributes:
        secret: The site key, in hexadecimal.
        replica_count: The number of cluster nodes that store each bucket.
        servers: The servers' addresses.
        username: User name for the servers.
        password: Password for the servers.
        ca_certificates: The trusted certificates in PEM, or None for the system trust store.
        digest: The digest of the site's records at `time`.
        time: Unix time at which the file was written.
    """

    secret: str = field(repr=False)
    replica_count: int
    servers: list[str]
    username: str | None
    password: str | None = field(repr=False)
    ca_certificates: str | None
    digest: str = ""
    time: float = 0.0

    @classmethod
    def read_file(cls, path: Path, passphrase: str) -> "SiteFile":
        """Read and decrypt a site file.

        Raises:
            InvalidInputError: `path` is not a site file.
            DecryptionError: The passphrase is incorrect, or the file is corrupt.
        """
        with path.open("rb") as file:
            magic, salt, ciphertext = file.read(len(_MAGIC)), file.read(_SALT_BYTES), file.read(_MAX_FILE_BYTES)
        if magic != _MAGIC:
            raise InvalidInputError(f"{path} is not a site file; pass the file that `fvedge sync init` wrote.")
        try:
            return cls(**json.loads(_create_cipher(passphrase, salt).decrypt(ciphertext, _ASSOCIATED_DATA)))
        except CorruptDatabaseError:
            raise DecryptionError(f"The passphrase does not decrypt {path}; check it, and the file.") from None

    def write_file(self, path: Path, passphrase: str) -> None:
        """Write the file atomically, readable only by its owner. Raises `OSError` on failure."""
        salt = secrets.token_bytes(_SALT_BYTES)
        ciphertext = _create_cipher(passphrase, salt).encrypt(json.dumps(vars(self)).encode(), _ASSOCIATED_DATA)
        write_atomically(path, _MAGIC + salt + ciphertext, 0o600)


def check_new_site_file(path: Path, passphrase: str) -> None:
    """Raise `InvalidInputError` if `path` exists or has no directory, or if `passphrase` is too short."""
    if len(passphrase) < MIN_PASSPHRASE_LENGTH:
        raise InvalidInputError(f"The passphrase must have at least {MIN_PASSPHRASE_LENGTH} characters; extend it.")
    if path.exists() or not path.parent.is_dir():
        raise InvalidInputError(f"{path} exists, or its directory does not; specify a new file.")


def _create_cipher(passphrase: str, salt: bytes) -> Cipher:
    return Cipher(stretch_passphrase(passphrase.encode(errors="surrogateescape"), salt), salt, "The site file")
