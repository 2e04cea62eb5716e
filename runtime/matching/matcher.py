"""1:N identification and 1:1 verification against in-memory templates."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.extraction import Stage, Template, compute_mean_embedding, record_stage
from fvedge.runtime.inference import SearchBackend
from fvedge.runtime.matching.calibration import (
    MAX_TAIL_SAMPLE_COUNT,
    MIN_TAIL_SAMPLE_COUNT,
    WORST_CASE_CALIBRATION,
    Calibration,
    ImpostorComparison,
)
from fvedge.runtime.matching.candidate_index import CandidateIndex
from fvedge.runtime.matching.cross_correlation import compute_similarities
from fvedge.runtime.matching.fixed_pattern import discount_fixed_pattern
from fvedge.runtime.utils.arrays import Array

DEFAULT_FPIR, MAX_FPIR = 1e-3, 0.1
# On the training subjects of SDUMLA-HMT, FV-USM and VERA, this two-stage list rejected fewer mated probes than five
# fully compared candidates, at about the same mean cost.
CANDIDATE_COUNT = 12  # fingers whose vein maps may be compared in one search
DECISIVE_SIMILARITY = 0.55  # ends the search at the first candidate; non-mated pairs of these datasets reached 0.41
MIN_SCREENING_SIMILARITY = 0.29  # to one template of a later candidate, for the comparison of all its templates
NOMINAL_CAPTURE_COUNT = 3  # per finger; more captures increase the FMR proportionally, so the score is reduced

MAX_RANDOM_COMPARISON_COUNT = 300
RECALIBRATION_FRACTION = 0.2  # recalibrate after more than this fraction of the fingers has been added or removed


@dataclass(frozen=True)
class Match:
    """The enrolled finger that is most similar to a probe.

    Attributes:
        key: The finger's key in the `Matcher`.
        score: Calibrated score: -log10 of the FMR against one enrolled finger.
        finger_count: Number of enrolled fingers that were searched.
    """

    key: int
    score: float
    finger_count: int

    def meets_threshold(self, fpir: float) -> bool:
        """Return whether the score is finite and reaches the threshold for the target `fpir`."""
        return math.isfinite(self.score) and self.score >= math.log10(self.finger_count / fpir)


def check_fpir(fpir: float) -> None:
    """Validate a target false positive identification rate.

    Raises:
        ConfigurationError: `fpir` is not a number in (0, MAX_FPIR].
    """
    if not (isinstance(fpir, int | float) and 0 < fpir <= MAX_FPIR):
        raise ConfigurationError(f"fpir must be a fraction in (0, {MAX_FPIR}], got {fpir!r}; write 0.1% as 0.001.")


def compare_templates(probe: Template, references: Sequence[Template]) -> Array:
    """Return the 1:1 score of `probe` against each of `references`, with the worst-case calibration."""
    return WORST_CASE_CALIBRATION.compute_score(_compare_vein_maps(probe, references))


def verify_templates(probe: Template, references: Sequence[Template]) -> Match:
    """Compare `probe` with the templates of one finger outside any gallery, with the worst-case calibration."""
    similarity = discount_fixed_pattern(probe, references, _compare_vein_maps(probe, references).tolist())
    return Match(key=0, score=WORST_CASE_CALIBRATION.compute_score(similarity), finger_count=1)


def _compare_vein_maps(probe: Template, references: Sequence[Template]) -> Array:
    return compute_similarities(probe.vein_map, np.array([reference.vein_map for reference in references]))


class _Comparison(NamedTuple):
    similarity: float
    key: int


class _EnrolledFinger(NamedTuple):
    person: str
    templates: Sequence[Template]


class Matcher:
    """Holds the enrolled templates in memory, and searches them. Not thread-safe.

    Args:
        search_backend: Runs the candidate search. Defaults to FAISS on the CPU.
    """

    def __init__(self, search_backend: SearchBackend | None = None) -> None:
        self._candidate_index = CandidateIndex(search_backend)
        self._fingers: dict[int, _EnrolledFinger] = {}
        self._keys_by_person: dict[str | None, set[int]] = {}
        self._preindexed_keys: set[int] = set()
        self._calibration = Calibration()
        self._change_count = 0

    def __len__(self) -> int:
        return len(self._fingers)

    def index_embeddings(self, keys: Sequence[int], embeddings: Array) -> None:
        """Index the float16 mean `embeddings` of the fingers `keys`, which `add_finger` must add next.

        `add_finger` then does not read their templates.
        """
        self._candidate_index.add_embeddings(keys, embeddings)
        self._preindexed_keys.update(keys)

    def add_finger(self, key: int, person: str, templates: Sequence[Template]) -> None:
        """Add one finger.

        Args:
            key: An unused key for the finger.
            person: Identifier of the finger's owner.
            templates: One template for each capture; at least one.
        """
        if key in self._preindexed_keys:
            self._preindexed_keys.remove(key)
        else:
            self._candidate_index.add_embedding(key, compute_mean_embedding(templates))
        self._fingers[key] = _EnrolledFinger(person, templates)
        self._keys_by_person.setdefault(person, set()).add(key)
        self._change_count += 1

    def get_templates(self, key: int) -> Sequence[Template]:
        """Return the templates of the finger under `key`, or raise `KeyError`."""
        return self._fingers[key].templates

    def remove_finger(self, key: int) -> None:
        """Remove the finger under `key`.

        Raises:
            KeyError: `key` is not in use.
        """
        self._candidate_index.remove_embedding(key)
        person = self._fingers.pop(key).person
        self._keys_by_person[person].remove(key)
        if not self._keys_by_person[person]:
            del self._keys_by_person[person]
        self._change_count += 1

    def update_calibration(self) -> None:
        """Refit the calibration if it is stale. Searches also do this, so call it early to avoid that latency."""
        if self._change_count > RECALIBRATION_FRACTION * len(self):
            self.set_calibration(self.fit_calibration())

    def set_calibration(self, calibration: Calibration) -> None:
        """Use a result of `fit_calibration` until RECALIBRATION_FRACTION of the fingers has changed."""
        self._calibration, self._change_count = calibration, 0

    def identify(self, probe: Template, excluded_person: str | None = None) -> Match | None:
        """Search all fingers (1:N).

        Args:
            probe: The template to search for.
            excluded_person: Treated as not enrolled, in both the search and the calibration.

        Returns:
            The best match, whatever its score, or None if there is no finger to search.
        """
        finger_count = len(self) - len(self._keys_by_person.get(excluded_person, ()))
        candidate_keys = record_stage(Stage.CANDIDATE_SEARCH, self._find_candidates(probe, excluded_person))
        if not candidate_keys:
            return None
        return self._create_match(self._compare_candidates(probe, candidate_keys), finger_count, excluded_person)

    def verify(self, probe: Template, person: str) -> Match | None:
        """Return the best match of `probe` among the fingers of `person` (1:1), or None if there are none."""
        keys = list(self._keys_by_person.get(person, ()))
        return self._create_match(self._compare_fingers(probe, keys), len(keys), None) if keys else None

    def _find_candidates(self, probe: Template, excluded_person: str | None) -> list[int]:
        excluded_keys = self._keys_by_person.get(excluded_person, ())
        keys = self._candidate_index.find_nearest_keys(probe.embedding, CANDIDATE_COUNT + len(excluded_keys))
        return [key for key in keys if key not in excluded_keys][:CANDIDATE_COUNT]

    def _compare_references(self, probe: Template, references: Sequence[tuple[int, int]]) -> Array:
        """Return the similarity of `probe` to each (finger key, template index)."""
        return _compare_vein_maps(probe, [self._fingers[key].templates[index] for key, index in references])

    def _compare_fingers(self, probe: Template, keys: Sequence[int]) -> _Comparison:
        """Return the most similar of the fingers `keys`, comparing all of their templates."""
        templates_by_key = {key: self._fingers[key].templates for key in keys}
        references = [(key, index) for key, templates in templates_by_key.items() for index in range(len(templates))]
        similarities = iter(self._compare_references(probe, references).tolist())
        return max(
            _Comparison(discount_fixed_pattern(probe, templates, list(islice(similarities, len(templates)))), key)
            for key, templates in templates_by_key.items()
        )

    def _compare_candidates(self, probe: Template, keys: Sequence[int]) -> _Comparison:
        """Like `_compare_fingers`, but screen all except the first candidate with one template each."""
        comparison = self._compare_fingers(probe, keys[:1])
        remaining_keys = keys[1:]
        if not remaining_keys or comparison.similarity >= DECISIVE_SIMILARITY:
            return comparison
        similarities = self._compare_references(probe, [(key, 0) for key in remaining_keys])
        best_index = int(similarities.argmax())
        if similarities[best_index] < MIN_SCREENING_SIMILARITY:
            return comparison
        return max(comparison, self._compare_fingers(probe, [remaining_keys[best_index]]))

    def _create_match(self, comparison: _Comparison, finger_count: int, excluded_person: str | None) -> Match:
        self.update_calibration()
        similarity, key = comparison
        capture_count_factor = max(len(self._fingers[key].templates) / NOMINAL_CAPTURE_COUNT, 1)
        score = self._calibration.compute_score(similarity, excluded_person) - math.log10(capture_count_factor)
        return Match(key, score, finger_count)

    def fit_calibration(self) -> Calibration:
        """Sample impostor comparisons, with enrolled captures as non-mated probes against the other people."""
        if len(self._keys_by_person) < 2:
            return Calibration()
        rng = random.Random(0)
        keys = list(self._fingers)
        random_comparisons, top_comparisons = [], []
        for _ in range(min(MAX_RANDOM_COMPARISON_COUNT, 4 * len(keys) ** 2)):
            probe_key, reference_key = rng.choice(keys), rng.choice(keys)
            person, templates = self._fingers[probe_key]
            if person != self._fingers[reference_key].person:
                random_comparisons.append(self._compare_impostor(probe_key, rng.choice(templates), [reference_key]))
        if len(keys) >= MIN_TAIL_SAMPLE_COUNT:
            for probe_key in rng.sample(keys, min(MAX_TAIL_SAMPLE_COUNT, len(keys))):
                person, templates = self._fingers[probe_key]
                probe = rng.choice(templates)
                top_comparisons.append(self._compare_impostor(probe_key, probe, self._find_candidates(probe, person)))
        return Calibration(random_comparisons, top_comparisons, len(keys))

    def _compare_impostor(self, probe_key: int, probe: Template, keys: Sequence[int]) -> ImpostorComparison:
        similarity, reference_key = self._compare_candidates(probe, keys)
        people = self._fingers[probe_key].person, self._fingers[reference_key].person
        return ImpostorComparison(similarity, people, (probe_key, reference_key))
