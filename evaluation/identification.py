"""The 1:N open-set identification protocol. A `Recognizer` enrolls every finger and makes every decision."""

import copy
import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fvedge.evaluation.acquisition import Capture, get_subject_indices
from fvedge.evaluation.metrics import Rate, ScoreSet
from fvedge.runtime import Person, Reason, Recognizer
from fvedge.runtime.enrollment import Captures, select_consistent_captures
from fvedge.runtime.errors import EnrollmentRejectedError
from fvedge.runtime.extraction import Stage, trace_stages
from fvedge.runtime.inference import NOT_DEPLOYABLE_KEY, Model
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress

ENROLLMENT_CAPTURE_COUNT = 3
SMALL_GALLERY_SIZES = (1, 10, 100)
MAX_NON_MATED_ATTEMPTS = 20_000  # for each small gallery size; an FPIR of 0.1% then gives 20 false positives


@dataclass(frozen=True)
class Attempt:
    """The search of one probe against a gallery.

    Attributes:
        probe: The searched capture.
        candidate: First capture of the rank-1 finger, or None if the search returned no candidate.
        score: Calibrated score of the candidate.
        reason: The reason of the recognizer's decision, or None on a failure to acquire.
        is_cross_session: Whether the probe is from another session than its finger's enrollment.
    """

    probe: Capture
    candidate: Capture | None = None
    score: float = -math.inf
    reason: Reason | None = None
    is_cross_session: bool = False

    @property
    def is_accepted(self) -> bool:
        """Whether the probe matched the candidate and passed presentation attack detection."""
        return self.reason is Reason.MATCH

    @property
    def is_matched(self) -> bool:
        """Whether the score reached the threshold, so that presentation attack detection ran."""
        return self.reason in (Reason.MATCH, Reason.PRESENTATION_ATTACK)

    @property
    def is_correct_subject(self) -> bool:
        """Whether the candidate belongs to the probe's subject."""
        return self.candidate is not None and self.candidate.subject_index == self.probe.subject_index


@dataclass(frozen=True)
class SuspectedDuplicate:
    """Two labels that may belong to one finger, because enrollment rejected the second as a duplicate of the first.

    Attributes:
        enrolled: First capture of the enrolled finger.
        rejected: First capture of the rejected finger.
        score: Their highest score.
    """

    enrolled: Capture
    rejected: Capture
    score: float


@dataclass(frozen=True)
class IdentificationResult:
    """All attempts at one gallery size.

    Attributes:
        gallery_size: Number of enrolled fingers.
        mated_attempts: Attempts of fingers that were submitted for enrollment.
        non_mated_attempts: Attempts of subjects who are not in the gallery.
    """

    gallery_size: int
    mated_attempts: list[Attempt]
    non_mated_attempts: list[Attempt]

    def exclude_subjects(self, subject_indices: Collection[int]) -> "IdentificationResult":
        """Remove the attempts of some subjects. Their fingers remain in the gallery.

        Args:
            subject_indices: The subjects whose probes are removed.

        Returns:
            A result with the remaining attempts.
        """
        mated_attempts, non_mated_attempts = (
            [attempt for attempt in attempts if attempt.probe.subject_index not in subject_indices]
            for attempts in (self.mated_attempts, self.non_mated_attempts)
        )
        return IdentificationResult(self.gallery_size, mated_attempts, non_mated_attempts)

    def to_score_set(self) -> ScoreSet:
        """Collect the rank-1 scores.

        Returns:
            The scores, with -inf for a mated attempt whose candidate is missing or belongs to another subject.
        """
        return ScoreSet(
            np.array([attempt.score if attempt.is_correct_subject else -math.inf for attempt in self.mated_attempts]),
            _get_probe_subjects(self.mated_attempts),
            np.array([attempt.score for attempt in self.non_mated_attempts]),
            _get_probe_subjects(self.non_mated_attempts),
        )


def compute_attempt_rate(attempts: Sequence[Attempt], predicate: Callable[[Attempt], bool]) -> Rate:
    """Compute the fraction of attempts that satisfy a predicate.

    Args:
        attempts: The trials.
        predicate: Defines the counted event.

    Returns:
        The rate, with an interval that accounts for correlation within subjects.
    """
    return Rate.from_events(np.array([predicate(attempt) for attempt in attempts], bool), _get_probe_subjects(attempts))


def _get_probe_subjects(attempts: Sequence[Attempt]) -> Array:
    return get_subject_indices([attempt.probe for attempt in attempts])


class OpenSetEvaluator:
    """Enrolls the first captures of every finger in an in-memory gallery, and searches probes. Close it after use.

    Args:
        model: The model that extracted `captures`.
        backend: Backend names, or None for the fastest available.
        fpir: Target false positive identification rate, which sets the recognizer's threshold.
        captures: The captures of a dataset, in capture order within each finger.
        progress_label: Prefix of the progress bars' titles.

    Attributes:
        captures_by_finger: All captures, by finger index.
        enrolled_fingers: The indices of the fingers in the full gallery. Failures to enroll are absent.
        suspected_duplicates: The fingers that the full gallery rejected as duplicates.
    """

    def __init__(
        self, model: Model, backend: str | None, fpir: float, captures: Sequence[Capture], progress_label: str
    ) -> None:
        self._progress_label = progress_label
        self.captures_by_finger: dict[int, list[Capture]] = defaultdict(list)
        for capture in captures:
            self.captures_by_finger[capture.finger_index].append(capture)
        self._references: dict[int, list[Capture]] = {}
        self._probes: dict[int, list[Capture]] = {}
        for finger_index, finger_captures in self.captures_by_finger.items():
            reference_count = _count_enrollment_captures(finger_captures)
            self._references[finger_index] = _select_references(finger_captures[:reference_count])
            self._probes[finger_index] = finger_captures[reference_count:]
        # Failures to acquire are not used as non-mated probes, because they would lower the FPIR.
        self._acquired_captures = [capture for capture in captures if capture.probe]

        # This in-memory gallery controls no access, so it may use a model that is not deployable.
        model = copy.copy(model)
        model.metadata = {key: value for key, value in model.metadata.items() if key != NOT_DEPLOYABLE_KEY}
        self._recognizer = Recognizer(model=model, backend=backend, fpir=fpir)
        self._people: dict[int, Person] = {}  # by subject index
        self._finger_indices: dict[int, int] = {}  # by the gallery's finger id
        self._is_full_gallery = True
        self.enrolled_fingers: list[int] = []
        self.suspected_duplicates: list[SuspectedDuplicate] = []
        for finger_index in track_progress(list(self._references), f"{progress_label}: enrollment", "finger"):
            if self._enroll_finger(finger_index):
                self.enrolled_fingers.append(finger_index)
            elif references := self._references[finger_index]:
                attempt = max(map(self._search_probe, references), key=lambda attempt: attempt.score)
                if attempt.candidate:
                    rejected = self.captures_by_finger[finger_index][0]
                    self.suspected_duplicates.append(SuspectedDuplicate(attempt.candidate, rejected, attempt.score))

    def search_probes(self, probes: Iterable[Capture], *, exclude_subject: bool = False) -> list[Attempt]:
        """Search probes against the full gallery.

        Args:
            probes: The captures to search.
            exclude_subject: Treat each probe's subject as not enrolled.

        Returns:
            One attempt for each probe.
        """
        if not self._is_full_gallery:
            self._replace_gallery(self.captures_by_finger)
            self._is_full_gallery = True
        return [
            self._search_probe(probe, self._people.get(probe.subject_index) if exclude_subject else None)
            for probe in probes
        ]

    def get_mated_probes(self, finger_indices: Iterable[int]) -> list[Capture]:
        """Return the captures of those fingers that were not submitted for enrollment."""
        return [probe for finger_index in finger_indices for probe in self._probes[finger_index]]

    def evaluate_full_gallery(self) -> IdentificationResult:
        """Evaluate the gallery of all enrolled fingers.

        Returns:
            The attempts. Non-mated attempts are leave-one-subject-out.
        """
        label, probes = self._progress_label, self.get_mated_probes(self._probes)
        mated_attempts = self.search_probes(track_progress(probes, f"{label}: mated probes", "image"))
        non_mated_attempts = self.search_probes(
            track_progress(self._acquired_captures, f"{label}: non-mated probes", "image"), exclude_subject=True
        )
        return IdentificationResult(
            len(self.enrolled_fingers), mated_attempts, [attempt for attempt in non_mated_attempts if attempt.candidate]
        )

    def evaluate_small_galleries(self) -> Iterator[IdentificationResult]:
        """Partition the fingers into galleries of each of `SMALL_GALLERY_SIZES`.

        Returns:
            For each size below that of the full gallery, the attempts pooled over its galleries.
        """
        return (self._evaluate_gallery_size(size) for size in SMALL_GALLERY_SIZES if size < len(self.enrolled_fingers))

    def close(self) -> None:
        """Close the recognizer."""
        self._recognizer.close()

    def _evaluate_gallery_size(self, gallery_size: int) -> IdentificationResult:
        rng = random.Random(gallery_size)
        # Shuffling by subject keeps a subject's fingers in one gallery, and leaves more subjects for non-mated probes.
        sort_keys = {capture.subject_index: rng.random() for capture in self._acquired_captures}
        finger_indices = sorted(self.enrolled_fingers, key=lambda index: sort_keys[self._get_subject(index)])
        offsets = range(0, len(finger_indices), gallery_size)
        max_probe_count = max(MAX_NON_MATED_ATTEMPTS // len(offsets), 1)
        mated_attempts = [
            Attempt(probe, is_cross_session=self._is_cross_session(probe))
            for probe in self.get_mated_probes(self._probes.keys() - finger_indices)
        ]
        non_mated_attempts: list[Attempt] = []
        self._is_full_gallery = False
        for offset in track_progress(offsets, f"{self._progress_label}: galleries of {gallery_size}", "gallery"):
            self._replace_gallery((finger_indices * 2)[offset : offset + gallery_size])  # the last one wraps around
            impostors = [capture for capture in self._acquired_captures if capture.subject_index not in self._people]
            non_mated_attempts += map(self._search_probe, rng.sample(impostors, min(len(impostors), max_probe_count)))
            mated_probes = self.get_mated_probes(finger_indices[offset : offset + gallery_size])
            mated_attempts += map(self._search_probe, mated_probes)
        return IdentificationResult(gallery_size, mated_attempts, non_mated_attempts)

    def _get_subject(self, finger_index: int) -> int:
        return self.captures_by_finger[finger_index][0].subject_index

    def _is_cross_session(self, probe: Capture) -> bool:
        finger_captures = self.captures_by_finger.get(probe.finger_index, [probe])
        return probe.sample.session != finger_captures[0].sample.session

    def _replace_gallery(self, finger_indices: Iterable[int]) -> None:
        while self._people:
            self._recognizer.remove(self._people.popitem()[1])
        for finger_index in finger_indices:
            self._enroll_finger(finger_index)

    def _enroll_finger(self, finger_index: int) -> bool:
        """Enroll the templates that were already extracted, and return whether the gallery accepted them."""
        probes = [capture.probe for capture in self._references[finger_index] if capture.probe]
        if not probes:
            return False
        subject_index = self._get_subject(finger_index)
        person = self._people.get(subject_index) or f"subject {subject_index}"
        captures = Captures([], [probe.template for probe in probes], probes[0].model_digest)
        try:
            finger = self._recognizer.enroll(person, captures, f"finger {finger_index}", allow_similar_name=True)
        except EnrollmentRejectedError:
            return False
        self._people[subject_index] = self._recognizer.gallery.get_person(finger.person_id)
        self._finger_indices[finger.id] = finger_index
        return True

    def _search_probe(self, capture: Capture, excluded_person: Person | None = None) -> Attempt:
        is_cross_session = self._is_cross_session(capture)
        if capture.probe is None:
            return Attempt(capture, is_cross_session=is_cross_session)
        with trace_stages() as trace:
            decision = self._recognizer.match_probe(capture.probe, excluded_person=excluded_person)
        match = trace.results[Stage.COMPARISON]
        candidate = self.captures_by_finger[self._finger_indices[match.key]][0] if match else None
        score = -math.inf if decision.score is None else decision.score
        return Attempt(capture, candidate, score, decision.reason, is_cross_session)


def _count_enrollment_captures(captures: Sequence[Capture]) -> int:
    """Use up to ENROLLMENT_CAPTURE_COUNT captures of the first session, and leave at least one for a probe."""
    first_session_count = sum(capture.sample.session == captures[0].sample.session for capture in captures)
    return min(ENROLLMENT_CAPTURE_COUNT, first_session_count, max(len(captures) - 1, 1))


def _select_references(captures: Sequence[Capture]) -> list[Capture]:
    """Return the acquired captures that pass enrollment's consistency check, or none on a failure to enroll."""
    acquired = [(capture, capture.template) for capture in captures if capture.template]
    if not acquired:
        return []
    try:
        return [acquired[index][0] for index in select_consistent_captures([template for _, template in acquired])]
    except EnrollmentRejectedError:
        return []
