"""The interface between `LiveCamera` and each type of live source."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from fvedge.runtime.errors import CameraError
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.video.settings import CameraSettings

STALL_TIMEOUT_S = 1.5  # a live source with no new frame for this long has failed
OPEN_TIMEOUT_S = 7  # FFmpeg probes a stream for up to 5 s
FIRST_FRAME_TIMEOUT_S = 12  # covers a key frame interval of 10 s


class Encoding(Enum):
    """How frames are transmitted, which determines the evidence that the image is live."""

    RAW = auto()  # from a local device, with its sensor noise
    JPEG = auto()  # each frame is compressed separately, and may have a text overlay
    INTERFRAME = auto()  # H.264 and similar, which remove sensor noise and add coding noise


class ReceivedFrame(NamedTuple):
    """A decoded frame.

    Attributes:
        image: A grayscale or BGR image, uint8 or uint16.
        capture_time: The estimated `time.monotonic` time of the capture, or None while it cannot be estimated.
        is_discontinuous: Whether the earlier frames of the connection may be decoder artifacts.
    """

    image: Array
    capture_time: float | None
    is_discontinuous: bool = False


class Connection(ABC):
    """One connection to a live source. It is used by one thread at a time, and discarded after any error.

    Attributes:
        encoding: How the frames are transmitted.
        is_age_exact: Whether the capture times come from the source's timestamps, so that a delay that ends is
            observable. Otherwise, only a new connection resets the estimated delay.
        warnings: One message for each setting that the source did not apply.
    """

    encoding = Encoding.RAW
    is_age_exact = True
    warnings: Sequence[str] = ()

    @abstractmethod
    def read_frame(self) -> ReceivedFrame:
        """Block until the next frame is decoded, and return it.

        Raises:
            CameraError: The connection failed.
        """

    def update_controls(self, settings: CameraSettings) -> bool:
        """Apply a new exposure and gain. Return False if that requires a new connection."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Release the device, socket or process."""


def create_disconnection_error(display_name: str) -> CameraError:
    """Return the error for a source, named `display_name`, that stopped delivering frames."""
    return CameraError(f"Camera {display_name} is disconnected; check its cable and power supply.")
