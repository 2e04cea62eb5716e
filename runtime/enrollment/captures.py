"""Selection of the usable captures of one finger, which needs a model but no gallery."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from fvedge.runtime.enrollment.consistency import MAX_CAPTURES, select_consistent_captures
from fvedge.runtime.enrollment.stored_templates import extract_templates
from fvedge.runtime.enrollment.template_cache import TemplateCache
from fvedge.runtime.errors import EnrollmentRejectedError, InvalidInputError, UnusableFrameError
from fvedge.runtime.extraction import Extractor, Template
from fvedge.runtime.gallery import encode_frame
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import downscale_frame

_INCONSISTENT_CAPTURE_REASON = "It does not match the other captures, so it may show a different finger."


@dataclass(frozen=True)
class Captures:
    """The validated captures of one finger.

    Attributes:
        frames: The captures as JPEGs. Empty for a finger that is stored with templates only.
        templates: Their templates.
        model_digest: SHA-256 of the model that extracted `templates`, or None if there are none.
        discarded_captures: The reason for each input capture that was not kept, by its index.
    """

    frames: list[bytes]
    templates: list[Template]
    model_digest: str | None
    discarded_captures: dict[int, str] = field(default_factory=dict)

    def get_templates(self, extractor: Extractor) -> list[Template]:
        """Return templates for the extractor's model, extracting them again if it differs from `model_digest`.

        Raises:
            EnrollmentRejectedError: There are no frames for that, or the model fails to acquire every frame.
        """
        if self.model_digest == extractor.model.digest:
            return self.templates
        if templates := extract_templates(self.frames, extractor):
            return templates
        cause = "detects no finger in the frames" if self.frames else "differs, and the finger has no stored frames"
        raise EnrollmentRejectedError(f"The gallery's model {cause}; enroll the finger again.")


def select_captures(cache: TemplateCache, frames: Array | Iterable[Array]) -> Captures:
    """Select the usable and consistent captures. The inference lock is held for one capture at a time.

    Args:
        cache: Provides the extractor.
        frames: One frame, or 1 to `MAX_CAPTURES` frames of one finger.

    Returns:
        The kept captures, and the reasons for the others.

    Raises:
        InvalidInputError: A frame or the number of frames is invalid.
        UnusableFrameError: Every frame fails to be acquired.
        EnrollmentRejectedError: No majority of the usable captures shows the same finger.
    """
    gray_frames = _downscale_captures(frames)
    templates, acquisition_errors, model_digests = {}, {}, set()
    for index, gray_frame in enumerate(gray_frames):
        with cache.lock:
            model_digests.add(cache.extractor.model.digest)
            try:
                templates[index] = cache.extractor.extract(gray_frame)
            except UnusableFrameError as error:
                acquisition_errors[index] = error
    if len(model_digests) > 1:  # The gallery switched models between two captures.
        return select_captures(cache, gray_frames)
    if not templates:
        raise acquisition_errors[0]
    usable_indices = list(templates)
    kept_indices = [usable_indices[position] for position in select_consistent_captures(list(templates.values()))]
    discarded_captures = {
        index: str(acquisition_errors.get(index, _INCONSISTENT_CAPTURE_REASON))
        for index in range(len(gray_frames))
        if index not in kept_indices
    }
    jpegs = [encode_frame(gray_frames[index]) for index in kept_indices]
    kept_templates = [templates[index] for index in kept_indices]
    return Captures(jpegs, kept_templates, model_digests.pop(), discarded_captures)


def _downscale_captures(frames: Array | Iterable[Array]) -> list[Array]:
    is_single_frame = isinstance(frames, np.ndarray) and (frames.ndim < 3 or frames.shape[2:] in ((1,), (3,), (4,)))
    captures = [frames] if is_single_frame or not isinstance(frames, Iterable) else islice(frames, MAX_CAPTURES + 1)
    gray_frames = [downscale_frame(capture) for capture in captures]  # type: ignore[arg-type]
    if not 0 < len(gray_frames) <= MAX_CAPTURES:
        received = f"more than {MAX_CAPTURES}" if gray_frames else "0"
        raise InvalidInputError(
            f"frames must contain 1 to {MAX_CAPTURES} captures of one finger, got {received}; 3 are recommended."
        )
    return gray_frames
