"""Bulk enrollment from image files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fvedge.runtime.enrollment.consistency import MAX_CAPTURES
from fvedge.runtime.enrollment.enroll import enroll_in_batches
from fvedge.runtime.enrollment.rules import EnrollmentOptions
from fvedge.runtime.enrollment.template_cache import TemplateCache
from fvedge.runtime.errors import FvedgeError, InvalidInputError
from fvedge.runtime.gallery import Finger
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.progress import track_progress
from fvedge.runtime.video import read_image


@dataclass
class FileEnrollmentReport:
    """The result of a bulk enrollment from image files.

    Attributes:
        enrolled_fingers: The new records.
        unchanged_fingers: The records of the fingers that were already enrolled.
        rejected_fingers: The error for each (name, label) that was not enrolled.
        unused_files: The reason for each file that was unreadable, discarded, or beyond the capture count.
    """

    enrolled_fingers: list[Finger] = field(default_factory=list)
    unchanged_fingers: list[Finger] = field(default_factory=list)
    rejected_fingers: dict[tuple[str, str], FvedgeError] = field(default_factory=dict)
    unused_files: dict[Path, str] = field(default_factory=dict)


def enroll_image_files(
    cache: TemplateCache,
    image_paths: Mapping[tuple[str, str], Sequence[Path]],
    options: EnrollmentOptions | None = None,
    capture_count: int = MAX_CAPTURES,
) -> FileEnrollmentReport:
    """Enroll each finger from its first readable image files. Repeating a call changes nothing.

    Args:
        cache: The gallery's templates. Do not hold its lock.
        image_paths: The image files of each (name, label).
        options: The overridden checks. By default, none.
        capture_count: The number of images to use per finger.

    Returns:
        The enrolled fingers, and the fingers and files that were skipped.

    Raises:
        StorageError: A transaction failed. Earlier batches remain committed.
    """
    options, report = options or EnrollmentOptions(), FileEnrollmentReport()
    decoded_paths: dict[tuple[str, str], list[Path]] = {key: [] for key in image_paths}

    def read_images(key: tuple[str, str]) -> Iterator[Array]:
        for path in image_paths[key]:
            if len(decoded_paths[key]) == capture_count:
                report.unused_files[path] = (
                    f"The limit is {capture_count} images per finger; raise --captures, or give each finger its own "
                    "directory."
                )
                continue
            try:
                yield read_image(path)
                decoded_paths[key].append(path)
            except FvedgeError as error:
                report.unused_files[path] = str(error)
        if not decoded_paths[key]:
            raise InvalidInputError("None of the finger's image files is readable; replace them.")

    keys = track_progress(image_paths.keys(), "Enrolling", "finger")
    requests = ((name, read_images((name, label)), label) for name, label in keys)
    results = enroll_in_batches(cache, requests, options, keep_enrolled=not options.replace)
    for key, result in zip(image_paths, results, strict=True):
        if isinstance(result, FvedgeError):
            report.rejected_fingers[key] = result
        else:
            (report.enrolled_fingers if result.is_stored else report.unchanged_fingers).append(result.finger)
            for index, reason in result.discarded_captures.items():
                report.unused_files[decoded_paths[key][index]] = reason
    return report
