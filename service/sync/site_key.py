"""The site key, under which everything on the server is encrypted, and a device's copy of it."""

import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from fvedge.runtime.errors import ConfigurationError, CorruptDatabaseError
from fvedge.runtime.gallery import Cipher, GalleryStorage
from fvedge.runtime.utils.files import write_atomically

KEY_FILE_NAME = "sync.key"

# These strings, and those in `SiteCipher`, are part of the stored format.
_SALT = b"fvedge site 1"
_KEY_FILE_ASSOCIATED_DATA = "site key"
_PADDING_BLOCK_BYTES = 512


class SiteCipher:
    """Encrypts the values on the server, and derives the names of its buckets and keys.

    Args:
        secret: The site key.

    Attributes:
        site_id: A public identifier, so that one server can host several sites.
    """

    def __init__(self, secret: bytes) -> None:
        self._cipher = Cipher(secret, _SALT, "The sync server's data")
        self.site_id = self._cipher.compute_mac("site id").hex()[:16]

    def derive_key(self, record_id: int) -> str:
        """Return the server's key for a record id. Some ids are hashes of names, so the server must not see them."""
        return self._cipher.compute_mac(f"key {record_id}").hex()

    def hash_record(self, encoded_record: bytes) -> int:
        """Return a 128-bit keyed hash. The XOR of those of all records is the site's digest."""
        return int.from_bytes(self._cipher.compute_mac(f"digest {encoded_record.decode()}"), "big")

    def encrypt_value(self, plaintext: bytes, bucket: str, key: str) -> bytes:
        """Encrypt a value that is valid only in `bucket` under `key`. Padding hides the length of names."""
        padding = b"\x80" + bytes(-(len(plaintext) + 1) % _PADDING_BLOCK_BYTES)
        return self._cipher.encrypt(plaintext + padding, f"{bucket} {key}")

    def decrypt_value(self, ciphertext: bytes | None, bucket: str, key: str) -> bytes | None:
        """Return the plaintext, or None unless `encrypt_value` produced `ciphertext` for `bucket` and `key`."""
        try:
            return self._cipher.decrypt(ciphertext or b"", f"{bucket} {key}").rstrip(b"\0")[:-1]
        except CorruptDatabaseError:
            return None


@dataclass(frozen=True)
class Membership:
    """A device's membership of a site. It is stored in the data directory, encrypted with the gallery key.

    Attributes:
        secret: The site key, in hexadecimal.
        replica_count: The number of cluster nodes that store each bucket.
        device_id: Identifies this device in the site. Names need not be unique.
    """

    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    replica_count: int = 1
    device_id: str = field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def read_file(cls, home: Path, gallery: GalleryStorage) -> "Membership":
        """Read the membership of the gallery in `home`.

        Raises:
            ConfigurationError: The file is missing, unreadable or corrupt.
        """
        path = home / KEY_FILE_NAME
        try:
            return cls(**json.loads(gallery.store.cipher.decrypt(path.read_bytes(), _KEY_FILE_ASSOCIATED_DATA)))
        except OSError as error:
            raise ConfigurationError(
                f"Cannot read {path} ({error.strerror}); run `fvedge sync join`, or remove the [sync] section."
            ) from error
        except CorruptDatabaseError:
            raise ConfigurationError(
                f"{path} is corrupt or belongs to another gallery; run `fvedge sync join --replace`."
            ) from None

    def write_file(self, home: Path, gallery: GalleryStorage) -> None:
        """Store the membership atomically. Raises `OSError` on failure."""
        ciphertext = gallery.store.cipher.encrypt(json.dumps(vars(self)).encode(), _KEY_FILE_ASSOCIATED_DATA)
        write_atomically(home / KEY_FILE_NAME, ciphertext, 0o600)

    def create_cipher(self) -> SiteCipher:
        """Return the cipher of the site."""
        return SiteCipher(bytes.fromhex(self.secret))
