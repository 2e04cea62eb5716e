"""Restoring a backup without undoing the revocations that the gallery knows of."""

from dataclasses import dataclass, field, replace

from fvedge.runtime.enrollment.reindex import purge_inactive_templates
from fvedge.runtime.enrollment.removals import match_removals
from fvedge.runtime.enrollment.stored_templates import read_frames, read_packed_templates
from fvedge.runtime.errors import ConflictError
from fvedge.runtime.gallery import Finger, Person, RecordMerger, Store, changes
from fvedge.runtime.gallery.records import get_record_ids, resolve_conflict
from fvedge.runtime.utils.progress import track_progress

_REASON = "restore"
_RESTRICTIONS = ("suspended", "valid_from", "valid_until", "groups")


@dataclass
class RestoreReport:
    """What a restore did not take from the backup, and what it cannot know.

    Attributes:
        backup_time: Unix time of the backup's newest event, or None if it has none.
        knows_later_changes: False if the gallery was unused, or shared no record with the backup. Anyone who was
            removed or suspended after `backup_time` then has access again.
        kept_revocations: One message for each removal, suspension, date or card that was kept instead of the backup's.
        conflicts: As in `ImportReport`.
    """

    backup_time: float | None
    knows_later_changes: bool
    kept_revocations: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)


def restore_backup(store: Store, source: Store, *, replace: bool) -> RestoreReport:
    """Replace a gallery's fingers and model in one transaction. An unused gallery also receives the backup's log.

    Args:
        store: The gallery to overwrite.
        source: The open backup.
        replace: Proceed even if `store` has records.

    Returns:
        The differences from the backup.

    Raises:
        ConflictError: `store` has records, and `replace` is false.
    """
    with store.write_transaction() as index, source.read_transaction() as backup:
        if index.records and not replace:
            raise ConflictError(
                "The gallery has records, and a restore would undo its later enrollments; "
                "merge the backup with `fvedge gallery import`, or restore with --replace."
            )
        newest_event = next(source.change_events.read_events(), None)
        is_related = any(map(index.find_versions, backup.records.values()))
        report = RestoreReport(newest_event.time if newest_event else None, is_related)
        store.write_model(source.read_model(), source.template_version.preprocessing_version)
        if index.records:
            _replace_records(store, source, report)
        else:
            store.change_events.import_events(track_progress(source.change_events.read_events(), "Restoring", "event"))
            store.keep_images &= source.keep_images
            for record in track_progress(backup.records.values(), "Restoring", "record"):
                store.put_record(record)
                if isinstance(record, Finger):
                    store.write_captures(record.id, read_frames(source, record), read_packed_templates(source, record))
        changes.log_change(store, "restored", detail=f"{len(index.people)} people")
    purge_inactive_templates(store)
    return report


def _replace_records(store: Store, source: Store, report: RestoreReport) -> None:
    index, backup, merger = store.index, source.index, RecordMerger(store, _REASON)
    removal_matches = match_removals(source, store, store)
    fingers = [_add_known_aliases(store, finger) for finger in backup.fingers.values()]
    _discard_later_records(store, source)
    merger.merge_records(removal_matches.records)
    merger.merge_records(record for record in backup.records.values() if not isinstance(record, Finger))
    removal_matches.report_suspects(store, merger, suspend_namesakes=True)
    for finger in track_progress(fingers, "Restoring", "finger"):
        frames, templates = read_frames(source, finger), read_packed_templates(source, finger)
        if finger.id in index.fingers:
            store.write_captures(finger.id, frames, templates)
        merger.merge_finger(finger, frames, templates)
        if finger.id not in index.fingers and index.find_person(backup.people[finger.person_id]):
            report.kept_revocations.append(f"{finger.person}'s {finger.label} stays removed.")
    for person in backup.people.values():
        if not (current := index.find_person(person)):
            report.kept_revocations.append(f"{person.name} stays removed.")
        elif attributes := _restore_attributes(store, current, person):
            report.kept_revocations.append(f"{person.name} keeps the later value of {', '.join(attributes)}.")
    report.conflicts = merger.report.conflicts


def _add_known_aliases(store: Store, finger: Finger) -> Finger:
    """Keep the ids of a later enrollment of the finger, so that a removal of that one still applies."""
    ids = {record_id for record in (finger, *store.index.find_versions(finger)) for record_id in get_record_ids(record)}
    return replace(finger, alias_ids=tuple(sorted(ids - {finger.id})))


def _discard_later_records(store: Store, source: Store) -> None:
    """Delete what the backup lacks. A restricted person is kept, and a suspended one's fingers, for later imports."""
    for finger in list(store.index.fingers.values()):
        is_kept = store.index.people[finger.person_id].suspended and not source.index.find_versions(finger)
        if not is_kept and finger.id not in source.index.fingers:
            store.delete_record(finger)
            changes.log_change(store, "removed", finger, reason=_REASON)
    for person in list(store.index.people.values()):
        is_restricted = person.history.superseded_ids or any(getattr(person, name) for name in _RESTRICTIONS)
        if not (is_restricted or source.index.find_versions(person) or store.index.get_fingers(person.id)):
            store.delete_record(person)
            changes.log_change(store, "removed", person, reason=_REASON)


def _restore_attributes(store: Store, current: Person, backup_person: Person) -> list[str]:
    """Restore each value that grants no more access than the current one, and return the other attributes."""
    values = {"name": backup_person.name, "card": current.card}
    for attribute in _RESTRICTIONS:
        candidates = list({getattr(current, attribute), getattr(backup_person, attribute)})
        values[attribute] = resolve_conflict(attribute, candidates)
    changed_values = {attribute: value for attribute, value in values.items() if value != getattr(current, attribute)}
    restored = Person.from_history(current.id, current.alias_ids, current.history.assign(changed_values))
    store.put_record(restored)
    changes.log_attribute_changes(store, current, restored, _REASON)
    return [attribute for attribute, value in values.items() if value != getattr(backup_person, attribute)]
