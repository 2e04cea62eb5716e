"""The detector and encoder results for one frame."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import FvedgeError, UnusableFrameError
from fvedge.runtime.extraction import CaptureQuality, Outline, Probe, measure_quality
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import halve_image

MIN_SCENE_CORRELATION = 0.5  # between the thumbnails of two frames of the same scene
_THUMBNAIL_SIZE = (16, 12)  # width, height
_MIN_HALVED_SIDE_LENGTH = 96


class LazyProbe:
    """Runs the encoder on first use, and caches its result or its failure.

    Args:
        create_probe: Extracts the probe of one frame. Called at most once.
    """

    def __init__(self, create_probe: Callable[[], Probe]) -> None:
        self._create_probe = create_probe
        self._result: Probe | Reason | FvedgeError | None = None

    def get_probe(self) -> Probe:
        """Return the cached probe, or raise the cached failure. See `FrameAnalysis.get_probe`."""
        if self._result is None:
            try:
                self._result = self._create_probe()
            except UnusableFrameError as error:
                self._result = error.reason  # the exception's traceback would put the frame in a reference cycle
            except FvedgeError as error:
                self._result = error
        if isinstance(self._result, Reason):
            raise UnusableFrameError(self._result)
        if isinstance(self._result, FvedgeError):
            raise self._result
        return self._result


@dataclass(frozen=True, eq=False)
class FrameAnalysis:
    """The analysis of one frame, shared by all its consumers so that each network runs at most once.

    Attributes:
        gray: The downscaled frame, uint8 of shape (height, width).
        thumbnail: A 16x12 copy of `gray`.
        time: The frame's timestamp in seconds, on the source's clock.
        outline: The outline of a correctly placed finger, or None.
        reason: The reason why `outline` is None.
        is_still: Whether the outline has not moved since the previous detection.
        is_unlit: Whether the frame was captured during a presentation with the illumination off.
        is_removal: Whether this frame confirms that the finger was removed.
        lazy_probe: The encoder's result, or None if `outline` is None.
    """

    gray: Array
    thumbnail: Array
    time: float
    outline: Outline | None = None
    reason: Reason | None = None
    is_still: bool = False
    is_unlit: bool = False
    is_removal: bool = False
    lazy_probe: LazyProbe | None = None

    @cached_property
    def quality(self) -> CaptureQuality:
        """The quality figures of the finger, or of the whole frame if `outline` is None."""
        try:
            feature_energy = self.get_probe().template.feature_energy
        except FvedgeError:
            feature_energy = 0.0
        return measure_quality(self.gray, self.outline, feature_energy)

    def get_probe(self) -> Probe:
        """Return the frame's probe. Only the first call runs the encoder.

        Raises:
            UnusableFrameError: The frame contains no finger of sufficient quality.
            FvedgeError: The backend or the gallery failed.
        """
        if self.lazy_probe is None:
            raise UnusableFrameError(self.reason or Reason.NO_FINGER)
        return self.lazy_probe.get_probe()

    def has_veins(self) -> bool:
        """Return whether the frame passes the quality checks.

        A backend or gallery error counts as a pass, so that the presentation continues and ends in `Reason.FAULT`.
        """
        try:
            self.get_probe()
        except FvedgeError as error:
            return not isinstance(error, UnusableFrameError)
        return True

    def is_same_scene(self, other: "FrameAnalysis") -> bool:
        """Return whether this frame correlates with `other`, regardless of their exposure."""
        return correlate_thumbnails(self.thumbnail, other.thumbnail) >= MIN_SCENE_CORRELATION


def create_thumbnail(gray: Array) -> Array:
    """Return the `FrameAnalysis.thumbnail` of the uint8 frame `gray`."""
    while min(gray.shape) >= _MIN_HALVED_SIDE_LENGTH:  # several times faster than the general resize
        gray = halve_image(gray)
    return cv2.resize(gray, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


def correlate_thumbnails(first: Array, second: Array) -> float:
    """Return the correlation coefficient of two thumbnails, or 0 if either is uniform."""
    first, second = (thumbnail - np.float32(cv2.mean(thumbnail)[0]) for thumbnail in (first, second))
    return float(np.vdot(first, second)) / max(cv2.norm(first) * cv2.norm(second), 1e-9)
