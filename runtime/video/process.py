"""A connection to a child process that writes raw frames."""

import fcntl
import os
import re
import select
import signal
import subprocess
import threading
import time
from contextlib import suppress

import numpy as np

from fvedge.runtime.errors import CameraError
from fvedge.runtime.video.commands import DESCRIPTOR_PLACEHOLDER, build_command
from fvedge.runtime.video.connection import FIRST_FRAME_TIMEOUT_S, STALL_TIMEOUT_S, Connection, ReceivedFrame
from fvedge.runtime.video.settings import CameraSettings
from fvedge.runtime.video.source_names import redact_source

_POLL_INTERVAL_MS = 100
_EXIT_TIMEOUT_S = 0.5
_PIPE_BYTES = 2**20  # the limit for an unprivileged process
_MAX_LOG_BYTES = 4096
_PRIVATE_VARIABLE_PREFIXES = ("FVEDGE_", "NOTIFY_SOCKET")


class ProcessConnection(Connection):
    """Starts the program without a shell, and waits for its first frame.

    Args:
        source: A source for which `is_command` is true.
        settings: The requested settings.
        closed: Setting it aborts a blocked read.

    Raises:
        CameraError: The program cannot be started, exits, or writes no frame.
        ConfigurationError: See `build_command`.
    """

    def __init__(self, source: str, settings: CameraSettings, closed: threading.Event) -> None:
        self._command = command = build_command(source, settings)
        self._display_name = f"Camera {redact_source(source)}"
        self._closed = closed
        self._log = b""
        self.warnings = command.warnings
        self._frame_pipe, frame_output = os.pipe()
        self._log_pipe, log_output = os.pipe()
        with suppress(OSError, AttributeError):  # with the default size, each frame takes several reads
            fcntl.fcntl(frame_output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        uses_stdout = not any(DESCRIPTOR_PLACEHOLDER in argument for argument in command.arguments)
        try:
            self._process = subprocess.Popen(
                [argument.replace(DESCRIPTOR_PLACEHOLDER, str(frame_output)) for argument in command.arguments],
                stdin=subprocess.DEVNULL,
                stdout=frame_output if uses_stdout else log_output,
                stderr=log_output,
                pass_fds=() if uses_stdout else (frame_output,),
                env={key: value for key, value in os.environ.items() if not key.startswith(_PRIVATE_VARIABLE_PREFIXES)},
                start_new_session=True,
            )
        except OSError as error:
            self._close_pipes()
            program = "the program" if source.startswith("command:") else command.arguments[0]
            raise CameraError(f"{self._display_name} cannot start {program} ({error.strerror}); install it.") from None
        finally:
            os.close(frame_output)
            os.close(log_output)
        self._poller = select.poll()
        for pipe in (self._frame_pipe, self._log_pipe):
            self._poller.register(pipe, select.POLLIN)
        try:
            self._read_frame_bytes(FIRST_FRAME_TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    def read_frame(self) -> ReceivedFrame:
        data, start_time = self._read_frame_bytes(STALL_TIMEOUT_S)
        width, height = self._command.resolution
        pixels = np.frombuffer(data, "<u2" if self._command.pixel_format == "Y16" else np.uint8, width * height)
        return ReceivedFrame(pixels.reshape(height, width), start_time)

    def close(self) -> None:
        """Stop the process and its children. SIGINT lets Argus and libcamera release the sensor."""
        self._signal_group(signal.SIGINT)
        self._close_pipes()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        self._signal_group(signal.SIGKILL)
        self._process.wait()

    def _read_frame_bytes(self, timeout_s: float) -> tuple[bytearray, float]:
        """Return one frame, and the `time.monotonic` time at which its first byte was read."""
        data = bytearray(self._command.frame_byte_count)
        byte_count, start_time, deadline = 0, 0.0, time.monotonic() + timeout_s
        while byte_count < len(data):
            if time.monotonic() > deadline or self._closed.is_set():
                raise self._create_error(f"wrote no complete frame for {timeout_s:g} s")
            ready_pipes = dict(self._poller.poll(_POLL_INTERVAL_MS))
            if self._log_pipe in ready_pipes:
                self._read_log()
            if self._frame_pipe in ready_pipes:
                start_time = start_time or time.monotonic()
                if not (read_count := os.readv(self._frame_pipe, [memoryview(data)[byte_count:]])):
                    raise self._create_error(self._describe_exit())
                byte_count += read_count
        return data, start_time

    def _read_log(self) -> None:
        if chunk := os.read(self._log_pipe, 2**16):
            self._log = (self._log + chunk)[-_MAX_LOG_BYTES:]
        else:
            self._poller.unregister(self._log_pipe)

    def _describe_exit(self) -> str:
        try:
            status = self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return "closed its output"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def _create_error(self, cause: str) -> CameraError:
        # The log of a user's command is not quoted, because it may repeat a password.
        error_lines = re.findall(r"(?im)^.*(?:error|erroneous).*$", self._log.decode(errors="replace"))
        detail = f" ({error_lines[-1].strip()[:200]})" if error_lines and self._command.is_preset else ""
        advice = "check the camera's cable" if self._command.is_preset else "run it in a terminal to see its errors"
        return CameraError(f"{self._display_name} failed: its process {cause}{detail}; {advice}.")

    def _signal_group(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal_number)

    def _close_pipes(self) -> None:
        os.close(self._frame_pipe)
        os.close(self._log_pipe)
