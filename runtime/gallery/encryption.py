"""Key loading and authenticated encryption of gallery rows."""

import hashlib
import os
import re
from pathlib import Path
from typing import TypeAlias

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fvedge.runtime.errors import DecryptionError
from fvedge.runtime.gallery.database import create_corruption_error
from fvedge.runtime.gallery.format1 import HKDF_INFO

Key: TypeAlias = bytes | str | os.PathLike[str]  # the secret as bytes, or the path of a key file

KEY_BYTES = 32
MIN_KEY_BYTES = 16
MAX_KEY_BYTES = 4096
_MIN_DISTINCT_BYTES = 22
_NONCE_BYTES = 12
_MAC_BYTES = 16


def read_key(key: Key) -> bytes:
    """Load and validate a gallery key.

    Args:
        key: The secret as bytes, or the path of a file that contains it.

    Returns:
        The secret, without leading or trailing whitespace.

    Raises:
        DecryptionError: The file cannot be read, or the length of the secret is out of range.
    """
    if not isinstance(key, bytes):
        try:
            with Path(key).open("rb") as file:
                key = file.read(MAX_KEY_BYTES + 1)
        except OSError as error:
            # The message omits the path, because the caller may have passed the secret itself as a str.
            raise DecryptionError(f"Cannot read the key file ({error.strerror}); check its path.") from None
    if len(key) > MAX_KEY_BYTES or len(key.strip()) < MIN_KEY_BYTES:
        length = f"more than {MAX_KEY_BYTES}" if len(key) > MAX_KEY_BYTES else len(key.strip())
        raise DecryptionError(
            f"key must have {MIN_KEY_BYTES} to {MAX_KEY_BYTES} bytes, got {length}; "
            f"generate {KEY_BYTES} random bytes with `openssl rand -hex {KEY_BYTES}`."
        )
    return key.strip()


def is_random_key(secret: bytes) -> bool:
    """Return whether `secret` has the form of 32 or more random bytes, raw or in hexadecimal."""
    if re.fullmatch(rb"(?:[0-9a-fA-F]{2})+", secret):
        secret = bytes.fromhex(secret.decode())
    elif not re.search(rb"[\x00-\x08\x0e-\x1f]", secret):  # text in any ASCII-compatible encoding
        return False
    return len(secret) >= KEY_BYTES and len(set(secret)) >= _MIN_DISTINCT_BYTES


def stretch_passphrase(passphrase: bytes, salt: bytes) -> bytes:
    """Derive a 64-byte key with scrypt, which uses 128 MiB. Unlike other libraries, hashlib releases the GIL."""
    return hashlib.scrypt(passphrase, salt=salt, n=2**17, r=8, p=1, maxmem=2**28, dklen=2 * KEY_BYTES)


class Cipher:
    """AES-256-GCM and a keyed BLAKE2b MAC, under keys that HKDF derives for one gallery.

    Args:
        secret: The gallery key.
        salt: The gallery's random salt, which prevents a row of one gallery from being decrypted in another.
        database_name: Identifies the database in error messages.
    """

    def __init__(self, secret: bytes, salt: bytes, database_name: str) -> None:
        key_material = HKDF(SHA256(), 2 * KEY_BYTES, salt, HKDF_INFO).derive(secret)
        self._aes = AESGCM(key_material[:KEY_BYTES])
        self._mac_key = key_material[KEY_BYTES:]
        self._database_name = database_name

    def encrypt(self, plaintext: bytes, associated_data: str) -> bytes:
        """Return a random nonce followed by the ciphertext, which is bound to `associated_data`."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, plaintext, associated_data.encode())

    def decrypt(self, ciphertext: bytes, associated_data: str) -> bytes:
        """Authenticate and decrypt a column value.

        Args:
            ciphertext: The output of `encrypt`.
            associated_data: The value that was passed to `encrypt`.

        Returns:
            The plaintext.

        Raises:
            CorruptDatabaseError: The value is missing, was modified, or belongs to another row.
        """
        try:
            view = memoryview(ciphertext)
            return self._aes.decrypt(view[:_NONCE_BYTES], view[_NONCE_BYTES:], associated_data.encode())
        except (InvalidTag, TypeError, ValueError):
            raise create_corruption_error(self._database_name) from None

    def compute_mac(self, message: str) -> bytes:
        """Return the 16-byte MAC of `message`."""
        return hashlib.blake2b(message.encode(), key=self._mac_key, digest_size=_MAC_BYTES).digest()
