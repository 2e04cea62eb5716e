"""Dataset discovery: layout detection, labeling and the train/test split."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.video import get_natural_sort_key, is_image_file

TEST_SUBJECT_INTERVAL = 5  # subjects whose number is a multiple of this are test subjects
MIN_SUBJECTS_PER_SPLIT = 2
_DEFAULT_FINGER_LABEL = "finger"  # for layouts that do not group fingers by subject
_IGNORED_DIRECTORIES = ("__MACOSX", "@eaDir")
_IGNORED_FILES = ("thumbs.db", "desktop.ini")


class Split(str, Enum):
    """A subject-disjoint subset of a dataset."""

    TEST = "test"
    TRAIN = "train"
    ALL = "all"


@dataclass(frozen=True)
class Sample:
    """One labeled image file.

    Attributes:
        path: Absolute path of the image.
        subject: Subject label.
        finger: Finger label, unique within the subject.
        capture_number: 1-based position among the finger's images, continuing across sessions.
        session: 1-based number of the capture session; 1 if the layout has no sessions.
    """

    path: Path
    subject: str
    finger: str
    capture_number: int
    session: int = 1


@dataclass(frozen=True)
class Dataset:
    """The labeled images under one directory.

    Attributes:
        name: Name of the root directory.
        layout: Name of the detected directory layout.
        samples: Bona fide samples, sorted by subject, finger and capture number.
        attack_samples: Presentation attacks (prints) of the same fingers.
        unmatched_paths: Images that do not match the layout.
        unused_paths: The reason for each file that is not in `samples`, except hidden and system files.
    """

    name: str
    layout: str
    samples: tuple[Sample, ...]
    attack_samples: tuple[Sample, ...] = ()
    unmatched_paths: tuple[Path, ...] = ()
    unused_paths: dict[Path, str] = field(default_factory=dict, compare=False)

    @property
    def subjects(self) -> list[str]:
        """The distinct subject labels, in sample order."""
        return list(dict.fromkeys(sample.subject for sample in self.samples))

    def group_by_finger(self) -> dict[tuple[str, str], list[Sample]]:
        """Group the samples by finger.

        Returns:
            The samples of each (subject, finger) pair, in capture order.
        """
        groups = defaultdict(list)
        for sample in self.samples:
            groups[sample.subject, sample.finger].append(sample)
        return dict(groups)

    def select_samples(self, split: Split) -> list[Sample]:
        """Select the samples of one split.

        Args:
            split: The subset to select.

        Returns:
            The samples of `split`, or all samples if the dataset cannot be split.
        """
        test_subjects = select_test_subjects(self.subjects)
        if split is Split.ALL or not test_subjects:
            return list(self.samples)
        return [sample for sample in self.samples if (sample.subject in test_subjects) == (split is Split.TEST)]


def select_test_subjects(subjects: Iterable[str]) -> frozenset[str]:
    """Select the subjects whose number is a multiple of `TEST_SUBJECT_INTERVAL`.

    Args:
        subjects: Subject labels.

    Returns:
        The test subjects; empty if a label is not numeric or a split would be below `MIN_SUBJECTS_PER_SPLIT`.
    """
    labels = set(subjects)
    if not all(label.isdecimal() for label in labels):
        return frozenset()
    test_subjects = frozenset(label for label in labels if int(label) % TEST_SUBJECT_INTERVAL == 0)
    is_splittable = MIN_SUBJECTS_PER_SPLIT <= len(test_subjects) <= len(labels) - MIN_SUBJECTS_PER_SPLIT
    return test_subjects if is_splittable else frozenset()


@dataclass(frozen=True)
class _Layout:
    """The directory layout of a public dataset.

    Attributes:
        name: Name of the dataset.
        sample_pattern: Matches the end of a sample's path, without its suffix. The group `crop` marks a cropped
            copy of a raw frame, and the group `attack` a presentation attack.
        exclude_pattern: Matches images that belong to the dataset but are not finger-vein samples.
        session_pattern: Its first group is a sample's session number, or else its trial number.
        trials_per_session: The number of consecutive values of that group which belong to one session.
    """

    name: str
    sample_pattern: str
    exclude_pattern: str = r"(?!)"
    session_pattern: str = r"(?!)"
    trials_per_session: int = 1

    def match_sample(self, path: Path) -> re.Match[str] | None:
        return re.search(f"/{self.sample_pattern}$", path.with_suffix("").as_posix(), re.IGNORECASE)

    def parse_session(self, path: Path) -> int:
        match = re.search(self.session_pattern, path.as_posix(), re.IGNORECASE)
        return math.ceil(int(match[1]) / self.trials_per_session) if match else 1

    def is_excluded(self, path: Path) -> bool:
        return bool(re.search(self.exclude_pattern, str(path), re.IGNORECASE))


_PUBLIC_LAYOUTS = (
    _Layout("SDUMLA-HMT", r"(?P<subject>\d+)/(?P<finger>(left|right)/[a-z]+)_\d+"),
    _Layout("MMCBNU_6000", r"(?P<crop>ROIs/)?(?P<subject>\d+)/(?P<finger>[LR]_[a-z]+)/\d+"),
    _Layout(
        "FV-USM",
        r"(raw_data|(?P<crop>extractedvein))/(vein)?(?P<subject>\d+)_(?P<finger>\d)/\d+",
        session_pattern=r"/(\d)[a-z]{2}_session(?:/[^/]+){3}$",
    ),
    _Layout(
        "UTFVP",
        r"(?P<subject>\d+)_(?P<finger>[1-6])_\d_\d{6}-\d{6}",
        session_pattern=r"_(\d)_\d{6}-\d{6}\.\w+$",
        trials_per_session=2,
    ),
    _Layout("VERA", r"(?P<crop>cropped/)?(bf|(?P<attack>pa))/([^/]+/)?(?P<subject>\d+)_(?P<finger>[LR])_\d"),
    _Layout(
        "NUPT-FPV",
        r"(Session\d/FingerVein|(?P<crop>FV_process_gray_\dclass))/(?P<subject>[^/]+)/[^/]+",
        exclude_pattern=r"/(Session\d/FingerPrint|FP_process_gray_\dclass)/",
        session_pattern=r"/(?:Session|FV_process_gray_)(\d)(?:/FingerVein|class)(?:/[^/]+){2}$",
    ),
)


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Detect a dataset's layout and label its images, without opening them.

    Args:
        path: Root directory. If it contains both raw frames and their crops, only the raw frames are used; pass the
            directory of the crops to use those.

    Returns:
        The dataset, with at least one sample.

    Raises:
        InvalidInputError: `path` is not a directory, has no labeled images, or contains several datasets.
    """
    root = Path(path).resolve()
    if not root.is_dir():
        raise InvalidInputError(f"Dataset path {path} is not a directory; pass the dataset's root directory.")
    file_paths = sorted(_find_files(root, ()), key=get_natural_sort_key)
    image_paths = list(filter(is_image_file, file_paths))
    if not image_paths:
        raise InvalidInputError(f"Dataset {path} contains no images; expected BMP, PNG, JPEG, TIFF or PGM files.")
    name = Path(os.path.abspath(path)).name  # noqa: PTH100 - resolve() would give the name of a symlink's target
    candidates = (_read_public_layout(name, layout, image_paths) for layout in _PUBLIC_LAYOUTS)
    dataset = next(filter(None, candidates), None) or _read_generic_layout(name, root, image_paths)
    if not dataset.samples:
        raise InvalidInputError(
            f"Dataset {path} has no labeled bona fide images; expected the layout PERSON/FINGER/IMAGE or FINGER/IMAGE."
        )
    return replace(dataset, unused_paths=_explain_unused_paths(dataset, file_paths))


def _explain_unused_paths(dataset: Dataset, file_paths: list[Path]) -> dict[Path, str]:
    sample_paths, unmatched_paths = {sample.path for sample in dataset.samples}, set(dataset.unmatched_paths)

    def get_reason(path: Path) -> str:
        if not path.exists():
            return "The target of the symbolic link does not exist."
        if not is_image_file(path):
            return "The file type is not supported; expected BMP, PNG, JPEG, TIFF, PGM or WebP."
        if path in unmatched_paths:
            return f"The path does not match the layout {dataset.layout}."
        return f"In the layout {dataset.layout}, this is a cropped copy, a presentation attack or a fingerprint."

    return {path: get_reason(path) for path in file_paths if path not in sample_paths}


def _read_public_layout(name: str, layout: _Layout, image_paths: list[Path]) -> Dataset | None:
    """Label the images by `layout`, or return None unless more than half of them match it."""
    matches = {path: layout.match_sample(path) for path in image_paths if not layout.is_excluded(path)}
    labels = {path: match.groupdict() for path, match in matches.items() if match}
    if 2 * len(labels) <= len(matches):
        return None
    raw_frame_labels = {path: groups for path, groups in labels.items() if not groups.get("crop")}
    samples, attack_samples = (
        _create_samples(
            (path, groups["subject"], groups.get("finger", _DEFAULT_FINGER_LABEL).replace("/", " "))
            for path, groups in (raw_frame_labels or labels).items()
            if bool(groups.get("attack")) == is_attack
        )
        for is_attack in (False, True)
    )
    samples = tuple(replace(sample, session=layout.parse_session(sample.path)) for sample in samples)
    return Dataset(name, layout.name, samples, attack_samples, tuple(path for path in matches if path not in labels))


def _read_generic_layout(name: str, root: Path, image_paths: list[Path]) -> Dataset:
    """Label the images at the most common depth by their parent directories."""
    part_count = Counter(len(path.parts) for path in image_paths).most_common(1)[0][0]
    matched_paths = [path for path in image_paths if len(path.parts) == part_count]
    unmatched_paths = tuple(path for path in image_paths if len(path.parts) != part_count)
    directory_depth = part_count - len(root.parts) - 1
    if directory_depth == 0:
        return Dataset(name, "unlabeled", ())
    if directory_depth == 1:
        labels = [(path, path.parent.name, _DEFAULT_FINGER_LABEL) for path in matched_paths]
        return Dataset(name, "finger/image", _create_samples(labels), (), unmatched_paths)
    # The same subject label under two parents is ambiguous: two sessions of one subject, or two different subjects.
    if len(parents := sorted({str(path.parents[2]) for path in matched_paths})) > 1:
        raise InvalidInputError(
            f"{root} contains several datasets, such as {parents[0]} and {parents[1]}; pass each one separately."
        )
    labels = [(path, path.parents[1].name, path.parent.name) for path in matched_paths]
    return Dataset(name, "person/finger/image", _create_samples(labels), (), unmatched_paths)


def _create_samples(labels: Iterable[tuple[Path, str, str]]) -> tuple[Sample, ...]:
    """Create samples from (path, subject, finger) tuples, numbering each finger's captures in input order."""
    capture_counts: Counter[tuple[str, str]] = Counter()
    samples = []
    for path, subject, finger in labels:
        capture_counts[subject, finger] += 1
        samples.append(Sample(path, subject, finger, capture_counts[subject, finger]))
    return tuple(
        sorted(samples, key=lambda sample: (get_natural_sort_key(sample.subject), get_natural_sort_key(sample.finger)))
    )


def _find_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """List files recursively, following symlinks except those that form a cycle."""
    if (resolved_directory := directory.resolve()) in ancestors:
        return
    for entry in directory.iterdir():
        if entry.name.startswith(".") or entry.name in _IGNORED_DIRECTORIES:
            continue
        if entry.is_dir():
            yield from _find_files(entry, (*ancestors, resolved_directory))
        elif entry.name.lower() not in _IGNORED_FILES:
            yield entry
