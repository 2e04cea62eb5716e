"""A probe: one frame with its extracted features."""

from dataclasses import dataclass

from fvedge.runtime.decision import Reason
from fvedge.runtime.extraction.outline import Outline
from fvedge.runtime.extraction.quality import find_finger_exposure_failure
from fvedge.runtime.extraction.template import Template
from fvedge.runtime.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class Probe:
    """A frame and its template, so that a frame which is inspected first and matched later is encoded once.

    Attributes:
        frame: The downscaled frame.
        outline: The finger's outline in it.
        template: The extracted features.
        model_digest: SHA-256 of the model that produced `template`. A probe of another model is extracted again.
    """

    frame: Array
    outline: Outline
    template: Template
    model_digest: str

    def find_exposure_failure(self) -> Reason | None:
        """Return TOO_DARK or TOO_BRIGHT if the finger's exposure explains a non-match, otherwise None."""
        return find_finger_exposure_failure(self.frame, self.outline)
