"""The settings of a live source."""

import math
import re
from dataclasses import dataclass
from numbers import Real

from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.video.images import MAX_PIXEL_COUNT, MIN_SIDE_LENGTH

DEFAULT_RESOLUTION = (640, 480)  # width, height; also OpenCV's default for a V4L2 device


@dataclass(frozen=True)
class CameraSettings:
    """The requested settings of a live source. None selects the source's default.

    Attributes:
        exposure: Manual exposure, in the driver's units.
        gain: Gain, in the driver's units.
        resolution: (width, height) in pixels.
        pixel_format: A V4L2 FourCC code, such as "GREY", "Y16", "YUYV" or "MJPG".

    Raises:
        ConfigurationError: A value is invalid.
    """

    exposure: float | None = None
    gain: float | None = None
    resolution: tuple[int, int] | None = None
    pixel_format: str | None = None

    def __post_init__(self) -> None:
        for name, value in (("exposure", self.exposure), ("gain", self.gain)):
            if value is not None and not (isinstance(value, Real) and abs(value) < 2**31):
                raise ConfigurationError(f"{name} must be a number of magnitude below 2**31, got {value!r}.")
        if self.pixel_format is not None and not re.fullmatch(r"[A-Za-z0-9 ]{3,4}", self.pixel_format):
            raise ConfigurationError(
                f"pixel_format must be a FourCC code such as GREY, Y16 or MJPG, got {self.pixel_format!r}."
            )
        if self.resolution and not (
            min(self.resolution) >= MIN_SIDE_LENGTH and math.prod(self.resolution) <= MAX_PIXEL_COUNT
        ):
            raise ConfigurationError(
                f"resolution must have at least {MIN_SIDE_LENGTH} pixels per side and at most {MAX_PIXEL_COUNT:,} "
                f"pixels in total, got {self.resolution}."
            )
