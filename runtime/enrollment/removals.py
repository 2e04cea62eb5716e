"""Applies removals to fingers that another gallery enrolled independently, and that therefore have other ids.

A finger and a tombstone are compared once, when a merge first brings them together. If either gallery has both
already, the finger was enrolled after the removal, or an earlier merge has compared them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fvedge.runtime.enrollment.stored_templates import read_templates
from fvedge.runtime.extraction import compute_mean_embedding
from fvedge.runtime.gallery import (
    Finger,
    FingerSignature,
    Person,
    Record,
    RecordIndex,
    RecordMerger,
    Store,
    Tombstone,
    changes,
)
from fvedge.runtime.gallery.names import get_label_key, get_name_hashes, hash_text
from fvedge.runtime.gallery.records import get_record_ids
from fvedge.runtime.inference import BACKBONE_KEY, read_metadata
from fvedge.runtime.utils.arrays import Array


class _AgreementThresholds(NamedTuple):
    """Lower bounds on the fraction of equal bits in two signatures."""

    same_finger: float
    suspect: float


# On SDUMLA-HMT and FV-USM, different fingers have a median of 0.57 and a maximum of 0.73, and two enrollments of one
# finger a median of 0.90 (0.81 across sessions).
_DEFAULT_THRESHOLDS = _AgreementThresholds(0.8, 0.65)
# This encoder whitens its embedding. The same figures are 0.53, 0.65 and 0.86 (0.76).
_THRESHOLDS_BY_BACKBONE = {"compact": _AgreementThresholds(0.7, 0.58)}

_SUSPECT_MESSAGE = "suspended, because the name or a finger resembles a removed one; resume or remove the person."
_NAMESAKE_MESSAGE = "a removed person had this name and other fingers; remove this person too if they are the same."


def compute_signatures(store: Store, fingers: Iterable[Finger]) -> dict[int, FingerSignature]:
    """Return the signature of each finger that has templates, by finger id. Call it in a transaction."""
    signatures = {}
    for finger in fingers:
        if templates := read_templates(store, finger):
            bits = np.packbits(compute_mean_embedding(templates) > 0).tobytes()
            signatures[finger.id] = FingerSignature(store.template_version.model_digest, bits)
    return signatures


@dataclass
class RemovalMatches:
    """The consequences of one gallery's removals for another gallery's records.

    Attributes:
        records: Records to merge, for each finger whose owner's name and signature both match a removal: a tombstone,
            and the owner with the id that the other gallery uses.
        suspected_people: The people who may have been removed, or who may have a removed finger.
        namesakes: The people who share only the name with a removed person.
    """

    records: list[Record] = field(default_factory=list)
    suspected_people: list[Person] = field(default_factory=list)
    namesakes: list[Person] = field(default_factory=list)

    def report_suspects(self, store: Store, merger: RecordMerger, *, suspend_namesakes: bool) -> None:
        """Suspend and report. Call it in a write transaction, after the people have been merged."""
        suspected_ids = {person.id for person in self.suspected_people + (self.namesakes if suspend_namesakes else [])}
        for person in {person.id: person for person in self.suspected_people + self.namesakes}.values():
            if not (current := store.index.find_person(person)):
                continue
            if person.id in suspected_ids:
                changes.update_person(store, current, {"suspended": True}, merger.reason)
            merger.report_conflict(current, _SUSPECT_MESSAGE if person.id in suspected_ids else _NAMESAKE_MESSAGE)


def match_removals(
    finger_store: Store, tombstone_store: Store, local_store: Store, selection: RecordIndex | None = None
) -> RemovalMatches:
    """Compare the fingers and the tombstones that only one of two galleries knows.

    Args:
        finger_store: The gallery whose fingers are examined, in a transaction.
        tombstone_store: The gallery whose removals apply, in a transaction.
        local_store: The one of those two that is being changed. The other may be a replica without a model.
        selection: The records of `finger_store` to examine. None selects all.

    Returns:
        The affected records of `finger_store`.
    """
    table, matches = _TombstoneTable(finger_store, tombstone_store.index, local_store), RemovalMatches()
    for finger in () if table.is_empty else (selection or finger_store.index).fingers.values():
        if not tombstone_store.index.find_versions(finger):
            table.match_finger(finger, matches)
    return matches


class _TombstoneTable:
    """The tombstones of `index` that `finger_store` does not know, by name hash and by signature."""

    def __init__(self, finger_store: Store, index: RecordIndex, local_store: Store) -> None:
        self._finger_store, self._index, self._local_store = finger_store, index, local_store
        self._owner_ids = {tombstone.person_id for tombstone in index.tombstones.values()}
        self._by_name_hash: dict[str, list[Tombstone]] = defaultdict(list)
        self._rows_by_id: dict[int, list[int]] = defaultdict(list)
        rows: list[Array] = []
        for tombstone in index.tombstones.values():
            if _is_known(finger_store.index, tombstone):
                continue
            for name_hash in tombstone.name_hashes:
                self._by_name_hash[name_hash].append(tombstone)
            for signature in tombstone.signatures:
                if signature.model_digest == finger_store.template_version.model_digest:
                    self._rows_by_id[tombstone.id].append(len(rows))
                    rows.append(_unpack_signs(signature))
        self._signs = np.array(rows)
        self.is_empty = not self._by_name_hash

    def match_finger(self, finger: Finger, matches: RemovalMatches) -> None:
        owner = self._finger_store.index.people[finger.person_id]
        is_owner_unknown = not self._index.find_versions(owner)
        agreements, name_hashes = self._compute_agreements(finger), get_name_hashes(owner.name)
        label_hash = hash_text(get_label_key(finger.label))  # Format 1 removed a finger by name and label.
        is_suspected = any(f"{name_hash} {label_hash}" in self._by_name_hash for name_hash in name_hashes)
        is_removed = False
        for tombstone in (item for name_hash in name_hashes for item in self._by_name_hash.get(name_hash, ())):
            if tombstone.person_id is None:  # A person's. Those of the fingers, if any, have the signatures.
                if is_owner_unknown:
                    has_fingers = not self._owner_ids.isdisjoint(get_record_ids(tombstone))
                    (matches.namesakes if has_fingers else matches.suspected_people).append(owner)
            elif not (agreements.size and (rows := self._rows_by_id.get(tombstone.id))):
                is_suspected = True
            elif (agreement := agreements[rows].max()) >= self._thresholds.same_finger:
                is_removed = True
                if is_owner_unknown or isinstance(self._index.find_record(tombstone.person_id), Person):
                    matches.records.append(replace(owner, alias_ids=(*owner.alias_ids, tombstone.person_id)))
                matches.records.append(Tombstone(finger.id))
            elif agreement >= self._thresholds.suspect:
                is_suspected = True
        if not is_removed and (is_suspected or (agreements.size and agreements.max() >= self._thresholds.same_finger)):
            matches.suspected_people.append(owner)

    @cached_property
    def _thresholds(self) -> _AgreementThresholds:
        if self._local_store.template_version.model_digest != self._finger_store.template_version.model_digest:
            return _DEFAULT_THRESHOLDS
        backbone = read_metadata(self._local_store.read_model()).get(BACKBONE_KEY, "")
        return _THRESHOLDS_BY_BACKBONE.get(backbone, _DEFAULT_THRESHOLDS)

    def _compute_agreements(self, finger: Finger) -> Array:
        """Return the fraction of equal bits for each row of signs, or an empty array if there is no comparison."""
        if not self._signs.size or not (signature := compute_signatures(self._finger_store, [finger]).get(finger.id)):
            return np.empty(0)
        agreements: Array = (self._signs @ _unpack_signs(signature) / self._signs.shape[1] + 1) / 2
        return agreements


def _is_known(index: RecordIndex, tombstone: Tombstone) -> bool:
    """Return whether `index` has this very removal, or the removed record itself, which differs from its others."""
    versions = [index.find_record(record_id) for record_id in get_record_ids(tombstone)]
    return all(versions) or any(isinstance(version, Person | Finger) for version in versions)


def _unpack_signs(signature: FingerSignature) -> Array:
    return np.unpackbits(np.frombuffer(signature.bits, np.uint8)).astype(np.float32) * 2 - 1
