"""The integrity check of a gallery, which also rebuilds corrupt templates from their frames."""

from contextlib import closing

from fvedge.runtime.enrollment.stored_templates import extract_templates, read_frames, read_packed_templates
from fvedge.runtime.enrollment.template_cache import load_stored_model
from fvedge.runtime.errors import CorruptDatabaseError
from fvedge.runtime.extraction import PREPROCESSING_VERSION, Extractor
from fvedge.runtime.gallery import Finger, Store, TemplateVersion, changes
from fvedge.runtime.gallery.database import create_corruption_error
from fvedge.runtime.utils.progress import show_elapsed_time, track_progress


def check_fingers(store: Store) -> list[Finger]:
    """Authenticate the model and each finger's rows, and repair what the frames allow.

    Args:
        store: The gallery.

    Returns:
        The fingers that still have no template.

    Raises:
        CorruptDatabaseError: The file, the model or a finger's frames are corrupt.
    """
    fingers_without_templates, fingers_with_corrupt_frames = [], []
    with store.read_transaction() as index:
        with show_elapsed_time("Checking the file"):
            if store.database.query_value("PRAGMA quick_check") != "ok":
                raise create_corruption_error(store.database.name)
        store.read_model()
        for finger in track_progress(list(index.fingers.values()), "Checking", "finger"):
            if not read_packed_templates(store, finger):
                fingers_without_templates.append(finger)
            try:
                store.read_frames(finger.id)
            except CorruptDatabaseError:
                fingers_with_corrupt_frames.append(finger)
    unusable_fingers = _repair_templates(store, fingers_without_templates) if fingers_without_templates else []
    if fingers_with_corrupt_frames:
        names = ", ".join(f"{finger.person}'s {finger.label}" for finger in fingers_with_corrupt_frames[:10])
        raise CorruptDatabaseError(
            f"The frames of {len(fingers_with_corrupt_frames)} finger(s) are corrupt ({names}); enroll them again."
        )
    return unusable_fingers


def _repair_templates(store: Store, fingers: list[Finger]) -> list[Finger]:
    unusable_fingers = []
    with closing(Extractor(load_stored_model(store), "cpu")) as extractor:
        version = TemplateVersion(extractor.model.digest, PREPROCESSING_VERSION)
        for finger in track_progress(fingers, "Repairing", "finger"):
            with store.write_transaction() as index:
                if finger.id not in index.fingers:
                    continue
                templates = extract_templates(read_frames(store, finger), extractor)
                store.write_templates(finger.id, version, [template.pack() for template in templates])
                if templates:
                    changes.log_change(store, "repaired", finger)
                else:
                    unusable_fingers.append(finger)
    return unusable_fingers
