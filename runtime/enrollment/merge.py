"""Idempotent import of another gallery: the record merge, plus the checks that compare fingers."""

from collections.abc import Iterator
from dataclasses import replace

from fvedge.runtime.enrollment.captures import Captures
from fvedge.runtime.enrollment.duplicates import DuplicateFingerError, check_other_people, find_own_finger
from fvedge.runtime.enrollment.enroll import split_into_batches
from fvedge.runtime.enrollment.removals import match_removals
from fvedge.runtime.enrollment.stored_templates import read_frames, read_templates
from fvedge.runtime.enrollment.template_cache import TemplateCache
from fvedge.runtime.errors import EnrollmentRejectedError
from fvedge.runtime.gallery import Finger, ImportReport, Person, RecordIndex, RecordMerger, Store
from fvedge.runtime.utils.progress import track_progress


def merge_gallery(
    cache: TemplateCache, source: Store, selection: RecordIndex | None = None, reason: str = "import"
) -> ImportReport:
    """Import tombstones, people, site records and fingers.

    Removals and suspensions are committed before any finger, so that an interrupted import fails secure.

    Args:
        cache: The templates of the target gallery. Do not hold its lock.
        source: The gallery or backup to import.
        selection: The records of `source` to import, including the owner of each finger. None selects all.
        reason: The cause to log with each change.

    Returns:
        The changes made, the records skipped, and the conflicts.

    Raises:
        StorageError: Either gallery is inaccessible or corrupt.
    """
    merger = RecordMerger(cache.store, reason)
    with source.read_transaction():
        with cache.write_transaction():
            fingers = _merge_all_but_new_fingers(cache, source, selection or source.index, merger)
        for batch in split_into_batches(track_progress(fingers, "Importing", "finger")):
            captures = [_read_captures(source, finger) for finger in batch]
            with cache.write_transaction() as index:
                # The source has already distinguished its own fingers from each other.
                may_be_duplicate = not index.fingers.keys() <= source.index.fingers.keys()
                for finger, finger_captures in zip(batch, captures, strict=True):
                    try:
                        _import_finger(cache, source, merger, finger, finger_captures, may_be_duplicate)
                    except EnrollmentRejectedError as error:
                        merger.report.skipped.append(f"{finger.person}, {finger.label}: {error}")
                        if isinstance(error, DuplicateFingerError):
                            merger.report.duplicates.append((finger, error.enrolled_finger))
    return merger.report


def _merge_all_but_new_fingers(
    cache: TemplateCache, source: Store, remote: RecordIndex, merger: RecordMerger
) -> list[Finger]:
    """Return the fingers whose captures remain to be imported."""
    store, local = cache.store, cache.store.index
    local_matches, remote_matches = match_removals(store, source, store), match_removals(source, store, store, remote)
    merger.merge_records([*remote.tombstones.values(), *local_matches.records, *remote_matches.records])
    cache.synchronize_templates()
    people, fingers = dict(remote.people), dict(remote.fingers)
    for finger, local_finger in _find_independent_enrollments(cache, source, remote):
        owner = people[finger.person_id]
        people[owner.id] = replace(owner, alias_ids=(*owner.alias_ids, local_finger.person_id))
        fingers[finger.id] = replace(finger, alias_ids=(*finger.alias_ids, local_finger.id))
    merger.merge_records([*people.values(), *remote.site_records.values(), *fingers.values()])
    local_matches.report_suspects(store, merger, suspend_namesakes=False)
    remote_matches.report_suspects(store, merger, suspend_namesakes=True)
    for person in remote.people.values():
        if not local.find_person(person):
            merger.report.skipped.append(
                f"{person.name}: removed from this gallery; enroll them here to restore access."
            )
    return [finger for finger in fingers.values() if merger.needs_captures(finger)]


def _find_independent_enrollments(
    cache: TemplateCache, source: Store, selection: RecordIndex
) -> Iterator[tuple[Finger, Finger]]:
    """Yield each (remote, local) pair of records of one finger whose owners have the same id or a similar name."""
    local, remote = cache.store.index, source.index
    for finger in selection.fingers.values():
        owner = selection.people[finger.person_id]
        owner_versions = local.find_versions(owner)
        if local.find_versions(finger) or not all(isinstance(version, Person) for version in owner_versions):
            continue
        candidate_ids = [
            person.id
            for person in (*owner_versions, *local.find_similar_people(owner.name))
            if not all(map(remote.find_versions, local.get_fingers(person.id)))
        ]
        if not candidate_ids:
            continue
        try:
            templates = _read_captures(source, finger).get_templates(cache.extractor)
        except EnrollmentRejectedError:  # reported when the finger is imported
            continue
        for person_id in dict.fromkeys(candidate_ids):
            if (local_finger := find_own_finger(cache, person_id, templates)) and not remote.find_versions(
                local_finger
            ):
                yield finger, local_finger
                break


def _read_captures(source: Store, finger: Finger) -> Captures:
    templates = read_templates(source, finger)
    return Captures(read_frames(source, finger), templates, source.template_version.model_digest if templates else None)


def _import_finger(
    cache: TemplateCache,
    source: Store,
    merger: RecordMerger,
    finger: Finger,
    captures: Captures,
    may_be_duplicate: bool,
) -> None:
    index = cache.store.index
    owner = index.find_record(finger.person_id)
    if not (isinstance(owner, Person) and merger.needs_captures(finger)):
        return
    templates = captures.get_templates(cache.extractor)
    if not (previous_versions := index.find_versions(finger)) and may_be_duplicate:
        check_other_people(cache, owner.id, templates, accepted_ids=source.index.fingers)
    merger.merge_finger(finger, captures.frames, [template.pack() for template in templates])
    for version in previous_versions:
        cache.fingers.remove_finger(version.id)
    cache.fingers.add_finger(index.fingers[finger.id], templates)
