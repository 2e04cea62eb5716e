"""The frame source interface."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from fvedge.runtime.errors import CameraError, ConfigurationError
from fvedge.runtime.utils.arrays import Array

DEFAULT_FRAME_INTERVAL_S = 1 / 30  # for sources with no known frame rate

SourceT = TypeVar("SourceT", bound="FrameSource")


@dataclass(frozen=True, eq=False)
class Tick:
    """A timestamped frame.

    Attributes:
        frame: A grayscale, BGR or BGRA image, or None while the source has no valid frame.
        time: The timestamp in seconds, on the source's clock.
        arrived: The `time.monotonic` time at which the frame was captured, as far as the source can determine it.
            Defaults to the current time.
        may_be_frozen: Whether the source has no recent evidence that the image is live. A finger in such a frame must
            not be identified or enrolled.
    """

    frame: Array | None
    time: float
    arrived: float = field(default_factory=lambda: time.monotonic())
    may_be_frozen: bool = False


class FrameSource(ABC):
    """Base class of frame sources. Subclass it for a sensor that OpenCV cannot open.

    A source is a context manager that calls `close`, and an iterable of its frames.
    """

    @abstractmethod
    def ticks(self) -> Iterator[Tick]:
        """Yield timestamped frames until the source ends or is closed.

        A live source must yield at least twice per second, with `frame=None` if no frame is available.
        """

    @property
    def fault(self) -> str | None:
        """A one-sentence reason why no frames are currently delivered, or None."""
        return None

    @property
    def warnings(self) -> list[str]:
        """One message for each setting that could not be applied."""
        return []

    def set_exposure(self, exposure: float) -> None:
        """Change the exposure, in the source's units. Raises `ConfigurationError` unless a subclass overrides it."""
        raise ConfigurationError(f"The source has no exposure control; cannot set exposure={exposure}.")

    def set_gain(self, gain: float) -> None:
        """Change the gain, in the source's units. Raises `ConfigurationError` unless a subclass overrides it."""
        raise ConfigurationError(f"The source has no gain control; cannot set gain={gain}.")

    def __iter__(self) -> Iterator[Array]:
        return (tick.frame for tick in self.ticks() if tick.frame is not None)

    def read(self) -> Array:
        """Block until the next frame is available, and return it.

        Raises:
            CameraError: The source has failed or has ended.
        """
        for tick in self.ticks():
            if tick.frame is not None:
                return tick.frame
            if self.fault:
                raise CameraError(self.fault)
        raise CameraError("The source has no more frames; open it again.")

    def close(self) -> None:  # noqa: B027 - optional, because a source may own no resources
        """Release the source's resources."""

    def __enter__(self: SourceT) -> SourceT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def timestamp_frames(frames: FrameSource | Iterable[Array]) -> Iterator[Tick]:
    """Convert frames to ticks.

    Args:
        frames: A frame source, whose ticks are passed through, or an iterable of images.

    Yields:
        One tick for each frame. The timestamps of an iterable advance by the elapsed time, but by at least
        `DEFAULT_FRAME_INTERVAL_S` for each frame.
    """
    if isinstance(frames, FrameSource):
        yield from frames.ticks()
        return
    timestamp = 0.0
    previous_arrival_time = time.monotonic()
    for frame in frames:
        arrival_time = time.monotonic()
        timestamp += max(arrival_time - previous_arrival_time, DEFAULT_FRAME_INTERVAL_S)
        previous_arrival_time = arrival_time
        yield Tick(frame, timestamp)
