"""Template extraction for the samples of a dataset, with failures to acquire recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from fvedge.evaluation.datasets import Dataset, Sample
from fvedge.evaluation.provenance import compute_image_digest
from fvedge.runtime.errors import FvedgeError, UnusableFrameError
from fvedge.runtime.extraction import Extractor, Probe, Template
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress
from fvedge.runtime.video import read_image

UNREADABLE_REASON = "unreadable"


@dataclass(frozen=True, eq=False)
class Capture:
    """The result of template extraction for one sample.

    Attributes:
        sample: The labeled image.
        subject_index: Index of the subject in the dataset, or -1 if the subject has no bona fide sample.
        finger_index: Index of the finger in the dataset, or -1 if the finger has no bona fide sample.
        image_digest: Digest of the pixels, or None if the file is unreadable.
        probe: The frame and its features, or None on a failure to acquire.
        failure_reason: A `Reason` value or `UNREADABLE_REASON` on a failure to acquire, otherwise None.
    """

    sample: Sample
    subject_index: int
    finger_index: int
    image_digest: str | None
    probe: Probe | None
    failure_reason: str | None = None

    @property
    def template(self) -> Template | None:
        """The template, or None on a failure to acquire."""
        return self.probe.template if self.probe else None


def scale_contrast(image: Array, contrast: float) -> Array:
    """Scale each pixel's deviation from the image mean.

    Args:
        image: Grayscale image, uint8, shape (height, width).
        contrast: Scale factor; 1 leaves the image unchanged.

    Returns:
        An image of the same shape and dtype.
    """
    return cv2.convertScaleAbs(image, alpha=contrast, beta=(1 - contrast) * float(image.mean()))


def acquire_samples(
    extractor: Extractor,
    dataset: Dataset,
    samples: Sequence[Sample],
    contrast: float = 1,
    transform: Callable[[Array], Array] = lambda image: image,
) -> list[Capture]:
    """Extract a template from each sample.

    In a single-subject dataset each finger counts as a subject; otherwise there would be no non-mated probes.

    Args:
        extractor: The extraction pipeline under test.
        dataset: The dataset that defines the subject and finger indices.
        samples: The samples to process.
        contrast: Factor passed to `scale_contrast` before extraction.
        transform: Applied to each image before that.

    Returns:
        One capture for each sample, in order, including failures to acquire.
    """
    finger_indices = {key: index for index, key in enumerate(dataset.group_by_finger())}
    subject_indices = {label: index for index, label in enumerate(dataset.subjects)}
    captures = []
    for sample in track_progress(samples, f"{dataset.name}: images", "image"):
        finger_index = finger_indices.get((sample.subject, sample.finger), -1)
        subject_index = subject_indices.get(sample.subject, -1) if len(subject_indices) > 1 else finger_index
        image_digest = probe = failure_reason = None
        try:
            image = read_image(sample.path)
            image_digest = compute_image_digest(image)
            probe = extractor.create_probe(scale_contrast(transform(image), contrast))
        except FvedgeError as error:
            failure_reason = error.reason.value if isinstance(error, UnusableFrameError) else UNREADABLE_REASON
        captures.append(Capture(sample, subject_index, finger_index, image_digest, probe, failure_reason))
    return captures


def get_subject_indices(captures: Sequence[Capture]) -> Array:
    """Collect the subject index of each capture.

    Args:
        captures: N captures.

    Returns:
        Subject indices, int32, shape (N,).
    """
    return np.array([capture.subject_index for capture in captures], np.int32)
