"""What a large gallery stores so that a process need not read every template: finger summaries, and statistics."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fvedge.runtime.errors import CorruptDatabaseError
from fvedge.runtime.extraction import SensorBaseline, Template, compute_mean_embedding
from fvedge.runtime.gallery import (
    STATISTICS_ROW_ID,
    Store,
    TemplateVersion,
    compute_code_digest,
    pack_blobs,
    unpack_blobs,
)
from fvedge.runtime.inference import EMBEDDING_SIZE
from fvedge.runtime.matching import Calibration
from fvedge.runtime.utils.arrays import Array

_BASELINE_DTYPE = np.dtype([("id", "<i8"), ("baseline_terms", "<f8", 3)])
# A `template_count` of 0 means that the finger has no intact stored templates. Without PAD features, the terms are NaN.
_SUMMARY_DTYPE = np.dtype([*_BASELINE_DTYPE.descr, ("template_count", "<u2"), ("embedding", "<f2", EMBEDDING_SIZE)])
_SUMMARIES_PER_TRANSACTION = 1000


class RestorableSensorBaseline(SensorBaseline):
    """A `SensorBaseline` whose terms for each finger can be stored, and added again without the templates."""

    def export_terms(self) -> Array:
        """Return the "id" and the "baseline_terms" of each included finger."""
        return np.array(list(self._statistics.items()), _BASELINE_DTYPE)

    def import_terms(self, entries: Array) -> None:
        """Include the result of `export_terms`, or finger summaries. The sums equal those of `add_finger` exactly."""
        is_included = np.isfinite(entries["baseline_terms"][:, 0])
        terms = entries["baseline_terms"][is_included]
        self._statistics.update(zip(entries["id"][is_included].tolist(), terms, strict=True))
        self._totals = np.vstack([self._totals, terms]).cumsum(axis=0)[-1].copy()


class Statistics(NamedTuple):
    """The values that depend on a whole set of fingers.

    Attributes:
        calibration: The score calibration.
        baseline_terms: The result of `RestorableSensorBaseline.export_terms`.
    """

    calibration: Calibration
    baseline_terms: Array


class StartupCache:
    """Reads and writes the summaries and the statistics. Call each method but `flush_values` in a transaction.

    Args:
        store: The gallery.
        version: The version of the templates.
        search_backend_name: The backend whose candidate lists the calibration depends on.
    """

    def __init__(self, store: Store, version: TemplateVersion, search_backend_name: str) -> None:
        self._store, self._version, self._search_backend_name = store, version, search_backend_name
        self._pending_summaries: dict[int, bytes] = {}
        self._pending_statistics: tuple[Array, Statistics] | None = None

    def load_summaries(self, finger_ids: Sequence[int]) -> Array:
        """Return the summary of each finger. A missing one is computed from the templates, for `flush_values`."""
        summaries = self._store.cache.read_values(finger_ids, self._get_stamp())
        data = b"".join(summaries.get(finger_id) or self._compute_summary(finger_id) for finger_id in finger_ids)
        return np.frombuffer(data, _SUMMARY_DTYPE)

    def write_summary(self, finger_id: int, templates: Sequence[Template]) -> None:
        """Store the summary of a finger's stored `templates`. Call it in a write transaction."""
        self._store.cache.write_values({finger_id: _encode_summary(finger_id, templates)}, self._get_stamp())

    def read_statistics(self, finger_table: Array) -> Statistics | None:
        """Return the stored statistics if they are those of exactly these fingers and owners, otherwise None."""
        if not (values := self._store.cache.read_values([STATISTICS_ROW_ID], self._get_statistics_stamp(finger_table))):
            return None
        calibration, baseline_terms = unpack_blobs(values[STATISTICS_ROW_ID])
        return Statistics(Calibration.from_bytes(calibration), np.frombuffer(baseline_terms, _BASELINE_DTYPE))

    def add_statistics(self, finger_table: Array, statistics: Statistics) -> None:
        """Keep the statistics of `finger_table`, which starts the gallery's finger table, for `flush_values`."""
        self._pending_statistics = finger_table, statistics

    def flush_values(self) -> None:
        """Store the computed values if the database is writable now, and discard them in any case."""
        finger_ids = sorted(self._pending_summaries)  # in the order of the table, so that a page is written once
        for start in range(0, len(finger_ids), _SUMMARIES_PER_TRANSACTION):
            batch = finger_ids[start : start + _SUMMARIES_PER_TRANSACTION]
            if not self._store.update_cache(partial(self._write_pending_summaries, batch)):
                break
        if self._pending_statistics:
            self._store.update_cache(partial(self._write_statistics, *self._pending_statistics))
        self._pending_summaries, self._pending_statistics = {}, None

    def _compute_summary(self, finger_id: int) -> bytes:
        try:
            templates = list(map(Template.unpack, self._store.read_templates(finger_id, self._version)))
        except CorruptDatabaseError:  # reported when the caller loads the finger
            templates = []
        if not templates:
            return np.array((finger_id, np.nan, 0, 0), _SUMMARY_DTYPE).tobytes()
        summary = self._pending_summaries[finger_id] = _encode_summary(finger_id, templates)
        return summary

    def _write_pending_summaries(self, finger_ids: list[int]) -> None:
        """Omit the fingers that another process has removed meanwhile, whose data must not return to the disk."""
        if self._store.template_version == self._version:
            enrolled_ids = set(self._store.find_fingers_with_templates(finger_ids))
            summaries = {key: self._pending_summaries[key] for key in finger_ids if key in enrolled_ids}
            self._store.cache.write_values(summaries, self._get_stamp())

    def _write_statistics(self, finger_table: Array, statistics: Statistics) -> None:
        current_table = self._store.index.get_finger_table()[: len(finger_table)]
        if self._store.template_version == self._version and np.array_equal(current_table, finger_table):
            data = pack_blobs([statistics.calibration.to_bytes(), statistics.baseline_terms.tobytes()])
            self._store.cache.write_values({STATISTICS_ROW_ID: data}, self._get_statistics_stamp(finger_table))

    def _get_stamp(self) -> str:
        code_digest = compute_code_digest("enrollment", "extraction", "inference", "matching")
        return f"{self._version.model_digest} {self._version.preprocessing_version} {code_digest}"

    def _get_statistics_stamp(self, finger_table: Array) -> str:
        return f"{self._get_stamp()} {self._search_backend_name} {hashlib.sha256(finger_table.tobytes()).hexdigest()}"


def _encode_summary(finger_id: int, templates: Sequence[Template]) -> bytes:
    baseline = RestorableSensorBaseline()
    baseline.add_finger(finger_id, templates)
    terms = next(iter(baseline.export_terms()["baseline_terms"]), np.nan)
    return np.array((finger_id, terms, len(templates), compute_mean_embedding(templates)), _SUMMARY_DTYPE).tobytes()
