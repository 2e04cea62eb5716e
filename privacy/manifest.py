"""The manifest that accompanies each delivery. It names no subject, source file, device or time."""

import secrets
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from fvedge.privacy.attributes import Traits
from fvedge.privacy.epsilon import MAX_EPSILON, MIN_EPSILON
from fvedge.privacy.release import Report
from fvedge.runtime.errors import InvalidInputError

MANIFEST_PATTERN = "manifest-*.json"

_Epsilon = Annotated[float, Field(ge=MIN_EPSILON, le=MAX_EPSILON)]


class Manifest(BaseModel, frozen=True):
    """The description of the delivered images that have one mode and one budget.

    Attributes:
        format: The version of this file and of the encoding of the attributes in the images.
        mode: The mechanism.
        epsilon: The requested budget.
        true_epsilon: The budget that holds, or None if there is no guarantee.
        means: The noisy mean of each attribute in batch mode, otherwise None.
        files: The names of the images. In batch mode there is one for each subject.
    """

    format: Literal[1]
    mode: Literal["per-image", "batch", "matchable"]
    epsilon: _Epsilon
    true_epsilon: _Epsilon | None
    means: dict[str, FiniteFloat] | None
    files: Annotated[list[Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.png$")]], Field(min_length=1)]

    @model_validator(mode="after")
    def _validate_means(self) -> "Manifest":
        if self.mode == "batch" and set(self.means or ()) != set(Traits._fields):
            raise ValueError(f"means must have the keys {', '.join(Traits._fields)} in batch mode")
        return self


def encode_manifest(report: Report, means: Traits | None, file_names: list[str]) -> tuple[str, bytes]:
    """Create a manifest file.

    Args:
        report: The guarantee of the images.
        means: The noisy means of a batch, or None.
        file_names: The names of the images.

    Returns:
        A random file name, and the JSON data.
    """
    manifest = Manifest(
        format=1,
        mode="matchable" if report.identifying else "batch" if means else "per-image",
        epsilon=report.epsilon,
        true_epsilon=None if report.identifying else report.true_epsilon,
        means=means._asdict() if means else None,
        files=sorted(file_names),
    )
    return MANIFEST_PATTERN.replace("*", secrets.token_hex(16)), manifest.model_dump_json(indent=2).encode() + b"\n"


def read_manifest(path: Path) -> Manifest:
    """Read the manifest at `path`.

    Raises:
        InvalidInputError: The file is not a manifest of format 1.
        OSError: The file cannot be read.
    """
    try:
        return Manifest.model_validate_json(path.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        details = error.errors()[0]
        location = "".join(f"{part}: " for part in details["loc"][:1])
        raise InvalidInputError(
            f"{path} is not a valid manifest ({location}{details['msg']}); copy the file again, or upgrade fvedge."
        ) from None
