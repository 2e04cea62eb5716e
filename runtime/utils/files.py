"""Atomic, durable file writes and inter-process directory locks."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Create or replace a file atomically, and flush it to disk.

    Args:
        path: The destination. Its directory must exist.
        data: The new contents.
        mode: The permission bits of the file.

    Raises:
        OSError: The write failed. No partially written file remains.
    """
    with open_atomically(path, mode) as file:
        file.write(data)


@contextmanager
def open_atomically(path: Path, mode: int = 0o644) -> Iterator[BinaryIO]:
    """Yield a new file, which is flushed to disk and replaces `path` when the block succeeds.

    Until then the file has no name, so a killed process leaves nothing. On a file system without `O_TMPFILE` it has a
    temporary name, and the next call for `path` deletes it.

    Args:
        path: The destination. Its directory must exist.
        mode: The permission bits of the file.

    Raises:
        OSError: The write failed. No partially written file remains.
    """
    temporary_path = generate_temporary_path(path)
    if not (anonymous_descriptor := _open_anonymous_file(path.parent)):
        _delete_stale_files(path)
    descriptor = anonymous_descriptor or os.open(temporary_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            with suppress(OSError):  # The file system may not support locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield file
            file.flush()
            with suppress(PermissionError):  # FAT has no permission bits.
                os.fchmod(descriptor, mode)
            os.fsync(descriptor)
            if anonymous_descriptor:
                with _open_directory(_DESCRIPTOR_DIRECTORY) as directory_descriptor:
                    os.link(str(descriptor), temporary_path, src_dir_fd=directory_descriptor)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def generate_temporary_path(path: Path) -> Path:
    """Return a random hidden sibling of `path`."""
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, which makes file creations, renames and deletions durable."""
    with _open_directory(directory) as descriptor:
        os.fsync(descriptor)


@contextmanager
def lock_directory(directory: Path, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive advisory lock (`flock`) on a directory.

    Args:
        directory: An existing directory.
        wait: Whether to block until the lock is available.

    Raises:
        BlockingIOError: `wait` is False and the directory is already locked.
    """
    with _open_directory(directory) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        process_id = os.getpid()
        try:
            yield
        finally:
            if os.getpid() == process_id:  # Closing would not release the lock while a forked child has the descriptor.
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def _open_anonymous_file(directory: Path) -> int | None:
    if hasattr(os, "O_TMPFILE") and _DESCRIPTOR_DIRECTORY.is_dir():
        with suppress(OSError):
            return os.open(directory, os.O_RDWR | os.O_TMPFILE, 0o600)
    return None


def _delete_stale_files(path: Path) -> None:
    """Delete the temporary files of `path` whose writer has exited."""
    pattern = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{16}}\.tmp")
    for name in filter(pattern.fullmatch, os.listdir(path.parent)):  # noqa: PTH208 - faster in a large directory
        with suppress(OSError), path.with_name(name).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.with_name(name).unlink()


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
