"""The recognizer interface that this package depends on."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from fvedge.runtime.decision import Decision
from fvedge.runtime.enrollment import Gallery, Reference
from fvedge.runtime.extraction import Outline, Probe
from fvedge.runtime.gallery import Finger, Person
from fvedge.runtime.utils.arrays import Array


class RecognizerProtocol(Protocol):
    """The subset of `Recognizer` that `Watch` calls. `Recognizer` documents each method in full."""

    @property
    def gallery(self) -> Gallery:
        """The enrolled people and the event log."""

    def locate(self, frame: Array, /) -> Outline:
        """Run the finger detector, or raise `UnusableFrameError`."""

    def create_probe(self, frame: Array, outline: Outline, /) -> Probe:
        """Run the encoder on the outlined finger, or raise `UnusableFrameError`."""

    def match_probe(
        self, probe: Probe, /, *, who: Person | None = None, attempt_count: int, earlier_probes: Sequence[Probe]
    ) -> Decision:
        """Run 1:N identification, or 1:1 verification of `who`, at the configured FPIR divided by `attempt_count`."""

    def verify_reference(
        self, reference: Reference, probe: Probe, /, *, attempt_count: int, earlier_probes: Sequence[Probe]
    ) -> Decision:
        """Run 1:1 verification against `reference`, at the configured FPIR divided by `attempt_count`."""

    def enroll(
        self,
        who: str | Person,
        frames: Iterable[Array],
        finger: str | None,
        /,
        *,
        replace: bool,
        allow_similar_name: bool,
    ) -> Finger:
        """Enroll one finger from its captures."""

    def check_backend(self) -> None:
        """Raise if an explicitly requested backend failed to initialize."""

    def refresh(self) -> None:
        """Load the gallery changes of other processes."""
