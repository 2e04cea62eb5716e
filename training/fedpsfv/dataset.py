"""Load a client's images as ROIs, and split them by subject into training, validation and test sets."""

import csv
import hashlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from fvedge.evaluation.datasets import TEST_SUBJECT_INTERVAL, read_dataset, select_test_subjects
from fvedge.evaluation.provenance import compute_image_digest
from fvedge.runtime.enrollment import Gallery
from fvedge.runtime.errors import FvedgeError, InvalidInputError, UnusableFrameError
from fvedge.runtime.extraction import Extractor, extract_roi
from fvedge.runtime.gallery import GALLERY_FILE
from fvedge.runtime.inference import Model
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress
from fvedge.runtime.video import downscale_frame, read_image

FingerKey = tuple[str, str]  # (subject, finger label)
SharedIds = dict[FingerKey, str]  # the `FingerImages.shared_id` of each of a client's shared fingers
SHARED_FINGER_COLUMNS = ("site", "person", "finger", "name")


@dataclass(frozen=True, eq=False)
class FingerImages:
    """The images of one finger.

    Attributes:
        subject: The subject's identifier within the client.
        rois: uint8 images of shape ROI_SHAPE.
        image_digests: Digest of the source frame of each ROI.
        unusable_count: Number of images that are unreadable or contain no usable finger.
        shared_id: SHA-256 of the finger's shared name, if it is declared as present at several clients.
    """

    subject: str
    rois: list[Array]
    image_digests: list[str]
    unusable_count: int = 0
    shared_id: str | None = None


@dataclass(frozen=True, eq=False)
class ClientDataset:
    """One client's data.

    Attributes:
        name: The client's name.
        training_fingers: The fingers to train on.
        validation_fingers: The fingers that select between the initial and the trained model.
        test_fingers: The fingers of the test subjects of `fvedge evaluate`, which a run does not use.
        legacy_split: The same images as release 0.1.0 split them, with the test subjects as the validation set.
    """

    name: str
    training_fingers: list[FingerImages] = field(default_factory=list)
    validation_fingers: list[FingerImages] = field(default_factory=list)
    test_fingers: list[FingerImages] = field(default_factory=list)
    legacy_split: "ClientDataset | None" = None

    def format_summary(self) -> str:
        """Return one line with the numbers of subjects, fingers and images in each split."""
        summary = (
            f"{self.name}: training set of {_format_counts(self.training_fingers)}; "
            f"validation set of {_format_counts(self.validation_fingers)}."
        )
        if self.test_fingers:
            summary += f" Reserved for `fvedge evaluate`: {_format_counts(self.test_fingers)}."
        if unusable_count := sum(finger.unusable_count for finger in self.training_fingers + self.validation_fingers):
            summary += f" Unusable images: {unusable_count}."
        if shared_count := sum(bool(finger.shared_id) for finger in self.training_fingers):
            summary += f" Shared fingers: {shared_count}."
        return summary

    def compute_digest(self) -> str:
        """Return a hexadecimal SHA-256 of the images, their grouping into fingers, and the split."""
        # The digest seeds batch sampling and identifies a resumable run, so this `repr` is a stored format.
        splits = [
            [(finger.image_digests, finger.shared_id) for finger in split]
            for split in (self.training_fingers, self.validation_fingers)
        ]
        return hashlib.sha256(repr(splits).encode()).hexdigest()


@dataclass(frozen=True)
class GalleryCredentials:
    """Credentials for a source that is a gallery or a backup.

    Attributes:
        key_file: The gallery's key, if it is stored outside the gallery directory.
        get_passphrase: Returns a backup's passphrase. Called only for a backup.
    """

    key_file: Path | None = None
    get_passphrase: Callable[[], str] = str


def load_client_datasets(
    sources: Mapping[str, Path], credentials: GalleryCredentials, shared_ids: Mapping[str, SharedIds]
) -> list[ClientDataset]:
    """Load each client's images with the bundled finger detector, and print a summary to stderr.

    Args:
        sources: A dataset directory, gallery directory or backup file for each client name.
        credentials: Used to open galleries and backups.
        shared_ids: The output of `read_shared_fingers`.

    Returns:
        The datasets, in the order of `sources`.

    Raises:
        InvalidInputError: A shared finger does not exist, or a client has fewer than 2 usable training fingers.
    """
    datasets = []
    with closing(Extractor(Model.load(), "cpu")) as extractor:
        for name, source in sources.items():
            datasets.append(_load_client_dataset(name, source, extractor, credentials, shared_ids.get(name, {})))
            print(datasets[-1].format_summary(), file=sys.stderr)
    return datasets


def select_validation_subjects(subjects: Sequence[str]) -> frozenset[str]:
    """Select the validation subjects, independently of the seed and of the input order.

    Args:
        subjects: Subject identifiers, possibly repeated.

    Returns:
        About a fifth of the subjects that are not test subjects of `fvedge evaluate`, by hash order.
    """
    names = sorted(
        set(subjects) - select_test_subjects(subjects),
        key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest(),
    )
    return frozenset(names[: max(len(names) // TEST_SUBJECT_INTERVAL, min(len(names) // 2, 2))])


def read_shared_fingers(path: Path | None) -> dict[str, SharedIds]:
    """Read the list of fingers that are present at several clients.

    Args:
        path: A UTF-8 CSV file with SHARED_FINGER_COLUMNS, or None for an empty list.

    Returns:
        The shared fingers of each client name.

    Raises:
        InvalidInputError: The file is malformed, a name is empty, or a client lists a name or a finger twice.
    """
    shared_ids: dict[str, SharedIds] = defaultdict(dict)
    if path is None:
        return shared_ids
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, skipinitialspace=True, restval="")
            for row in reader:
                client_name, subject, label, shared_name = (row[column].strip() for column in SHARED_FINGER_COLUMNS)
                shared_id, client_ids = hashlib.sha256(shared_name.encode()).hexdigest(), shared_ids[client_name]
                if not shared_name or shared_id in client_ids.values() or (subject, label) in client_ids:
                    raise InvalidInputError(
                        f"{path}, line {reader.line_num}: empty name, or duplicate name or finger for site "
                        f"{client_name!r}; list each finger once per site, with a unique name."
                    )
                client_ids[subject, label] = shared_id
    except (KeyError, UnicodeError, csv.Error) as error:
        raise InvalidInputError(
            f"Cannot parse {path}; expected UTF-8 CSV with the header {','.join(SHARED_FINGER_COLUMNS)}."
        ) from error
    return shared_ids


def _load_client_dataset(
    name: str, source: Path, extractor: Extractor, credentials: GalleryCredentials, shared_ids: SharedIds
) -> ClientDataset:
    fingers = {
        key: _extract_finger_images(key[0], frames, extractor, shared_ids.get(key))
        for key, frames in _read_frames(name, source, credentials)
    }
    if missing_keys := [key for key in shared_ids if key not in fingers]:
        subject, label = missing_keys[0]
        raise InvalidInputError(f"{name} has no finger {label!r} of person {subject!r}; correct the --shared file.")
    # As in `fvedge evaluate`, each finger of a single-subject dataset is treated as a subject.
    if len({finger.subject for finger in fingers.values()}) == 1:
        fingers = {key: replace(finger, subject=key[1]) for key, finger in fingers.items()}
    all_fingers, subjects = list(fingers.values()), [finger.subject for finger in fingers.values()]
    test_subjects = select_test_subjects(subjects)
    dataset = _split_fingers(name, all_fingers, select_validation_subjects(subjects), test_subjects)
    if (finger_count := len(dataset.training_fingers)) < 2:
        raise InvalidInputError(
            f"{source} must have at least 2 usable training fingers, got {finger_count}; provide more subjects."
        )
    if not test_subjects:
        return dataset
    return replace(dataset, legacy_split=_split_fingers(name, all_fingers, test_subjects, frozenset()))


def _split_fingers(
    name: str, fingers: list[FingerImages], validation_subjects: frozenset[str], test_subjects: frozenset[str]
) -> ClientDataset:
    # Another client may train on a shared finger, so its subject cannot be held out.
    shared_subjects = {finger.subject for finger in fingers if finger.shared_id}
    validation_subjects, test_subjects = validation_subjects - shared_subjects, test_subjects - shared_subjects
    held_out_subjects = validation_subjects | test_subjects
    return ClientDataset(
        name,
        [finger for finger in fingers if finger.subject not in held_out_subjects and finger.rois],
        [finger for finger in fingers if finger.subject in validation_subjects],
        [finger for finger in fingers if finger.subject in test_subjects],
    )


def _read_frames(
    name: str, source: Path, credentials: GalleryCredentials
) -> Iterator[tuple[FingerKey, list[Array | None]]]:
    """Yield each finger's frames, with None for an unreadable image."""
    if source.name == GALLERY_FILE:
        source = source.parent
    if source.is_file() or (source / GALLERY_FILE).exists():
        with _open_gallery(source, credentials) as gallery:
            for finger, frames in track_progress(list(gallery.captures()), f"Reading {name}", "finger"):
                yield (finger.person, finger.label), list(frames)
        return
    for key, samples in track_progress(
        list(read_dataset(source).group_by_finger().items()), f"Reading {name}", "finger"
    ):
        yield key, [_read_image_or_none(sample.path) for sample in samples]


def _open_gallery(source: Path, credentials: GalleryCredentials) -> Gallery:
    if source.is_file():
        return Gallery.from_backup(source, credentials.get_passphrase())
    return Gallery(source, key=credentials.key_file)


def _read_image_or_none(path: Path) -> Array | None:
    try:
        return read_image(path)
    except FvedgeError:
        return None


def _extract_finger_images(
    subject: str, frames: list[Array | None], extractor: Extractor, shared_id: str | None
) -> FingerImages:
    rois, image_digests = [], []
    for downscaled_frame in (downscale_frame(frame) for frame in frames if frame is not None):
        try:
            rois.append(extract_roi(downscaled_frame, extractor.locate_finger(downscaled_frame)))
            image_digests.append(compute_image_digest(downscaled_frame))
        except UnusableFrameError:
            continue
    return FingerImages(subject, rois, image_digests, len(frames) - len(rois), shared_id)


def _format_counts(fingers: list[FingerImages]) -> str:
    subject_count = len({finger.subject for finger in fingers})
    return f"{subject_count} subjects, {len(fingers)} fingers, {sum(len(finger.rois) for finger in fingers)} images"
