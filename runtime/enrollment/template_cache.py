"""A gallery's model and templates, loaded for inference and synchronized with the database."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from fvedge.runtime.accelerator import create_extractor
from fvedge.runtime.enrollment.loaded_fingers import LoadedFingers
from fvedge.runtime.enrollment.reindex import rebuild_templates
from fvedge.runtime.errors import FvedgeError, ModelError, StorageError
from fvedge.runtime.extraction import PREPROCESSING_VERSION, Extractor, Template
from fvedge.runtime.gallery import Person, RecordIndex, Store
from fvedge.runtime.inference import Model
from fvedge.runtime.matching import Match
from fvedge.runtime.utils.progress import track_progress


class TemplateCache:
    """The extractor and the fingers of one gallery. Hold `lock` and call `refresh` before using either.

    Construction rebuilds the stored templates if they have another preprocessing version.

    Args:
        store: The gallery.
        lock: The reentrant inference lock. Acquire it before the store's database lock, never after.
        model: The gallery's model.
        backend: Backend names, or None for the fastest available.
        engine_directory: The cache directory for TensorRT engines.
        background_build: Run on the CPU while a TensorRT engine is built.
        preload: Load the fingers now. Otherwise `load_fingers` or `write_transaction` loads them.

    Attributes:
        extractor: Runs the gallery's model. Replaced when the model changes.
        fingers: The loaded fingers. Replaced when the model changes, and by `load_fingers`.
    """

    def __init__(
        self,
        store: Store,
        lock: AbstractContextManager[object],
        model: Model,
        backend: str | None,
        engine_directory: Path | None,
        background_build: bool,
        preload: bool = True,
    ) -> None:
        self.store = store
        self.lock = lock
        self._extractor_options = backend, engine_directory, background_build
        self._preload = self._needs_all_fingers = preload
        self._revision = -1
        self._index: RecordIndex | None = None  # the one that was last synchronized
        if store.template_version.preprocessing_version != PREPROCESSING_VERSION:
            with closing(Extractor(model, backend, engine_directory)) as extractor:
                rebuild_templates(store, extractor, force=True)
        self.extractor = create_extractor(model, *self._extractor_options)
        self._reset_fingers()
        self.refresh()

    def refresh(self) -> None:
        """Load the changes that any process has committed, and recalibrate the matcher if necessary.

        Raises:
            StorageError: The gallery is unreadable, or another release has rebuilt it.
            ModelError: The gallery has switched to a model that this release cannot run.
        """
        if not self.store.is_current(self._revision):
            self.synchronize_templates()
            self.fingers.matcher.update_calibration()

    def load_fingers(self, person: Person | None = None) -> None:
        """Load what the verification of `person` needs, or with None all fingers. It can replace `extractor`."""
        if self._needs_all_fingers:
            return
        with self.store.read_transaction():
            self._synchronize_model()
            self._reset_fingers()
            is_loaded = person is not None and self.fingers.load_person(person.id)
        if is_loaded:
            self.fingers.finish_loading(preload=False)
        else:
            self._needs_all_fingers, self._revision = True, -1
            self.refresh()

    def identify_template(self, template: Template, excluded_person_id: int | None = None) -> Match | None:
        """Call `Matcher.identify`, again if a candidate's templates were unreadable."""
        excluded_person = None if excluded_person_id is None else str(excluded_person_id)
        return self._find_match(self.fingers.matcher.identify, template, excluded_person)

    def verify_template(self, template: Template, person_id: int) -> Match | None:
        """Call `Matcher.verify`, again if one of the person's templates was unreadable."""
        return self._find_match(self.fingers.matcher.verify, template, str(person_id))

    @contextmanager
    def write_transaction(self) -> Iterator[RecordIndex]:
        """Open a write transaction on the store, with `lock` held and all fingers loaded."""
        with self.lock:
            self.load_fingers()
        with self.store.write_transaction(self.lock) as index:
            self.synchronize_templates()
            yield index

    def synchronize_templates(self) -> None:
        """Make the extractor and the loaded fingers agree with the store's index. Hold `lock`."""
        with self.store.read_transaction() as index:
            if self.store.revision == self._revision:
                return
            self._synchronize_model()
            if self._needs_all_fingers:
                self._synchronize_fingers(index)
            self._revision = self.store.revision
        self.fingers.finish_loading(self._preload)

    def _synchronize_model(self) -> None:
        store = self.store
        if (stored_version := store.template_version.preprocessing_version) != PREPROCESSING_VERSION:
            raise StorageError(
                f"Another release of fvedge has rebuilt the gallery with preprocessing version {stored_version}, "
                f"expected {PREPROCESSING_VERSION}; restart this program."
            )
        if store.template_version.model_digest != self.extractor.model.digest:
            previous_extractor = self.extractor
            self.extractor = create_extractor(load_stored_model(store), *self._extractor_options)
            previous_extractor.close()
            self._reset_fingers()

    def _synchronize_fingers(self, index: RecordIndex) -> None:
        if self._index is None:
            self._reset_fingers()  # An earlier attempt may have failed midway.
            self.fingers.load_gallery()
        elif index is self._index:
            self._update_fingers(index, set(index.changed_finger_ids))
        else:  # after a rollback
            self._update_fingers(index, index.fingers.keys() | self.fingers.owner_ids.keys())
        index.changed_finger_ids.clear()
        self._index = index

    def _update_fingers(self, index: RecordIndex, finger_ids: set[int]) -> None:
        owner_ids, new_fingers = self.fingers.owner_ids, []
        for finger_id in finger_ids:
            finger = index.find_finger_by_id(finger_id)
            if finger_id in owner_ids and (finger is None or finger.person_id != owner_ids[finger_id]):
                self.fingers.remove_finger(finger_id)  # A merge can change the owner's id.
            if finger and finger_id not in owner_ids:
                new_fingers.append(finger)
        new_fingers.sort(key=lambda finger: (finger.enrolled_at, finger.id))  # approximates the order on disk
        for finger in track_progress(new_fingers, "Loading", "finger"):
            self.fingers.load_finger(finger.id)

    def _find_match(self, search: Callable[..., Match | None], template: Template, person: str | None) -> Match | None:
        match = search(template, person)
        while self.fingers.reload_unreadable_fingers():
            match = search(template, person)
        return match

    def _reset_fingers(self) -> None:
        self.fingers, self._index = LoadedFingers(self.store, self.extractor), None


def load_stored_model(store: Store) -> Model:
    """Load the model that is stored in a gallery.

    Args:
        store: The gallery.

    Returns:
        The validated model.

    Raises:
        ModelError: This release cannot run it.
    """
    with store.read_transaction():
        model_data = store.read_model()
    try:
        return Model(model_data)
    except FvedgeError as error:
        raise ModelError(
            "This release cannot run the gallery's model; upgrade fvedge, or run `fvedge gallery use-model bundled`."
        ) from error
