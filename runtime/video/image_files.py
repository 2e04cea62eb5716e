"""Selection and ordering of image files by name."""

import re
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".dib", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)


def is_image_file(path: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> bool:
    """Test a file name, without opening the file.

    Args:
        path: The path to test.
        suffixes: The accepted suffixes, in lowercase and with the leading dot.

    Returns:
        True if the suffix is accepted and the file is not hidden, which excludes the `._*` metadata files of macOS.
    """
    return path.suffix.lower() in suffixes and not path.name.startswith(".")


def get_natural_sort_key(name: str | Path) -> tuple[list[str | int], str]:
    """Return a sort key that compares the digit sequences in `name` numerically, so that 2 precedes 10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(name)
