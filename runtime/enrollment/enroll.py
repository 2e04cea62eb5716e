"""Enrollment in two phases: extract templates outside any transaction, then check and store them inside one."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import TypeAlias, TypeVar

from fvedge.runtime.enrollment.captures import Captures, select_captures
from fvedge.runtime.enrollment.duplicates import check_other_people
from fvedge.runtime.enrollment.reference import Reference
from fvedge.runtime.enrollment.reindex import BATCH_SIZE
from fvedge.runtime.enrollment.removals import compute_signatures
from fvedge.runtime.enrollment.rules import BulkEnrollmentGuard, EnrollmentOptions, find_replaced_finger
from fvedge.runtime.enrollment.template_cache import TemplateCache
from fvedge.runtime.errors import ConflictError, FvedgeError, InvalidInputError, UnknownPersonError
from fvedge.runtime.gallery import Finger, Person, changes, clean_label, clean_name
from fvedge.runtime.utils.arrays import Array

EnrollmentFrames: TypeAlias = Array | Iterable[Array] | Captures | Reference
EnrollmentRequest: TypeAlias = tuple[str | Person, EnrollmentFrames, str | None]  # (who, frames, finger label)
_Item = TypeVar("_Item")

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnrollmentReport:
    """The result of enrolling one finger.

    Attributes:
        finger: The finger's record.
        discarded_captures: The reason for each capture that was not stored, by its index in the input.
        is_stored: False if the finger was already enrolled, and its record was kept.
    """

    finger: Finger
    discarded_captures: dict[int, str] = field(default_factory=dict)
    is_stored: bool = True

    def log_discarded_captures(self) -> None:
        """Log a warning for each discarded capture."""
        for index, reason in self.discarded_captures.items():
            _logger.warning(
                "Capture %d of %s's %s was discarded. %s", index + 1, self.finger.person, self.finger.label, reason
            )


@dataclass(frozen=True)
class PreparedEnrollment:
    """A validated request.

    Attributes:
        who: The person, or a normalized name.
        label: The normalized finger label, or None to assign one.
        captures: The usable captures.
    """

    who: str | Person
    label: str | None
    captures: Captures


def enroll_finger(cache: TemplateCache, request: EnrollmentRequest, options: EnrollmentOptions) -> EnrollmentReport:
    """Enroll one finger.

    Args:
        cache: The gallery's templates. Do not hold its lock.
        request: The (who, frames, label) of the finger.
        options: The overridden checks.

    Returns:
        The new record, and the discarded captures.

    Raises:
        FvedgeError: See `prepare_enrollment` and `commit_enrollment`.
    """
    enrollment = prepare_enrollment(cache, *request)
    with cache.write_transaction():
        result = _commit_or_reject(cache, enrollment, options)
    if isinstance(result, FvedgeError):
        raise result  # outside the transaction, because a rollback would invalidate the record index
    return result


def enroll_fingers(
    cache: TemplateCache, requests: Iterable[EnrollmentRequest], options: EnrollmentOptions | None = None
) -> list[Finger | FvedgeError]:
    """Call `enroll_in_batches`, log the discarded captures, and return each request's record or error."""
    results = enroll_in_batches(cache, requests, options or EnrollmentOptions())
    for result in results:
        if isinstance(result, EnrollmentReport):
            result.log_discarded_captures()
    return [result if isinstance(result, FvedgeError) else result.finger for result in results]


def enroll_in_batches(
    cache: TemplateCache,
    requests: Iterable[EnrollmentRequest],
    options: EnrollmentOptions,
    *,
    keep_enrolled: bool = False,
) -> list[EnrollmentReport | FvedgeError]:
    """Enroll fingers in bulk, about `BATCH_SIZE` per transaction.

    Consecutive requests of one person share a transaction, so that an interrupted run can be repeated.

    Args:
        cache: The gallery's templates. Do not hold its lock.
        requests: A (who, frames, label) tuple for each finger.
        options: The overridden checks.
        keep_enrolled: Keep the record of a finger that is already enrolled, instead of replacing it.

    Returns:
        For each request, the report or the error that rejected it.

    Raises:
        StorageError: A transaction failed. Earlier batches remain committed.
    """
    guard = BulkEnrollmentGuard(options)
    results: list[EnrollmentReport | FvedgeError] = []
    for batch in _prepare_batches(cache, requests):
        with cache.write_transaction():
            results += [
                item if isinstance(item, FvedgeError) else _commit_or_reject(cache, item, options, guard, keep_enrolled)
                for item in batch
            ]
    return results


def prepare_enrollment(
    cache: TemplateCache, who: str | Person, frames: EnrollmentFrames, label: str | None
) -> PreparedEnrollment:
    """Validate the name and the label, and apply `select_captures` unless `frames` contains templates already."""
    who = who if isinstance(who, Person) else clean_name(who)
    label = None if label is None else clean_label(label)
    if isinstance(frames, Reference):
        with cache.lock:
            cache.refresh()
            frames.check_model(cache.extractor.model.digest)
        frames = Captures([], list(frames.templates), frames.model_digest)
    return PreparedEnrollment(who, label, frames if isinstance(frames, Captures) else select_captures(cache, frames))


def commit_enrollment(
    cache: TemplateCache,
    enrollment: PreparedEnrollment,
    options: EnrollmentOptions,
    guard: BulkEnrollmentGuard | None,
    keep_enrolled: bool,
) -> EnrollmentReport:
    """Apply the enrollment rules and store a finger. Call it inside `TemplateCache.write_transaction`.

    The finger replaces the person's finger with the same label or, without a label, the one that it matches.

    Args:
        cache: The gallery's templates.
        enrollment: The result of `prepare_enrollment`.
        options: The overridden checks.
        guard: The additional checks of a bulk enrollment, or None.
        keep_enrolled: Keep the record of a finger that is already enrolled, instead of replacing it.

    Returns:
        The record, and the discarded captures.

    Raises:
        EnrollmentRejectedError: A rule rejects the finger, or the person has too many fingers. Nothing was written.
    """
    store, who, captures = cache.store, enrollment.who, enrollment.captures
    existing_person = store.index.get_person(who) if isinstance(who, Person) else store.index.find_person(who)
    person = existing_person or changes.create_person(str(who))
    templates = captures.get_templates(cache.extractor)
    check_other_people(cache, person.id, templates)
    if not (existing_person or options.allow_similar_name):
        changes.check_similar_name(store.index, person.name)
    replaced_finger, is_same_finger = find_replaced_finger(cache, person, enrollment.label, templates, options)
    if replaced_finger and keep_enrolled:
        return EnrollmentReport(replaced_finger, is_stored=False)
    if guard and not (replaced_finger or isinstance(who, Person)):
        guard.check_new_finger(store.index, person)
    if replaced_finger and not is_same_finger:
        changes.remove_record(store, replaced_finger, compute_signatures(store, [replaced_finger]), "replaced")
    label = replaced_finger.label if replaced_finger else enrollment.label
    packed_templates = [template.pack() for template in templates]
    previous_enrollment = replaced_finger if is_same_finger else None
    finger = changes.add_finger(store, person, label, captures.frames, packed_templates, previous_enrollment)
    if replaced_finger:
        cache.fingers.remove_finger(replaced_finger.id)
    cache.fingers.add_finger(finger, templates)
    return EnrollmentReport(finger, captures.discarded_captures)


def split_into_batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Yield consecutive lists of at most `BATCH_SIZE` items."""
    iterator = iter(items)
    while batch := list(islice(iterator, BATCH_SIZE)):
        yield batch


def _prepare_batches(
    cache: TemplateCache, requests: Iterable[EnrollmentRequest]
) -> Iterator[list[PreparedEnrollment | FvedgeError]]:
    batch: list[PreparedEnrollment | FvedgeError] = []
    for _, person_requests in groupby(requests, key=lambda request: request[0]):
        for request in person_requests:
            try:
                batch.append(prepare_enrollment(cache, *request))
            except FvedgeError as error:
                batch.append(error)
        if len(batch) >= BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch


def _commit_or_reject(
    cache: TemplateCache,
    enrollment: PreparedEnrollment,
    options: EnrollmentOptions,
    guard: BulkEnrollmentGuard | None = None,
    keep_enrolled: bool = False,
) -> EnrollmentReport | FvedgeError:
    try:
        return commit_enrollment(cache, enrollment, options, guard, keep_enrolled)
    except (ConflictError, InvalidInputError, UnknownPersonError) as error:
        return error
