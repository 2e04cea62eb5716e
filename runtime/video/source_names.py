"""Classification of a camera source, and its display name without credentials."""

import os
import re
from pathlib import Path

_SCHEME = r"[A-Za-z][A-Za-z0-9+]*"
_PORT = r"(?::\d{1,5})?"
_IP_ADDRESS = r"(?:\d{1,3}(?:\.\d{1,3}){3}|\[[0-9A-Fa-f:.]+\]|localhost)"
_COMMAND_PREFIX = r"\s*(rpicam|argus|gstreamer|command):"
_REDACTED = "<redacted>"


def is_url(source: int | str) -> bool:
    """Return whether `source` starts with a URL scheme, after any whitespace."""
    return isinstance(source, str) and re.match(rf"\s*{_SCHEME}://", source) is not None


def is_device(source: int | str) -> bool:
    """Return whether `source` is a device index or a device path."""
    if isinstance(source, int) or source.startswith("/dev/v"):
        return True
    return os.path.exists(source) and Path(source).is_char_device()  # noqa: PTH110 - Path.exists raises for a long name


def is_command(source: int | str) -> bool:
    """Return whether `source` names a child process: rpicam:, argus:, gstreamer: or command:, and its arguments."""
    return isinstance(source, str) and re.match(_COMMAND_PREFIX, source) is not None


def get_device_path(source: int | str) -> Path:
    """Return the device node of a device index or a device path."""
    return Path(f"/dev/video{source}" if isinstance(source, int) else source)


def redact_source(source: int | str | os.PathLike[str]) -> str:
    """Return a name for a camera source that is safe to display and to log.

    Args:
        source: Any value that was specified as a source, valid or not.

    Returns:
        The scheme, host and port of a URL, also of one inside other text. A device, a path or a CSI camera is
        returned unchanged. Any other text may contain a password, and is replaced by "<redacted>".
    """
    text = str(source)
    if os.path.exists(text) or re.fullmatch(r"/dev/[\w/.:+-]+", text):  # noqa: PTH110
        return text
    if match := re.match(rf"{_COMMAND_PREFIX}(\d{{1,2}}\s*$)?", text):
        return f"{match[1]}:{(match[2] or _REDACTED).strip()}"
    if match := re.search(rf"""(?:^|[\s="'<])({_SCHEME}):/+(.*)""", text, re.DOTALL):
        is_scheme = match.start(1) == 0 or not re.search(r"[:=]", text[: match.start(1)].removesuffix("location="))
        return f"{match[1]}://{_extract_host(match[2])}" if is_scheme else _REDACTED
    if re.search(r"[:@=?&!]", text) or re.match(rf"\s*{_IP_ADDRESS}/", text):
        return _REDACTED
    return text


def _extract_host(location: str) -> str:
    """Return the host and port of the part of a URL that follows the scheme."""
    authority = re.split(r"[/?#\s]", location, maxsplit=1)[0]
    host = authority.rpartition("@")[2]
    # An "@" after the authority may end a password that contains a delimiter, so `host` may be part of the credentials.
    host_pattern = _IP_ADDRESS if "@" in location[len(authority) :] else rf"(?:{_IP_ADDRESS}|[\w.-]+)"
    return host if re.fullmatch(host_pattern + _PORT, host) else _REDACTED
