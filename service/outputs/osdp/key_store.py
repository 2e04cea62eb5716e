"""Storage of the secure channel base key (SCBK) that a panel has set."""

from pathlib import Path

from fvedge.runtime.errors import ConfigurationError, CorruptDatabaseError
from fvedge.runtime.gallery import GalleryStorage
from fvedge.runtime.utils.files import write_atomically

KEY_FILE_NAME = "osdp.scbk"
_ASSOCIATED_DATA = "osdp secure channel base key"


class KeyStore:
    """A file in the data directory, encrypted with the gallery key.

    Args:
        home: Data directory.
        gallery: The gallery in `home`.

    Attributes:
        path: Path of the file.
    """

    def __init__(self, home: Path, gallery: GalleryStorage) -> None:
        self.path = home / KEY_FILE_NAME
        self._cipher = gallery.store.cipher

    def read_key(self) -> bytes | None:
        """Return the 16-byte key, or None if the file does not exist.

        Raises:
            ConfigurationError: The file is unreadable or corrupt. This must not enable install mode.
        """
        try:
            return self._cipher.decrypt(self.path.read_bytes(), _ASSOCIATED_DATA)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigurationError(f"Cannot read {self.path} ({error.strerror}); check its permissions.") from error
        except CorruptDatabaseError:
            raise ConfigurationError(
                f"{self.path} is corrupt or belongs to another gallery; delete it, and pair with osdp.install_mode."
            ) from None

    def write_key(self, key: bytes) -> None:
        """Replace the key atomically, and flush it to disk. Raises `OSError` on failure."""
        write_atomically(self.path, self._cipher.encrypt(key, _ASSOCIATED_DATA), 0o600)
