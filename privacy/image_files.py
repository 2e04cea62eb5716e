"""Finding and reading fingerprint image files, including the optional WSQ format."""

import importlib
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

from fvedge.runtime.errors import FvedgeError, InvalidInputError, MissingDependencyError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video import IMAGE_FORMATS, IMAGE_SUFFIXES, is_image_file, read_image

ImageSource: TypeAlias = Array | str | os.PathLike[str]  # An image, or the path of one.
ResultT = TypeVar("ResultT")

# FVC's naming scheme. Names such as thumb_1.png and index_1.png may belong to one person, so they do not qualify.
_NUMBERED_STEM = re.compile(r"(\d{1,6})_\d{1,2}")


def read_print(path: str | os.PathLike[str]) -> Array:
    """Read a fingerprint image.

    Args:
        path: A BMP, PNG, TIFF, PGM or JPEG file, or a WSQ file if the `wsq` extra is installed.

    Returns:
        uint8 (height, width).

    Raises:
        InvalidInputError: The file cannot be read or decoded.
        MissingDependencyError: The suffix is .wsq, and the `wsq` extra is not installed.
    """
    try:
        importlib.import_module("wsq")  # Registers the format with Pillow.
    except ImportError as error:
        if Path(path).suffix.lower() == ".wsq":
            raise MissingDependencyError(
                f"Reading {path} requires the WSQ decoder; install it with `pip install 'fvedge[wsq]'`."
            ) from error
        return read_image(path)
    try:
        return read_image(path, (*IMAGE_FORMATS, "WSQ"))
    except FvedgeError:
        raise
    except Exception as error:  # The WSQ decoder raises the base Exception class.
        raise InvalidInputError(f"{path} is truncated or corrupt; copy the file again.") from error


def process_image(source: ImageSource, process: Callable[[Array], ResultT]) -> ResultT:
    """Return `process(image)`. If `source` is a path, read the image from it, and name it in an `InvalidInputError`."""
    if not isinstance(source, str | os.PathLike):
        return process(source)
    gray = read_print(source)
    try:
        return process(gray)
    except InvalidInputError as error:
        raise InvalidInputError(f"{source}: {error}") from error


def find_image_paths(directory: Path) -> list[Path]:
    """Return the sorted fingerprint files in `directory` at any depth, excluding hidden files and directories.

    Raises:
        InvalidInputError: There is no such file.
    """
    paths = [
        path
        for child in sorted(directory.iterdir())
        for path in (child, *sorted(child.rglob("*")))  # Unlike `rglob` alone, this follows a linked subdirectory.
        if is_image_file(path, IMAGE_SUFFIXES | {".wsq"})
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    if not paths:
        raise InvalidInputError(f"{directory} contains no BMP, PNG, TIFF, PGM, JPEG or WSQ file; check the path.")
    return paths


def find_subject_images(directory: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """Group the fingerprint files of a directory by subject.

    Args:
        directory: Contains one subdirectory per subject, with images at any depth, or files named
            `<subject number>_<capture number>`.

    Returns:
        The paths by subject name, for `protect_batch`.

    Raises:
        InvalidInputError: There is no image, or the subject of an image is unknown.
    """
    paths_by_subject = defaultdict(list)
    for path in find_image_paths(Path(directory)):
        if len(parts := path.relative_to(directory).parts) > 1:
            paths_by_subject[parts[0]].append(path)
        elif match := _NUMBERED_STEM.fullmatch(path.stem):
            paths_by_subject[match[1]].append(path)
        else:
            raise InvalidInputError(
                f"The subject of {path} is unknown; move it to a subdirectory that is named after the subject, "
                "or pass --subject if all images belong to one person."
            )
    return dict(paths_by_subject)
