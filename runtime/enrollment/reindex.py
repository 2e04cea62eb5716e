"""Re-extraction of all templates from the stored frames."""

from fvedge.runtime.enrollment.stored_templates import extract_templates, read_frames
from fvedge.runtime.errors import ModelError
from fvedge.runtime.extraction import PREPROCESSING_VERSION, Extractor, Template
from fvedge.runtime.gallery import Finger, Store, TemplateVersion, changes
from fvedge.runtime.utils.progress import track_progress

BATCH_SIZE = 100  # fingers per write transaction
_DELETION_BATCH_SIZE = 10 * BATCH_SIZE


def rebuild_templates(store: Store, extractor: Extractor, *, force: bool) -> list[Finger]:
    """Migrate a gallery to the extractor's model and the current preprocessing version.

    New templates are staged next to the active ones in short transactions, so recognition and enrollment continue.
    A final transaction activates them.

    Args:
        store: The gallery.
        extractor: Runs the new model.
        force: Activate the new templates even if some fingers have none.

    Returns:
        The fingers that have no template, because they have no stored frame that the model acquires.

    Raises:
        ModelError: There is such a finger, and `force` is false. The gallery is unchanged.
    """
    version = TemplateVersion(extractor.model.digest, PREPROCESSING_VERSION)
    while True:
        with store.write_transaction() as index:
            if not (pending_ids := store.find_fingers_without_templates(version)):
                unusable = [finger for finger in index.fingers.values() if not store.read_templates(finger.id, version)]
                if version == store.template_version:
                    return unusable
                if force or not unusable:
                    store.write_model(extractor.model.data, PREPROCESSING_VERSION)
                    changes.log_change(store, "rebuilt", detail=f"model {version.model_digest[:12]}")
                    for finger in unusable:
                        changes.log_change(store, "unusable", finger)
                break
        _stage_templates(store, extractor, version, pending_ids)
    purge_inactive_templates(store)
    if unusable and not force:
        raise ModelError(
            f"The model fails to acquire {len(unusable)} enrolled finger(s) from stored frames, such as "
            f"{unusable[0].person}'s {unusable[0].label}, so the gallery is unchanged; use --force, and enroll those "
            "fingers again."
        )
    return unusable


def _stage_templates(store: Store, extractor: Extractor, version: TemplateVersion, finger_ids: list[int]) -> None:
    """Extract and store templates of `version`, skipping fingers that are removed concurrently."""
    batch: dict[int, list[Template]] = {}
    for finger_id in track_progress(finger_ids, "Rebuilding templates", "finger"):
        with store.read_transaction() as index:
            frames = read_frames(store, index.fingers[finger_id]) if finger_id in index.fingers else []
        batch[finger_id] = extract_templates(frames, extractor)
        if len(batch) == BATCH_SIZE or finger_id == finger_ids[-1]:
            with store.write_transaction() as index:
                for staged_id in batch.keys() & index.fingers.keys():
                    store.write_templates(staged_id, version, [template.pack() for template in batch[staged_id]])
            batch.clear()


def purge_inactive_templates(store: Store) -> None:
    """Erase the templates of every version but the active one, in short transactions."""
    has_more = True
    while has_more:
        with store.write_transaction():
            has_more = store.delete_inactive_templates(_DELETION_BATCH_SIZE)
    store.database.truncate_wal()
