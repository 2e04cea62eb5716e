"""A live frame source with a reader thread, failure reporting and reconnection."""

import atexit
import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import cv2

from fvedge.runtime.errors import CameraError, ConfigurationError, FvedgeError
from fvedge.runtime.source import FrameSource, Tick
from fvedge.runtime.video.connection import (
    FIRST_FRAME_TIMEOUT_S,
    OPEN_TIMEOUT_S,
    STALL_TIMEOUT_S,
    Connection,
    Encoding,
    create_disconnection_error,
)
from fvedge.runtime.video.connector import Connector
from fvedge.runtime.video.frame_filter import MAX_FRAME_AGE_S, FrameFilter, Rejection
from fvedge.runtime.video.settings import CameraSettings
from fvedge.runtime.video.source_names import redact_source

MAX_TICK_INTERVAL_S = 0.2  # a tick without a frame is yielded after this interval
RECONNECT_DELAY_S = 0.5
WARM_UP_S = 4.0  # added to the stall timeout for the first frame
DELAYED_RECONNECT_TIMEOUT_S = 7.0  # a source with timestamps is reconnected after its frames are too old for this long
FROZEN_RECONNECT_TIMEOUT_S = 5.0  # a source that is frozen for this long is reconnected
UNCHANGED_WARNING_TIMEOUT_S = 120.0  # for an interframe stream; longer than any key frame interval
READER_TIMEOUT_S = 3.0  # a reader thread that is blocked in a read for this long is replaced
MAX_READER_THREADS = 4  # including the replaced threads that are still blocked
_CONNECTION_TIMEOUT_S = 2 * OPEN_TIMEOUT_S + FIRST_FRAME_TIMEOUT_S  # replaces READER_TIMEOUT_S until the first frame
_FROZEN_POLL_INTERVAL_S = 0.01


class LiveCamera(FrameSource):
    """Reads a live source on a background thread, and buffers only the latest frame.

    Args:
        source: A device index, a device path, a URL or a command.
        settings: Applied on every connection.
        wait: Whether a failure of the first connection is reported in `fault`, as later failures are.

    Raises:
        CameraError: The first connection failed, and `wait` is false.
        ConfigurationError: A command is malformed, or does not support `settings`.
    """

    def __init__(self, source: int | str, settings: CameraSettings, *, wait: bool = False) -> None:
        self._settings = settings
        self._display_name = redact_source(source)
        self._frame_ready = threading.Condition()
        self._closed = threading.Event()
        self._connector = Connector(source, self._closed)
        self._latest_tick: Tick | None = None
        self._error_message: str | None = None
        self._is_delayed = False
        self._is_unchanged = False
        self._setting_warnings: list[str] = []
        self._reader_threads: list[threading.Thread] = []
        try:
            connection = self._open_connection()
        except CameraError as error:
            if not wait:
                raise
            connection, self._error_message = None, str(error)
        self._last_frame_time = time.monotonic() + WARM_UP_S
        self._start_reader(connection, settings)
        atexit.register(self.close)  # a thread that is in an OpenCV call at interpreter shutdown can crash the process

    @property
    def fault(self) -> str | None:
        """The reason why no frames are currently delivered, or None."""
        if self._error_message or time.monotonic() - self._last_frame_time <= STALL_TIMEOUT_S:
            return self._error_message
        if self._is_delayed:
            return (
                f"Camera {self._display_name} delivers delayed frames, limit {MAX_FRAME_AGE_S:g} s; check the network, "
                "or lower the stream's bit rate."
            )
        return f"Camera {self._display_name} delivers no new frames; check its cable and power supply."

    @property
    def warnings(self) -> list[str]:
        """One message for each setting that was not applied, and one for a stream that does not change."""
        message = f"No pixel has changed for {UNCHANGED_WARNING_TIMEOUT_S:g} s; check that the camera is not frozen."
        return [*self._setting_warnings, message] if self._is_unchanged else self._setting_warnings

    def set_exposure(self, exposure: float) -> None:
        """Request a new exposure, which the reader thread applies after its current frame."""
        self._set_control("exposure", exposure)

    def set_gain(self, gain: float) -> None:
        """Request a new gain, which the reader thread applies after its current frame."""
        self._set_control("gain", gain)

    def ticks(self) -> Iterator[Tick]:
        """Yield the latest frame, or a tick without a frame after `MAX_TICK_INTERVAL_S`, until closed."""
        while not self._closed.is_set():
            with self._frame_ready:
                self._frame_ready.wait_for(lambda: self._latest_tick or self._closed.is_set(), MAX_TICK_INTERVAL_S)
                tick, self._latest_tick = self._latest_tick, None
            now = time.monotonic()
            if tick and now - tick.arrived <= MAX_FRAME_AGE_S:
                yield tick
                continue
            self._reader_threads = [thread for thread in self._reader_threads if thread.is_alive()]
            if now > self._read_deadline and len(self._reader_threads) < MAX_READER_THREADS:
                self._start_reader(None, self._settings)
            yield Tick(None, now)

    def close(self) -> None:
        """Stop the reader thread, which releases the device."""
        atexit.unregister(self.close)
        self._closed.set()
        with self._frame_ready:
            self._frame_ready.notify_all()
        self._active_reader.join(2 * STALL_TIMEOUT_S)

    def _set_control(self, name: str, value: Any) -> None:
        if not self._connector.has_control(name):
            raise ConfigurationError(
                f"Camera {self._display_name} has no {name} control; use a device, or a command with {{{name}}}."
            )
        with self._frame_ready:
            self._settings = replace(self._settings, **{name: value})

    def _open_connection(self) -> Connection:
        connection = self._connector.open_connection(self._settings)
        self._setting_warnings = list(connection.warnings)
        return connection

    def _start_reader(self, connection: Connection | None, settings: CameraSettings) -> None:
        self._read_deadline = math.inf
        self._active_reader = threading.Thread(
            target=self._run_reader, args=(connection, settings), name="camera", daemon=True
        )
        self._reader_threads.append(self._active_reader)
        self._active_reader.start()

    def _is_active_reader(self) -> bool:
        return self._active_reader is threading.current_thread() and not self._closed.is_set()

    def _run_reader(self, connection: Connection | None, settings: CameraSettings) -> None:
        """Read frames and reconnect after each failure, until this thread is replaced or the source is closed."""
        while connection or self._is_active_reader():
            self._read_deadline = time.monotonic() + _CONNECTION_TIMEOUT_S
            try:
                with closing(connection or self._open_connection()) as connection:
                    self._read_frames(connection, settings)
            except FvedgeError as error:
                self._report_failure(str(error))
            except cv2.error:
                self._report_failure(f"Camera {self._display_name} delivers undecodable frames; use another format.")
            connection, settings = None, self._settings

    def _read_frames(self, connection: Connection, settings: CameraSettings) -> None:
        """Publish frames. Return if a new connection is needed for new settings, or to discard queued frames."""
        frame_filter = FrameFilter(connection.encoding)
        previous_read_time = last_tick_time = math.inf
        while self._is_active_reader():
            frame = connection.read_frame()
            now = time.monotonic()
            if not self._is_active_reader():
                return
            if not (connection.is_age_exact and connection.encoding is Encoding.INTERFRAME) and (
                now - previous_read_time > STALL_TIMEOUT_S
            ):
                raise create_disconnection_error(self._display_name)  # the next frames were queued during the stall
            previous_read_time, last_tick_time = now, min(last_tick_time, now)
            self._read_deadline = now + READER_TIMEOUT_S
            result = frame_filter.process_frame(frame, now)
            self._is_unchanged = frame_filter.get_unchanged_duration_s() > UNCHANGED_WARNING_TIMEOUT_S
            if isinstance(result, Tick):
                last_tick_time = now
                self._publish_frame(result)
            elif result is Rejection.FROZEN:
                self._report_freeze(frame_filter.get_unchanged_duration_s())
            elif result is Rejection.DELAYED:
                self._report_delay()
                if not connection.is_age_exact or now - last_tick_time > DELAYED_RECONNECT_TIMEOUT_S:
                    return
            if settings != self._settings:
                settings = self._settings
                if not connection.update_controls(settings):
                    self._last_frame_time += 0 if self.fault else WARM_UP_S
                    return
                self._setting_warnings = list(connection.warnings)

    def _publish_frame(self, tick: Tick) -> None:
        with self._frame_ready:
            self._latest_tick = tick
            self._error_message, self._is_delayed = None, False
            self._last_frame_time = tick.time
            self._frame_ready.notify_all()

    def _publish_error(self, message: str) -> None:
        with self._frame_ready:
            if self._is_active_reader():
                self._latest_tick = None
                self._error_message = message

    def _report_failure(self, message: str) -> None:
        self._publish_error(message)
        self._closed.wait(RECONNECT_DELAY_S)

    def _report_freeze(self, frozen_duration_s: float) -> None:
        message = f"Camera {self._display_name} is frozen on one frame; check its cable and power supply."
        if frozen_duration_s > FROZEN_RECONNECT_TIMEOUT_S:
            raise CameraError(message)
        self._publish_error(message)
        self._closed.wait(_FROZEN_POLL_INTERVAL_S)  # a failed driver may return from `read` without blocking

    def _report_delay(self) -> None:
        """Make the delay the cause of the fault, which starts once no frame was published for `STALL_TIMEOUT_S`."""
        self._is_delayed = True
        if time.monotonic() - self._last_frame_time > STALL_TIMEOUT_S:
            self._error_message = None
