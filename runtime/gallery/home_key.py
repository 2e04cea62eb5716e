"""The gallery key in the home directory, either sealed to the TPM or as a plain file."""

import os
from pathlib import Path

from fvedge.runtime.errors import ConflictError, DecryptionError
from fvedge.runtime.gallery.database import translate_os_errors
from fvedge.runtime.gallery.encryption import KEY_BYTES, read_key
from fvedge.runtime.gallery.tpm import DEVICE_PATH, unseal_secret
from fvedge.runtime.utils.files import lock_directory, write_atomically

KEY_FILE = "gallery.key"
SEALED_KEY_FILE = "gallery.tpm"


def generate_key() -> bytes:
    """Return a new random gallery key, in hexadecimal."""
    return os.urandom(KEY_BYTES).hex().encode()


def write_sealed_key(home: Path, sealed_secret: bytes) -> None:
    """Store the sealed key of a gallery that is about to be created.

    Args:
        home: The home directory, which is created if necessary.
        sealed_secret: The output of `tpm.seal_secret`.

    Raises:
        ConflictError: `home` already has a key.
        StorageError: The directory is inaccessible.
    """
    with translate_os_errors(home):
        home.mkdir(0o700, parents=True, exist_ok=True)
        with lock_directory(home):
            if (home / KEY_FILE).exists() or (home / SEALED_KEY_FILE).exists():
                raise ConflictError(f"Another process has created a key in {home}; run this command again.")
            write_atomically(home / SEALED_KEY_FILE, sealed_secret, 0o600)


def read_sealed_key(home: Path) -> bytes:
    """Unseal the key of a gallery with the TPM.

    Args:
        home: A home directory that contains `SEALED_KEY_FILE`.

    Returns:
        The secret.

    Raises:
        DecryptionError: The TPM is inaccessible, or is not the one that sealed the key.
    """
    path = home / SEALED_KEY_FILE
    try:
        return unseal_secret(path.read_bytes())
    except DecryptionError as error:
        raise DecryptionError(
            f"Cannot unseal {path} ({error}); check that this user can access {DEVICE_PATH}. "
            "If the TPM was cleared or replaced, restore a backup into a new directory."
        ) from None


def load_home_key(home: Path, *, may_generate: bool) -> bytes:
    """Return the key that a home directory contains. The caller holds the directory lock.

    Args:
        home: The home directory.
        may_generate: Write a new `KEY_FILE` if there is no key.

    Raises:
        DecryptionError: The key is missing or cannot be read.
    """
    if (home / SEALED_KEY_FILE).exists():
        return read_sealed_key(home)
    if not (key_path := home / KEY_FILE).exists():
        if not may_generate:
            raise DecryptionError(f"{key_path} does not exist; pass the gallery's key with --key-file.")
        write_atomically(key_path, generate_key(), 0o600)
    return read_key(key_path)
