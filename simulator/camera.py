"""A simulated camera and an MJPEG server that present synthetic fingers on request."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import cv2
import numpy as np

from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.source import DEFAULT_FRAME_INTERVAL_S, FrameSource, Tick
from fvedge.simulator.finger import Finger
from fvedge.simulator.noise import Image
from fvedge.simulator.sensor import Sensor

TRAILING_EMPTY_FRAME_COUNT = 12  # after each presentation
# At these values, a finger has the brightness that the sensor renders.
DEFAULT_EXPOSURE = 100.0
DEFAULT_LAMP_LEVEL = 0.25
DEFAULT_THICKNESS_MM = 17.0
_ATTENUATION_PER_MM = 0.278  # of near-infrared light in the finger; 12 mm is 4 times brighter, and 24 mm 7 times darker
_NOISE_PATTERN_COUNT = 7
_JPEG_QUALITY = 85


class SimulatedCamera(FrameSource):
    """Yields 30 frames per second: the queued presentations, and otherwise the empty sensor.

    The light in a frame is proportional to the exposure, the gain, the lamp level and the finger's transmittance.

    >>> camera = SimulatedCamera()
    >>> camera.present_finger(Finger(1))

    Args:
        sensor: Renders the frames. Defaults to `Sensor()`.
        real_time: Whether `ticks` waits for each frame's time.
        control_latency_frames: The number of frames that are unaffected by a new exposure, gain or lamp level.

    Attributes:
        sensor: The sensor in use.
        presentation_start_time: The `time.monotonic` time of the first frame of the latest presentation.
    """

    def __init__(
        self, sensor: Sensor | None = None, *, real_time: bool = True, control_latency_frames: int = 0
    ) -> None:
        self._real_time = real_time
        self._exposure, self._gain, self._lamp_level = DEFAULT_EXPOSURE, 1.0, DEFAULT_LAMP_LEVEL
        self._light_factors = deque([1.0] * control_latency_frames)
        self.sensor = sensor or Sensor()
        self.presentation_start_time = 0.0
        self._empty_frame = self.sensor.empty(0)
        self._capture_seeds = itertools.count(1000)
        self._frame_queue: deque[tuple[Image, float]] = deque()  # frame, relative transmittance
        self._closed = threading.Event()
        noise = np.random.default_rng(0).integers(0, 3, (_NOISE_PATTERN_COUNT, *self._empty_frame.shape), np.uint8)
        self._noise_patterns = itertools.cycle(noise)

    @property
    def is_empty(self) -> bool:
        """Whether all queued frames have been yielded."""
        return not self._frame_queue

    def set_exposure(self, exposure: float) -> None:
        """Set the exposure, which is initially 100. A value outside [0, 10000] raises `ConfigurationError`."""
        self._exposure = _validate_control("exposure", exposure, 10_000)

    def set_gain(self, gain: float) -> None:
        """Set the gain factor, which is initially 1. A value outside [0, 64] raises `ConfigurationError`."""
        self._gain = _validate_control("gain", gain, 64)

    def set_lamp(self, level: float) -> None:
        """Set the lamp's duty cycle, which is initially 0.25. A value outside [0, 1] raises `ConfigurationError`."""
        self._lamp_level = _validate_control("level", level, 1)

    def present_finger(
        self, finger: Finger, duration_s: float = 0.9, thickness_mm: float = DEFAULT_THICKNESS_MM
    ) -> None:
        """Queue a presentation, followed by `TRAILING_EMPTY_FRAME_COUNT` frames of the empty sensor.

        Args:
            finger: The synthetic finger. Each call renders a new capture of it.
            duration_s: The duration of the presentation.
            thickness_mm: From 12 for a very thin finger to 24 for a very thick one. It affects only the brightness.
        """
        frame = self.sensor.capture(finger, next(self._capture_seeds))
        frame_count = round(duration_s / DEFAULT_FRAME_INTERVAL_S)
        transmittance = math.exp(_ATTENUATION_PER_MM * (DEFAULT_THICKNESS_MM - thickness_mm))
        empty_frames = [(self._empty_frame, 1.0)] * TRAILING_EMPTY_FRAME_COUNT
        self._frame_queue.extend([(frame, transmittance)] * frame_count + empty_frames)

    def ticks(self) -> Iterator[Tick]:
        """Yield frames with added sensor noise, each uint8 of shape (height, width), until the camera is closed."""
        next_frame_time = time.monotonic()
        previous_frame = self._empty_frame
        for index in itertools.count():
            if self._closed.wait(next_frame_time - time.monotonic() if self._real_time else 0):
                return
            next_frame_time = max(next_frame_time + DEFAULT_FRAME_INTERVAL_S, time.monotonic())
            frame, transmittance = self._frame_queue.popleft() if self._frame_queue else (self._empty_frame, 1.0)
            if previous_frame is self._empty_frame and frame is not previous_frame:
                self.presentation_start_time = time.monotonic()
            previous_frame = frame
            yield Tick(self._expose_frame(frame, transmittance), index * DEFAULT_FRAME_INTERVAL_S)

    def close(self) -> None:
        """End the iteration of `ticks`."""
        self._closed.set()

    def _expose_frame(self, frame: Image, transmittance: float) -> Image:
        self._light_factors.append(
            self._exposure / DEFAULT_EXPOSURE * self._gain * self._lamp_level / DEFAULT_LAMP_LEVEL
        )
        if (light_factor := self._light_factors.popleft() * transmittance) != 1:
            scaled_frame = cv2.convertScaleAbs(frame, alpha=light_factor**self.sensor.gamma)
            frame = np.minimum(scaled_frame, self.sensor.saturation_level)
        return cv2.add(frame, next(self._noise_patterns))


def _validate_control(name: str, value: float, max_value: float) -> float:
    if not 0 <= value <= max_value:
        raise ConfigurationError(f"{name} must be in [0, {max_value}], got {value}.")
    return value


class SimulatedStream:
    """Serves a simulated camera as an MJPEG stream on a loopback port.

    Args:
        camera: The source of the frames. `close` also closes it.

    Attributes:
        camera: The source of the frames.
        url: The URL of the stream.
        state: Set it to inject a failure: "frozen" repeats the last frame, "stalled" keeps the connections open but
            sends nothing, and "disconnected" closes the connections. "playing" restores normal operation.
    """

    def __init__(self, camera: SimulatedCamera) -> None:
        self.camera = camera
        self.state: Literal["playing", "frozen", "stalled", "disconnected"] = "playing"
        self._latest_jpeg = b""
        self._frame_ready = threading.Condition()
        send_frames = self._send_frames

        class StreamHandler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                with suppress(OSError):
                    send_frames(self)

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), StreamHandler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/video.mjpg"
        for target in (self._encode_frames, self._server.serve_forever):
            threading.Thread(target=target, daemon=True).start()

    def close(self) -> None:
        """Close the connections, the camera and the server."""
        self.state = "disconnected"
        self.camera.close()
        self._server.shutdown()
        self._server.server_close()

    def _encode_frames(self) -> None:
        for frame in self.camera:
            if self.state == "playing":
                self._latest_jpeg = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
            with self._frame_ready:
                self._frame_ready.notify_all()

    def _send_frames(self, handler: BaseHTTPRequestHandler) -> None:
        response_header = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n"
        while self.state != "disconnected":
            with self._frame_ready:
                self._frame_ready.wait(1)
            if self.state != "stalled" and (jpeg := self._latest_jpeg):
                part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
                handler.wfile.write(response_header + part)
                response_header = b""
