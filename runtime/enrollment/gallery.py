"""The public `Gallery`: gallery storage, plus the operations that need a model."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from fvedge.runtime.access import AccessGroups
from fvedge.runtime.enrollment.integrity import check_fingers
from fvedge.runtime.enrollment.reindex import rebuild_templates
from fvedge.runtime.enrollment.removals import compute_signatures
from fvedge.runtime.enrollment.restore import RestoreReport, restore_backup
from fvedge.runtime.errors import ModelError, UnknownPersonError
from fvedge.runtime.extraction import PREPROCESSING_VERSION, Extractor
from fvedge.runtime.gallery import (
    Finger,
    GalleryStorage,
    Key,
    PathLike,
    Person,
    changes,
    clean_label,
    open_directory,
    open_in_memory,
)
from fvedge.runtime.inference import BUNDLED_MODEL, NOT_DEPLOYABLE_KEY, Model


class Gallery(GalleryStorage):
    """The enrolled people, their model and the event log. Safe for concurrent use by threads and processes.

    >>> with Gallery("/var/lib/door") as gallery:
    ...     gallery.update("ada", card=1234, valid_until=date(2030, 6, 30))

    Args:
        home: The directory in which the gallery is opened or created. None creates an in-memory gallery.
        key: The encryption key as bytes, or the path of its file. None uses gallery.key in `home`.
        model: The model of a new gallery. None uses the bundled model.
        preload: Load and authenticate every record now. False suits a short-lived process: a large gallery opens
            faster, and each record is loaded when it is first needed.

    Raises:
        ModelError: `model` is marked as not deployable.
        DecryptionError: The key is missing or incorrect.
        StorageError: The files are inaccessible or corrupt.
    """

    def __init__(
        self, home: PathLike | None = None, *, key: Key | None = None, model: Model | None = None, preload: bool = True
    ) -> None:
        if model:
            _check_deployable(model)

        def read_initial_model() -> bytes:
            return model.data if model else BUNDLED_MODEL.read_bytes()

        if home is None:
            super().__init__(*open_in_memory(read_initial_model(), PREPROCESSING_VERSION))
        else:
            store, log_database = open_directory(Path(home), key, read_initial_model, PREPROCESSING_VERSION)
            super().__init__(store, log_database, Path(home), preload)

    @property
    def groups(self) -> AccessGroups:
        """The access groups."""
        return AccessGroups(self)

    def remove(
        self, who: str | Person, finger: str | Finger | None = None, *, expected_revision: int | None = None
    ) -> None:
        """Delete a person or one finger, and overwrite the deleted data on disk.

        Args:
            who: The person.
            finger: One of the person's fingers or its label, or None to delete the person with all fingers.
            expected_revision: As for `update`.

        Raises:
            UnknownPersonError: The person or the finger is not enrolled.
            ConflictError: `expected_revision` is stale.
        """
        with self.store.write_transaction() as index:
            person = self._get_person_at_revision(who, expected_revision)
            if finger is None:
                changes.remove_record(self.store, person, compute_signatures(self.store, index.get_fingers(person.id)))
                return
            label = finger.label if isinstance(finger, Finger) else clean_label(finger)
            record = index.find_record(finger.id) if isinstance(finger, Finger) else index.find_finger(person.id, label)
            if not isinstance(record, Finger) or record.person_id != person.id:
                raise UnknownPersonError(f"{person.name} has no finger labeled {label!r}; see `fvedge gallery list`.")
            changes.remove_record(self.store, record, compute_signatures(self.store, [record]))

    def restore(self, path: PathLike, passphrase: str, *, replace: bool = False) -> RestoreReport:
        """Replace the gallery's contents with those of a backup file, in one transaction.

        The removals, suspensions and other restrictions that this gallery knows of remain in effect.

        Args:
            path: The backup file.
            passphrase: The passphrase that it was written with.
            replace: Proceed even if anyone has ever been enrolled in this gallery.

        Returns:
            The revocations that were kept, and whether later ones can be known.

        Raises:
            InvalidInputError: The file is truncated, or is not a backup.
            DecryptionError: The passphrase is incorrect, or the file is corrupt.
            ConflictError: The gallery has been used, and `replace` is false.
        """
        with GalleryStorage.from_backup(path, passphrase) as source:
            return self.restore_from(source, replace=replace)

    def restore_from(self, source: GalleryStorage, *, replace: bool = False) -> RestoreReport:
        """Like `restore`, with a backup that `from_backup` has already opened as `source`."""
        return restore_backup(self.store, source.store, replace=replace)

    def check(self) -> list[Finger]:
        """Authenticate every stored row, rebuild corrupt templates from their frames, and truncate the write-ahead log.

        Returns:
            The fingers that have no template for the current model, and must be enrolled again.

        Raises:
            CorruptDatabaseError: The file, a finger's frames or an event fails its integrity check.
        """
        unusable_fingers = check_fingers(self.store)
        self.store.database.truncate_wal()
        self.log.check()
        return unusable_fingers

    def use_model(
        self, model: Model | PathLike | None, *, backend: str | None = None, force: bool = False
    ) -> list[Finger]:
        """Rebuild every template with another model, and switch atomically. Running recognizers switch too.

        Args:
            model: A model or its path. None selects the bundled model.
            backend: The backend that extracts the templates. None selects the fastest available.
            force: Switch even if the model fails to acquire some fingers from their stored frames.

        Returns:
            The fingers that have no template for the model, and must be enrolled again.

        Raises:
            ModelError: The model is invalid or not deployable, or fails to acquire a finger and `force` is false.
                The gallery is unchanged.
        """
        model = model if isinstance(model, Model) else Model.load(model)
        _check_deployable(model)
        with closing(Extractor(model, backend)) as extractor:
            return rebuild_templates(self.store, extractor, force=force)


def describe_deployment_failure(metadata: Mapping[str, str]) -> str | None:
    """Return a sentence with the checks that a model failed, from its metadata, or None if it is deployable."""
    if (failure := metadata.get(NOT_DEPLOYABLE_KEY)) is None:
        return None
    if failure == "yes":  # release 0.1.0 does not store the check
        failure = "it could accept impostors or non-finger images"
    return f"The model is not deployable: {failure}."


def _check_deployable(model: Model) -> None:
    if description := describe_deployment_failure(model.metadata):
        raise ModelError(f"{description} Keep the current model.")
