"""The gallery operations that do not run a model."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias, TypeVar

from fvedge.runtime.gallery import changes
from fvedge.runtime.gallery.backup import open_backup, write_backup
from fvedge.runtime.gallery.database import Database, translate_os_errors
from fvedge.runtime.gallery.event_log import EventLog, EventTable
from fvedge.runtime.gallery.format1 import LOG_SCHEMA
from fvedge.runtime.gallery.frame_codec import decode_frame
from fvedge.runtime.gallery.people import PersonRegistry
from fvedge.runtime.gallery.records import Finger
from fvedge.runtime.gallery.store import Store
from fvedge.runtime.utils.arrays import Array

PathLike: TypeAlias = str | os.PathLike[str]
_Self = TypeVar("_Self", bound="GalleryStorage")


class GalleryStorage(PersonRegistry):
    """People, frames, templates, the model file and the log. It is the base class of `fvedge.runtime.Gallery`.

    It is safe for concurrent use by threads and processes. Any method can raise `StorageError`.

    Args:
        store: The gallery database.
        log_database: The database of access events.
        home: The directory that contains both, if any.
        preload: Load and authenticate every record now, instead of when it is needed.

    Attributes:
        home: The home directory, or None for an in-memory gallery or a backup.
        log: The event log.
    """

    def __init__(self, store: Store, log_database: Database, home: Path | None = None, preload: bool = True) -> None:
        super().__init__(store)
        self.home = home
        self.log = EventLog(store.change_events, EventTable(log_database, store.cipher))
        store.open_index(preload)

    @classmethod
    def from_backup(cls: type[_Self], path: PathLike, passphrase: str) -> _Self:
        """Open a backup file.

        Args:
            path: The backup file.
            passphrase: The passphrase that it was written with.

        Returns:
            A read-only gallery.

        Raises:
            InvalidInputError: The file is truncated, or is not a backup.
            DecryptionError: The passphrase is incorrect, or the file is corrupt.
        """
        gallery = cls.__new__(cls)  # The constructor of a subclass opens a directory.
        with translate_os_errors(path):
            GalleryStorage.__init__(gallery, open_backup(Path(path), passphrase), Database.create(None, LOG_SCHEMA))
        return gallery

    @property
    def model_digest(self) -> str:
        """SHA-256 of the gallery's model.onnx, in hexadecimal."""
        with self.store.read_transaction():
            return self.store.template_version.model_digest

    def read_model(self) -> bytes:
        """Return the contents of the gallery's model.onnx."""
        with self.store.read_transaction():
            return self.store.read_model()

    @property
    def keep_images(self) -> bool:
        """Whether enrollment frames are stored, from which the templates can be extracted again."""
        with self.store.read_transaction():
            return self.store.keep_images

    def set_keep_images(self, keep_images: bool) -> None:
        """Set whether this gallery stores enrollment frames.

        Args:
            keep_images: False also erases the stored frames. A change of model then requires enrolling again.
        """
        with self.store.write_transaction():
            if keep_images != self.store.keep_images:
                old_value, new_value = ("false", "true") if keep_images else ("true", "false")
                self.store.set_keep_images(keep_images)
                changes.log_change(
                    self.store, "configured", detail="keep_images", old_value=old_value, new_value=new_value
                )

    def captures(self) -> Iterator[tuple[Finger, list[Array]]]:
        """Iterate over the stored enrollment frames, for training.

        Yields:
            Each finger that has frames, by person and label, with uint8 arrays of shape (height, width).
        """
        for finger in sorted(self.fingers(), key=lambda finger: (finger.person, finger.label)):
            with self.store.read_transaction() as index:
                frames = self.store.read_frames(finger.id) if finger.id in index.fingers else []
            if frames:
                yield finger, [decode_frame(frame) for frame in frames]

    def backup(self, path: PathLike, passphrase: str, *, force: bool = False) -> None:
        """Write the people, frames, templates, model and log to one encrypted file.

        Args:
            path: The output file. An earlier backup of this gallery is replaced atomically.
            passphrase: At least 8 characters. The gallery key is not needed to read the backup.
            force: Also replace a backup of another gallery.

        Raises:
            InvalidInputError: The passphrase is too short.
            ConflictError: `path` is not a backup, or is another gallery's and `force` is false.
        """
        with translate_os_errors(path):
            write_backup(self.store, self.log, Path(path), passphrase, force=force)

    def close(self) -> None:
        """Close both databases."""
        self.store.database.close()
        self.log.access_events.database.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
