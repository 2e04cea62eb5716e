"""The person and the finger that a guided enrollment will store."""

from collections.abc import Iterable

from fvedge.runtime.errors import ConflictError, SimilarNameError
from fvedge.runtime.gallery import Finger, Person, clean_label, clean_name
from fvedge.runtime.presentation.protocol import RecognizerProtocol
from fvedge.runtime.utils.arrays import Array


class EnrollmentTarget:
    """Resolves the person when an enrollment starts, so that a later gallery change cannot redirect the finger.

    `Watch.enroll` documents the arguments and the exceptions.

    Attributes:
        person: The existing person, or None if the enrollment creates one.
        name: The normalized name.
        label: The normalized finger label, or None to assign one.
    """

    def __init__(
        self,
        recognizer: RecognizerProtocol,
        who: str | Person,
        label: str | None,
        *,
        replace: bool,
        allow_similar_name: bool,
    ) -> None:
        self._recognizer = recognizer
        self._replace = replace
        self._allow_similar_name = allow_similar_name
        self.label = None if label is None else clean_label(label)
        gallery = recognizer.gallery
        self.person = gallery.person(who) if isinstance(who, Person) or who in gallery else None
        self.name = self.person.name if self.person else clean_name(str(who))
        if not (self.person or allow_similar_name) and (similar_people := gallery.find_similar_people(self.name)):
            raise SimilarNameError(
                f"The name {self.name} is similar to {similar_people[0].name}, who is already enrolled; use that name "
                "to add a finger, or allow a similar name for a different person."
            )

    def store_finger(self, captures: Iterable[Array]) -> Finger:
        """Enroll the captures, and return the new record.

        Raises:
            UnknownPersonError: `person` was removed after the start.
            ConflictError: A person with `name` was created after the start, or the finger is rejected.
        """
        if self.person is None and self.name in self._recognizer.gallery:
            raise ConflictError(
                f"A person named {self.name} was created during this enrollment; start it again to add a finger to "
                "that person, or use another name."
            )
        return self._recognizer.enroll(
            self.person or self.name,
            captures,
            self.label,
            replace=self._replace,
            allow_similar_name=self._allow_similar_name,
        )
