"""`protect_batch`, and the authenticated batch that it returns."""

import hmac
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fvedge.privacy.attributes import Traits, denormalize_attributes, normalize_attributes
from fvedge.privacy.batch_statistics import MAX_BATCH_EPSILON, randomize_batch_means
from fvedge.privacy.epsilon import DEFAULT_EPSILON
from fvedge.privacy.image_files import ImageSource, process_image
from fvedge.privacy.release import Report, apply_dp_rklap, compute_mac, create_report, freeze_image
from fvedge.privacy.subjects import compute_subject_key, normalize_subject
from fvedge.privacy.synthesis import synthesize_fingerprint
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress


@dataclass(frozen=True, eq=False)
class Batch:
    """The protected images of many subjects. Create one with `protect_batch`.

    Attributes:
        images: Read-only uint8 (height, width) arrays.
        report: The privacy guarantee of each subject.
        means: The noisy mean attributes from which the images were synthesized, or None if they are matchable.
        epsilons_by_subject: The true epsilons that `share` records in the ledger.
        mac: HMAC-SHA256 of the other attributes, which `share` verifies.
    """

    images: tuple[Array, ...] = field(repr=False)
    report: Report
    means: Traits | None
    epsilons_by_subject: Mapping[str, tuple[float, ...]] = field(repr=False)
    mac: bytes = field(default=b"", repr=False)


def protect_batch(
    fingerprints: Mapping[str, Iterable[ImageSource]], epsilon: float = DEFAULT_EPSILON, *, matchable: bool = False
) -> Batch:
    """Apply dp-rklap to every capture, add noise once to the mean attributes, and synthesize images from the result.

    The error of the means is inversely proportional to the number of subjects. Each subject spends `epsilon` once,
    for any number of captures.

    Args:
        fingerprints: The images or image paths of each subject, by name. Spellings of one name are one subject.
        epsilon: The privacy budget of each subject, in [1e-6, 1e6].
        matchable: Apply only dp-rklap. Each image then identifies its finger, at any `epsilon`.

    Returns:
        One synthetic image per subject, none of which corresponds to a particular subject; or, if `matchable`,
        one image per capture.

    Raises:
        InvalidInputError: An argument is invalid, a subject has no image, or an image is not a single fingerprint.
    """
    report = create_report(epsilon, matchable)
    sources_by_subject = _group_by_subject(fingerprints)
    captures = [(subject, source) for subject, sources in sources_by_subject.items() for source in sources]
    images, attributes_by_subject = [], defaultdict(list)
    for subject, source in track_progress(captures, "Protecting", "image"):
        noisy_capture = process_image(source, lambda image: apply_dp_rklap(image, report.epsilon))
        if matchable:
            images.append(noisy_capture.image)
        else:
            attributes_by_subject[subject].append(noisy_capture.measure_attributes())
    means = None
    if not matchable:
        report = _create_batch_report(report.epsilon, len(sources_by_subject))
        means = randomize_batch_means(list(attributes_by_subject.values()), report.true_epsilon)
        clipped_means = denormalize_attributes(normalize_attributes(means))
        images = [synthesize_fingerprint(clipped_means) for _ in sources_by_subject]
    epsilons_by_subject = {
        subject: (report.true_epsilon,) * (len(sources) if matchable else 1)
        for subject, sources in sources_by_subject.items()
    }
    batch = Batch(tuple(map(freeze_image, images)), report, means, epsilons_by_subject)
    return replace(batch, mac=_compute_batch_mac(batch))


def verify_batch(batch: Batch) -> None:
    """Check that `protect_batch` created `batch` in this process, and that it is unmodified.

    Raises:
        InvalidInputError: The MAC of `batch` does not match its other attributes.
    """
    if not hmac.compare_digest(batch.mac, _compute_batch_mac(batch)):
        raise InvalidInputError("Only a protected batch can be shared; pass the unmodified result of protect_batch().")


def _group_by_subject(fingerprints: Mapping[str, Iterable[ImageSource]]) -> dict[str, list[ImageSource]]:
    """Merge the spellings of each name, because a subject that contributed twice would double the sensitivity."""
    names_by_key: dict[str, str] = {}
    sources_by_subject: dict[str, list[ImageSource]] = defaultdict(list)
    for subject, sources in fingerprints.items():
        name = normalize_subject(subject)
        if not isinstance(sources, Iterable) or isinstance(sources, str) or not (source_list := list(sources)):
            raise InvalidInputError(f"fingerprints[{subject!r}] must be a nonempty list of images or paths.")
        sources_by_subject[names_by_key.setdefault(compute_subject_key(name), name)] += source_list
    if not sources_by_subject:
        raise InvalidInputError("fingerprints is empty; pass at least one subject.")
    return sources_by_subject


def _create_batch_report(epsilon: float, subject_count: int) -> Report:
    true_epsilon = min(epsilon, MAX_BATCH_EPSILON)
    guarantee = (
        f"Batch: the images are synthetic, rendered from the noisy mean attributes of {subject_count} subject(s). The "
        f"delivery is differentially private with epsilon {true_epsilon:g} for all captures of any one subject."
    )
    return Report(epsilon, true_epsilon, redrawn=True, identifying=False, guarantee=guarantee)


def _compute_batch_mac(batch: Batch) -> bytes:
    return compute_mac(batch.images, (batch.report, batch.means, dict(batch.epsilons_by_subject)))
