"""Validation and normalization of person names and finger labels."""

import hashlib
import re
import unicodedata

from fvedge.runtime.errors import InvalidInputError

MAX_NAME_LENGTH = 200
# Pasted text often starts or ends with zero-width characters.
_OUTER_WHITESPACE = re.compile(r"^[\s\u200b\u200e\u200f\u2060\ufeff]+|[\s\u200b\u200e\u200f\u2060\ufeff]+$")
# Control characters, line separators, bidirectional overrides and lone surrogates.
_FORBIDDEN_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Unicode's default ignorable code points, and the blank braille pattern.
_INVISIBLE_CHARACTER = re.compile(
    r"[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u2060-\u206f\u2800\u3164\ufe00-\ufe0f"
    r"\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_ACCENT = re.compile(r"[\u0300-\u036f]")
# Apostrophes and dashes, and the letters that have no decomposition.
_SEARCH_FOLDING = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc`", "'")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014", "-")
    | {"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"}
)
_SEPARATORS = re.compile(r"([0-9])[-\s'.,_]+(?=[0-9])|[-\s'.,_]")


def clean_name(name: str, description: str = "A name", *, allow_invisible: bool = False) -> str:
    """Validate a name, and convert it to the form that is stored and displayed.

    Args:
        name: The name as entered.
        description: The subject of the error message.
        allow_invisible: Accept a name with no visible character, which format 1 could store.

    Returns:
        The name in Unicode form NFC, without leading or trailing whitespace.

    Raises:
        InvalidInputError: `name` is not one line of 1 to `MAX_NAME_LENGTH` characters.
    """
    if not isinstance(name, str):
        received = type(name).__name__
    else:
        if len(name) <= 4 * MAX_NAME_LENGTH:  # Bounds the cost of normalizing untrusted input.
            name = unicodedata.normalize("NFC", _OUTER_WHITESPACE.sub("", name))
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            received = f"{len(name)} characters"
        elif forbidden := _FORBIDDEN_CHARACTER.search(name):
            received = f"the character U+{ord(forbidden[0]):04X}"
        elif not (allow_invisible or _INVISIBLE_CHARACTER.sub("", name).strip()):
            received = "only invisible characters"
        else:
            return name
    raise InvalidInputError(
        f"{description} is invalid: expected one line of 1 to {MAX_NAME_LENGTH} characters without control "
        f"characters, got {received}; enter it again."
    )


def clean_label(label: str) -> str:
    """Apply `clean_name` to a finger label."""
    return clean_name(label, "A finger label")


def get_name_key(name: str) -> str:
    """Return the lookup key of a normalized name: Unicode form NFKC, with runs of whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", name).split())


def get_label_key(label: str) -> str:
    """Return the lookup key of a normalized finger label. Unlike a name key, it is case-insensitive."""
    return get_name_key(label).casefold()


def get_search_key(text: str) -> str:
    """Return `text` for searching and sorting: in lowercase, without accents or invisible characters."""
    if text.isascii():
        return text.lower().replace("`", "'")
    decomposed_text = unicodedata.normalize("NFKD", _INVISIBLE_CHARACTER.sub("", text)).casefold()
    return _ACCENT.sub("", decomposed_text).translate(_SEARCH_FOLDING)


def get_similarity_key(name: str) -> str:
    """Return the key that near-duplicate names share: the search key without separators, except in numbers."""
    return _SEPARATORS.sub(lambda match: f"{match[1]} " if match[1] else "", get_search_key(name))


def hash_text(text: str) -> str:
    """Return the SHA-256 of `text`, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def hash_external_id(external_id: str) -> str:
    """Return the hash that a removed person's tombstone has. No name has it, and leading zeros do not affect it."""
    return hash_text(f"\0{external_id.lstrip('0')}")


def get_name_hashes(name: str) -> set[str]:
    """Return the hashes that a tombstone of `name` may have. Format 1 hashed the case-sensitive name key."""
    name_key = get_name_key(name)
    return {hash_text(key) for key in (get_similarity_key(name), name_key, name_key.lower(), name_key.title())}
