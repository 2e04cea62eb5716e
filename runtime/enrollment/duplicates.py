"""Duplicate enrollment checks. Call them inside `TemplateCache.write_transaction`."""

from collections.abc import Container

from fvedge.runtime.enrollment.template_cache import TemplateCache
from fvedge.runtime.errors import EnrollmentRejectedError
from fvedge.runtime.extraction import Template
from fvedge.runtime.gallery import Finger
from fvedge.runtime.matching import DEFAULT_FPIR, Match

# Stricter than the default, because a false match here overwrites another enrolled finger.
_REENROLLMENT_FPIR = 1e-5


class DuplicateFingerError(EnrollmentRejectedError):
    """The finger matches `enrolled_finger`, which belongs to another person."""

    def __init__(self, enrolled_finger: Finger) -> None:
        super().__init__(enrolled_finger)
        self.enrolled_finger = enrolled_finger

    def __str__(self) -> str:
        finger = self.enrolled_finger
        return f"This finger is already enrolled as {finger.person}'s {finger.label}; remove that finger first."


def check_other_people(
    cache: TemplateCache, person_id: int, templates: list[Template], accepted_ids: Container[int] = ()
) -> None:
    """Verify that a finger is not enrolled for another person.

    Args:
        cache: The gallery's templates.
        person_id: The person whose fingers are excluded from the 1:N search.
        templates: The finger's templates.
        accepted_ids: The fingers from which another gallery has already distinguished this one.

    Raises:
        DuplicateFingerError: A template matches another person's finger.
    """
    matches = [cache.identify_template(template, person_id) for template in templates]
    matches = [None if match and match.key in accepted_ids else match for match in matches]
    if duplicate := _find_accepted_finger(cache, matches, DEFAULT_FPIR):
        raise DuplicateFingerError(duplicate)


def find_own_finger(
    cache: TemplateCache, person_id: int, templates: list[Template], fpir: float = _REENROLLMENT_FPIR
) -> Finger | None:
    """Search one person's enrolled fingers.

    Args:
        cache: The gallery's templates.
        person_id: The person's id.
        templates: The finger's templates.
        fpir: The false positive rate for all templates together.

    Returns:
        The matching finger, or None.
    """
    matches = [cache.verify_template(template, person_id) for template in templates]
    return _find_accepted_finger(cache, matches, fpir)


def _find_accepted_finger(cache: TemplateCache, matches: list[Match | None], fpir: float) -> Finger | None:
    for match in matches:
        if match and match.meets_threshold(fpir / len(matches)):
            return cache.store.index.find_finger_by_id(match.key)
    return None
