"""The fingers of a gallery that a process has loaded for one model."""

from collections.abc import Sequence
from itertools import chain

from fvedge.runtime.accelerator import create_matcher
from fvedge.runtime.enrollment.startup_cache import RestorableSensorBaseline, StartupCache, Statistics
from fvedge.runtime.enrollment.stored_templates import extract_templates, read_frames, read_templates
from fvedge.runtime.enrollment.template_pager import TemplatePager
from fvedge.runtime.extraction import PREPROCESSING_VERSION, Extractor, Template
from fvedge.runtime.gallery import Finger, Store, TemplateVersion
from fvedge.runtime.matching import Calibration
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress

MIN_CACHED_FINGER_COUNT = 256  # a smaller gallery has no startup cache, and is read in about 0.1 s
# The calibration uses the oldest fingers, and their count is rounded down to this many significant bits. That omits
# at most 1/32 of the gallery, and keeps the stored calibration valid after most enrollments.
_CALIBRATION_COUNT_BITS = 6
_BATCH_SIZE = 1024


class LoadedFingers:
    """The matcher, the PAD baseline and the templates of the same fingers. Not thread-safe.

    Call the methods whose names start with `load_` in a transaction, and then `finish_loading` outside it.

    Args:
        store: The gallery.
        extractor: Runs the gallery's model.

    Attributes:
        matcher: Contains the usable fingers, keyed by finger id.
        sensor_baseline: The PAD baseline.
        owner_ids: The owner of each loaded finger, by finger id.
    """

    def __init__(self, store: Store, extractor: Extractor) -> None:
        self._store, self._extractor = store, extractor
        self._version = TemplateVersion(extractor.model.digest, PREPROCESSING_VERSION)
        self._pager = TemplatePager(store, self._version)
        self._startup_cache = StartupCache(store, self._version, extractor.get_search_backend().name)
        self._unusable_ids: set[int] = set()
        self._unread_template_counts: dict[int, int] = {}  # by finger id, until `finish_loading`
        self.matcher = create_matcher(extractor)
        self.sensor_baseline = RestorableSensorBaseline()
        self.owner_ids: dict[int, int] = {}

    def add_finger(self, finger: Finger, templates: list[Template]) -> None:
        """Add a finger whose `templates` the open write transaction has stored. It is empty if extraction failed."""
        stored_templates = [Template.unpack(template.pack()) for template in templates]  # without the texture's detail
        self._register_finger(finger, self._pager.add_finger(finger.id, stored_templates))
        if templates and len(self.owner_ids) >= MIN_CACHED_FINGER_COUNT:
            self._startup_cache.write_summary(finger.id, stored_templates)

    def remove_finger(self, finger_id: int) -> None:
        """Evict a loaded finger."""
        del self.owner_ids[finger_id]
        self._pager.remove_finger(finger_id)
        self._unread_template_counts.pop(finger_id, None)
        if finger_id in self._unusable_ids:
            self._unusable_ids.remove(finger_id)
        else:
            self.matcher.remove_finger(finger_id)
            self.sensor_baseline.remove_finger(finger_id)

    def load_finger(self, finger_id: int) -> None:
        """Load a finger's templates, if it exists. If they are corrupt, warn and extract them from its frames."""
        if not (finger := self._store.index.find_finger_by_id(finger_id)):
            return
        if templates := read_templates(self._store, finger):
            self._register_finger(finger, self._pager.add_finger(finger.id, templates))
        else:  # These cannot be read again, so they stay in memory.
            self._register_finger(finger, extract_templates(read_frames(self._store, finger), self._extractor))

    def load_gallery(self) -> None:
        """Load every finger into this empty object: those of a large gallery from their summaries."""
        table = self._store.index.get_finger_table()
        if len(table) < MIN_CACHED_FINGER_COUNT:
            for finger_id in table["id"].tolist():
                self.load_finger(finger_id)
            return
        calibrated_table, recent_table = _split_finger_table(table)
        self._load_summaries(calibrated_table)
        if not (statistics := self._startup_cache.read_statistics(calibrated_table)):
            statistics = Statistics(self._fit_calibration(), self.sensor_baseline.export_terms())
            self._startup_cache.add_statistics(calibrated_table, statistics)
        self.matcher.set_calibration(statistics.calibration)
        self._load_summaries(recent_table)

    def load_person(self, person_id: int) -> bool:
        """Prepare this empty object to verify one person, with the scores that `load_gallery` would give.

        Returns:
            False if the gallery has no current statistics. Nothing is loaded then.
        """
        table = self._store.index.get_finger_table()
        calibrated_table, recent_table = _split_finger_table(table)
        if len(table) < MIN_CACHED_FINGER_COUNT or not (
            statistics := self._startup_cache.read_statistics(calibrated_table)
        ):
            return False
        summaries = self._startup_cache.load_summaries(recent_table["id"].tolist())
        self.sensor_baseline.import_terms(statistics.baseline_terms)
        self.sensor_baseline.import_terms(summaries)
        for finger_id in summaries["id"][summaries["template_count"] == 0].tolist():
            self.load_finger(finger_id)
        # The baseline includes the person's fingers already, and `load_finger` would add them again.
        sensor_baseline, self.sensor_baseline = self.sensor_baseline, RestorableSensorBaseline()
        for finger_id in set(table["id"][table["person_id"] == person_id].tolist()) - self.owner_ids.keys():
            self.load_finger(finger_id)
        self.sensor_baseline = sensor_baseline
        self.matcher.set_calibration(statistics.calibration)
        return True

    def finish_loading(self, preload: bool) -> None:
        """Store the computed summaries and statistics. If `preload`, read as many templates as stay in memory."""
        self._startup_cache.flush_values()
        if preload and self._unread_template_counts:
            self._pager.prefetch_templates(self._unread_template_counts)
            self.reload_unreadable_fingers()
        self._unread_template_counts = {}

    def reload_unreadable_fingers(self) -> bool:
        """Apply `load_finger` to the fingers that the pager has failed to read, and return whether there were any."""
        if not (unreadable_ids := self._pager.unreadable_ids):
            return False
        self._pager.unreadable_ids = set()
        with self._store.read_transaction():
            if self._store.template_version != self._version:  # The next refresh replaces this object.
                return False
            for finger_id in sorted(unreadable_ids & self.owner_ids.keys()):
                self.remove_finger(finger_id)
                self.load_finger(finger_id)
        return True

    def _fit_calibration(self) -> Calibration:
        """Fit with few resident templates, because the summaries that are not stored yet occupy memory too."""
        capacity, self._pager.capacity = self._pager.capacity, min(self._pager.capacity, _BATCH_SIZE)
        calibration = self.matcher.fit_calibration()
        while self.reload_unreadable_fingers():
            calibration = self.matcher.fit_calibration()
        self._pager.capacity = capacity
        return calibration

    def _load_summaries(self, table: Array) -> None:
        batches = (self._index_batch(table[start : start + _BATCH_SIZE]) for start in range(0, len(table), _BATCH_SIZE))
        for finger_id, person_id, template_count in track_progress(
            chain.from_iterable(batches), "Loading", "finger", len(table)
        ):
            if template_count:
                self.matcher.add_finger(finger_id, str(person_id), self._pager.create_view(finger_id, template_count))
                self.owner_ids[finger_id], self._unread_template_counts[finger_id] = person_id, template_count
            else:
                self.load_finger(finger_id)

    def _index_batch(self, table: Array) -> list[tuple[int, int, int]]:
        """Add the summaries to the candidate index and the baseline, and return each id, owner and template count."""
        finger_ids = table["id"].tolist()
        summaries = self._startup_cache.load_summaries(finger_ids)
        usable_summaries = summaries[summaries["template_count"] > 0]
        self.matcher.index_embeddings(usable_summaries["id"].tolist(), usable_summaries["embedding"])
        self.sensor_baseline.import_terms(usable_summaries)
        return list(zip(finger_ids, table["person_id"].tolist(), summaries["template_count"].tolist(), strict=True))

    def _register_finger(self, finger: Finger, templates: Sequence[Template]) -> None:
        if templates:
            self.matcher.add_finger(finger.id, str(finger.person_id), templates)
            self.sensor_baseline.add_finger(finger.id, templates)
        else:
            self._unusable_ids.add(finger.id)
        self.owner_ids[finger.id] = finger.person_id


def _split_finger_table(table: Array) -> tuple[Array, Array]:
    """Return the fingers that the calibration uses, and the more recent ones."""
    ignored_bit_count = max(len(table).bit_length() - _CALIBRATION_COUNT_BITS, 0)
    calibrated_count = len(table) >> ignored_bit_count << ignored_bit_count
    return table[:calibrated_count], table[calibrated_count:]
