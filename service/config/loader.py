"""Reading of `fvedge.toml`, with error messages that name the key and contain no secret."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import tomli
from pydantic import ValidationError

from fvedge.runtime.errors import ConfigurationError
from fvedge.service.card_formats import CARD_FORMATS
from fvedge.service.config.schema import Config

CONFIG_FILE_NAME = "fvedge.toml"
MAX_CONFIG_BYTES = 64 * 1024

_SECRET_KEYS = ("mqtt.password", "osdp.key", "sync.password")
_MAX_REPORTED_VALUE = 1e18
_MIN_TYPO_SIMILARITY = 0.8


def load_config(home: Path, path: Path | None = None) -> Config:
    """Read and validate the configuration file.

    Args:
        home: Data directory. Its `fvedge.toml` is read if `path` is None.
        path: Another configuration file, which must exist.

    Returns:
        The configuration, or the defaults if `path` is None and `home` has no `fvedge.toml`.

    Raises:
        ConfigurationError: The file is unreadable, too large, not UTF-8 or not TOML, or has an invalid setting.
    """
    if path is None:
        path = home / CONFIG_FILE_NAME
        if not os.path.lexists(path):
            return Config()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigurationError(
                f"{path} exceeds {MAX_CONFIG_BYTES // 1024} KB; check that it is an {CONFIG_FILE_NAME} file."
            )
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    return parse_config(content, path)


def parse_config(content: bytes, path: Path) -> Config:
    """Validate the contents of a configuration file.

    Args:
        content: TOML in UTF-8.
        path: The file's path, for error messages and for resolving relative paths.

    Returns:
        The configuration.

    Raises:
        ConfigurationError: `content` is not UTF-8 or not TOML, or has an invalid setting.
    """
    try:
        return Config.model_validate(tomli.loads(content.decode("utf-8-sig")), context=path.parent)
    except UnicodeDecodeError as error:
        raise ConfigurationError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except ValidationError as error:
        # A misspelled key also causes a "missing" error, so an unknown key is reported first.
        first_error = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        # The pydantic exception is not chained, because its message includes secret values.
        raise ConfigurationError(f"In {path}, {_describe_validation_error(first_error)}.") from None
    except (ValueError, RecursionError) as error:
        description = re.sub(r"""['"].*['"]""", "...", str(error))  # tomli quotes parts of the file.
        raise ConfigurationError(f"{path} is not valid TOML: {description}; correct that line.") from None


def check_configured_card(home: Path, card: int | None) -> None:
    """Check that the outputs that are configured in `home` can transmit a card number.

    Args:
        home: Data directory, which may contain `fvedge.toml`.
        card: The card number. None is always valid.

    Raises:
        InvalidInputError: `card` is out of range for `osdp.format`.
        ConfigurationError: The configuration file is invalid.
    """
    if card is not None and (osdp_config := load_config(home).osdp):
        CARD_FORMATS[osdp_config.format].check_card(card)


def _describe_validation_error(details: Mapping[str, Any]) -> str:
    """Format one entry of `ValidationError.errors()` as a single line."""
    location = details["loc"]
    # A quoted key can be any text, such as a URL with a password.
    key = ".".join(str(part) if re.fullmatch(r"[\w -]+", str(part)) else '"..."' for part in location[:2])
    if details["type"] == "missing":
        return f"{key} is missing; add it"
    if details["type"] == "model_type":
        return f"{key} should be a section; write it as [{key}]"
    if details["type"] == "extra_forbidden":
        return f"{key} is not a setting; {_suggest_correction(location)}"
    requirement = re.sub(r"^(Input|Value error,|String|List) ", "", details["msg"])
    value = details["input"]
    # Strings are never reported: any of them may contain a secret, such as the password in a camera URL.
    if key not in _SECRET_KEYS and type(value) in (int, float) and abs(value) < _MAX_REPORTED_VALUE:
        requirement += f", got {value}"
    return f"{key} {requirement}; correct it"


def _suggest_correction(location: tuple[Any, ...]) -> str:
    """Name the valid key of which the unknown key at `location` is a misspelling, or list all valid keys."""
    annotation = Config.model_fields[location[0]].annotation if len(location) > 1 else Config
    section_class = (get_args(annotation) or (annotation,))[0]  # Unwraps `Section | None`.
    valid_keys = list(section_class.model_fields)
    unknown_key = str(location[-1]).lower()
    # A key with an added or a replaced word, such as rex_line or password_file, has a different meaning.
    candidates = [key for key in valid_keys if key[0] == unknown_key[:1] and abs(len(key) - len(unknown_key)) <= 1]
    similar_keys = difflib.get_close_matches(unknown_key, candidates, n=1, cutoff=_MIN_TYPO_SIMILARITY)
    if similar_keys and not unknown_key[-1].isdigit():  # line2 means a second line.
        return f"use {similar_keys[0]}"
    return f"remove it (the valid keys are {', '.join(valid_keys)})"
