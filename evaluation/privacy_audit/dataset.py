"""Partition a fingerprint dataset into candidate sets: fingers of one sensor, for closed-set identification."""

from collections import defaultdict
from pathlib import Path

from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.video import IMAGE_SUFFIXES, is_image_file

MAX_CANDIDATE_COUNT = 10

CandidateSet = list[list[Path]]  # Indexed by finger, then by capture.


def find_candidate_sets(dataset_directory: Path) -> list[CandidateSet]:
    """Group the image files of a dataset by sensor and finger.

    Args:
        dataset_directory: Contains `<sensor>/<finger>/<capture>` or FVC's `<sensor>/<finger>_<capture>`, at any depth.

    Returns:
        Sets of 2 to 10 fingers from one sensor. Each finger has at least 2 captures.

    Raises:
        InvalidInputError: No sensor has 2 fingers with 2 captures each.
    """
    paths_by_directory = defaultdict(list)
    for path in sorted(dataset_directory.rglob("*")):
        if is_image_file(path, IMAGE_SUFFIXES | {".wsq"}):
            paths_by_directory[path.parent].append(path)
    fingers_by_sensor: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for directory, paths in paths_by_directory.items():
        finger_names = [path.stem.rpartition("_")[0] for path in paths]
        if len(set(finger_names) - {""}) > 1:
            for finger_name, path in zip(finger_names, paths, strict=True):
                fingers_by_sensor[directory][finger_name or path.stem].append(path)
        else:
            fingers_by_sensor[directory.parent][directory.name] = paths
    candidate_sets = []
    for fingers in fingers_by_sensor.values():
        eligible_fingers = [captures for captures in fingers.values() if len(captures) > 1]
        for start in range(0, len(eligible_fingers) - 1, MAX_CANDIDATE_COUNT):
            candidate_sets.append(eligible_fingers[start : start + MAX_CANDIDATE_COUNT])
    if not candidate_sets:
        raise InvalidInputError(
            f"{dataset_directory} must contain at least 2 fingers with 2 captures each; "
            "use the layout <finger>/<capture>.png or <finger>_<capture>.tif."
        )
    return candidate_sets
