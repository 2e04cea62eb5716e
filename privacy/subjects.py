"""Validation of subject names, and the key under which the spellings of one name share a privacy budget."""

import re
import unicodedata

from fvedge.runtime.errors import InvalidInputError

MAX_SUBJECT_LENGTH = 200
# Modifier letters (which include apostrophes), accents, Hebrew and Arabic vowel marks, and variation selectors.
_OPTIONAL_MARKS = re.compile("[\u02b0-\u036f\u0591-\u05c7\u0640\u064b-\u065f\ufe00-\ufe0f]")
# Letters that Unicode does not decompose, and Cyrillic and Greek homoglyphs of Latin letters.
_LATIN_EQUIVALENTS = str.maketrans(
    dict(zip("øłđħıаеіјѕвкмнорстухαβεζηικμνορτυχ", "oldhiaeijsbkmhopctyxabezhikmnoptyx", strict=True))
    | {"æ": "ae", "œ": "oe"}
)


def normalize_subject(subject: str) -> str:
    """Return the displayed form of a name: Unicode form NFKC, case-folded, with runs of whitespace collapsed.

    Raises:
        InvalidInputError: `subject` is not 1 to MAX_SUBJECT_LENGTH printable characters.
    """
    name = " ".join(unicodedata.normalize("NFKC", subject).casefold().split()) if isinstance(subject, str) else ""
    if not 0 < len(name) <= MAX_SUBJECT_LENGTH or not name.isprintable():
        raise InvalidInputError(f"subject must be 1 to {MAX_SUBJECT_LENGTH} printable characters, got {subject!r:.60}.")
    return name


def compute_subject_key(name: str) -> str:
    """Return a key that ignores punctuation, spacing, accents, homoglyphs, leading zeros and "Last, First" order.

    Args:
        name: The result of `normalize_subject`.

    Returns:
        The key. Separate numbers remain separate, so "1-23" and "12-3" differ.
    """
    text = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", name)).translate(_LATIN_EQUIVALENTS)
    if re.fullmatch(r"[^,\d]+,[^,\d]+", text):
        text = "".join(reversed(text.split(",")))
    text = re.sub(r"\d+", lambda number: f"{int(number[0])}N", text)  # Case folding has removed every other "N".
    return "".join(character for character in text if unicodedata.category(character)[0] in "LMN") or name
