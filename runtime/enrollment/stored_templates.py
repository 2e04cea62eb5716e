"""Reading a finger's stored captures, such that a corrupt row affects that finger only."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from fvedge.runtime.errors import CorruptDatabaseError, UnusableFrameError
from fvedge.runtime.extraction import PREPROCESSING_VERSION, Extractor, Template
from fvedge.runtime.gallery import Finger, Store, decode_frame

_logger = logging.getLogger(__name__)


def extract_templates(frames: Iterable[bytes], extractor: Extractor) -> list[Template]:
    """Return the templates of stored JPEG frames, omitting each frame that fails to be acquired."""
    templates = []
    for frame in frames:
        with suppress(UnusableFrameError):
            templates.append(extractor.extract(decode_frame(frame)))
    return templates


def read_frames(store: Store, finger: Finger) -> list[bytes]:
    """Return a finger's JPEG frames, or none with a warning if they are corrupt. Call it in a transaction."""
    return _read_intact_row(store, finger, store.read_frames, "frames")


def read_packed_templates(store: Store, finger: Finger) -> list[bytes]:
    """Like `read_frames`, for the finger's serialized templates of the active version."""
    return _read_intact_row(store, finger, store.read_templates, "templates")


def read_templates(store: Store, finger: Finger) -> list[Template]:
    """Like `read_packed_templates`, but parsed. There are none if the gallery has another preprocessing version."""
    if store.template_version.preprocessing_version != PREPROCESSING_VERSION:
        return []
    return [Template.unpack(data) for data in read_packed_templates(store, finger)]


def _read_intact_row(store: Store, finger: Finger, read_row: Callable[[int], list[bytes]], table: str) -> list[bytes]:
    try:
        return read_row(finger.id)
    except CorruptDatabaseError:
        message = "The %s of %s's %s in %s are corrupt; run `fvedge gallery check`."
        _logger.warning(message, table, finger.person, finger.label, store.database.name)
        return []
