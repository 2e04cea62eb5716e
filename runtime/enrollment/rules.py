"""The checks that keep an enrollment from changing the wrong person. Call them inside a write transaction."""

from dataclasses import dataclass

from fvedge.runtime.enrollment.duplicates import find_own_finger
from fvedge.runtime.enrollment.template_cache import TemplateCache
from fvedge.runtime.errors import EnrollmentRejectedError, LabelConflictError
from fvedge.runtime.extraction import Template
from fvedge.runtime.gallery import Finger, Person, RecordIndex
from fvedge.runtime.matching import DEFAULT_FPIR


@dataclass(frozen=True)
class EnrollmentOptions:
    """The checks that an enrollment overrides.

    Attributes:
        replace: Replace the finger that has the label, even if it is a different finger. With image files, also
            store the new captures of a finger that is already enrolled.
        allow_similar_name: Create a person whose name is a near-duplicate of another person's.
        add_fingers: In a bulk enrollment, add fingers to people who were enrolled before it.
        allow_removed: In a bulk enrollment, create people under the names of removed people.
    """

    replace: bool = False
    allow_similar_name: bool = False
    add_fingers: bool = False
    allow_removed: bool = False


class BulkEnrollmentGuard:
    """Keeps a bulk enrollment from readmitting a person, or from attaching a finger to a namesake.

    Args:
        options: The overridden checks.
    """

    def __init__(self, options: EnrollmentOptions) -> None:
        self._options = options
        self._created_person_ids: set[int] = set()

    def check_new_finger(self, index: RecordIndex, person: Person) -> None:
        """Verify that a finger which replaces no other may be stored for `person`, who may be new.

        Raises:
            EnrollmentRejectedError: A person of that name was removed, or was enrolled before this bulk enrollment.
        """
        name = person.name
        if person.id in index.people:
            if not (self._options.add_fingers or person.id in self._created_person_ids):
                raise EnrollmentRejectedError(
                    f"{name} is already enrolled, without this finger; use another name for another person, or "
                    "--add-fingers for the same person."
                )
        elif index.was_removed(name) and not self._options.allow_removed:
            raise EnrollmentRejectedError(
                f"A person named {name} was removed; use --allow-removed to enroll that name again."
            )
        else:
            self._created_person_ids.add(person.id)


def find_replaced_finger(
    cache: TemplateCache, person: Person, label: str | None, templates: list[Template], options: EnrollmentOptions
) -> tuple[Finger | None, bool]:
    """Determine which of a person's fingers an enrollment replaces.

    Args:
        cache: The gallery's templates.
        person: The person, who may be new.
        label: The requested label, or None.
        templates: The new templates.
        options: The overridden checks.

    Returns:
        The finger with that label or, without a label, the finger that matches, else None; and whether it matches.

    Raises:
        LabelConflictError: The label belongs to a finger that does not match, and `options.replace` is false.
        EnrollmentRejectedError: The finger is enrolled under another label.
    """
    matching_finger = find_own_finger(cache, person.id, templates)
    replaced_finger = cache.store.index.find_finger(person.id, label) if label else matching_finger
    # A finger with two labels would still be accepted after one of them is removed.
    if (duplicate := find_own_finger(cache, person.id, templates, DEFAULT_FPIR)) and duplicate != replaced_finger:
        raise EnrollmentRejectedError(
            f"This finger is already enrolled as {duplicate.person}'s {duplicate.label}; "
            "use that label, or another finger."
        )
    if replaced_finger and replaced_finger != matching_finger and not options.replace:
        raise LabelConflictError(
            f"The captures do not match {replaced_finger.person}'s enrolled {replaced_finger.label}; use another "
            "name for another person, another label for another finger, or --replace to delete the enrolled finger."
        )
    return replaced_finger, replaced_finger == matching_finger
