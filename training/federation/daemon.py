"""Run Flower's SuperLink or SuperNode as a child process that exits with its parent, even after SIGKILL."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

from fvedge.runtime.errors import FvedgeError

# By default, Flower sends telemetry, checks for updates and installs packages.
OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
LOG_FILE_NAME = "flower.log"
STARTUP_TIMEOUT_S = 120
SHUTDOWN_TIMEOUT_S = 10


class DaemonStoppedError(FvedgeError):
    """The Flower process exited or stopped responding.

    Args:
        log_path: The file that contains its output.
    """

    def __init__(self, log_path: Path) -> None:
        super().__init__(f"Flower stopped; see {log_path} for the cause, and run the same command to resume.")


@dataclass(frozen=True)
class Daemon:
    """A running Flower process.

    Attributes:
        address: HOST:PORT of its API, on loopback.
        secret: Authenticates task requests, so that other local processes cannot acquire its tasks.
        log_path: The file that receives its output.
        process: The child process.
    """

    address: str
    secret: bytes
    log_path: Path
    process: "subprocess.Popen[bytes]"

    def check_running(self) -> None:
        """Raise `DaemonStoppedError` if the process has exited."""
        if self.process.poll() is not None:
            raise DaemonStoppedError(self.log_path)


@contextmanager
def run_daemon(command: str, arguments: Sequence[str], log_directory: Path) -> Iterator[Daemon]:
    """Run a Flower command for the duration of the block.

    With `--isolation=process`, Flower starts no executor, so it never runs an app that a server sends.

    Args:
        command: "flower-superlink" or "flower-supernode".
        arguments: Additional command-line arguments.
        log_directory: Receives LOG_FILE_NAME.

    Yields:
        The daemon, once its port accepts connections.

    Raises:
        DaemonStoppedError: The process exited, or did not start within STARTUP_TIMEOUT_S.
    """
    with socket.create_server(("127.0.0.1", 0)) as temporary_socket:
        port = temporary_socket.getsockname()[1]
    secret, log_path = secrets.token_bytes(32), log_directory / LOG_FILE_NAME
    with tempfile.TemporaryDirectory() as flower_home, log_path.open("ab") as log_file:
        Path(flower_home, "secret").write_bytes(secret)
        common_arguments = [
            "--isolation=process",
            "--host=127.0.0.1",
            f"--port={port}",
            f"--superexec-auth-secret-file={flower_home}/secret",
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, command, *common_arguments, *arguments],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env={**environment, **OFFLINE_ENVIRONMENT, "FLWR_HOME": flower_home},
            start_new_session=True,
        )
        try:
            daemon = Daemon(f"127.0.0.1:{port}", secret, log_path, process)
            _wait_for_port(port, daemon)
            yield daemon
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=SHUTDOWN_TIMEOUT_S)  # closes stdin, which triggers the shutdown
            process.kill()
            process.wait()


def _wait_for_port(port: int, daemon: Daemon) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_S
    while time.monotonic() < deadline:
        daemon.check_running()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(0.1)
    raise DaemonStoppedError(daemon.log_path)


def _exit_on_stdin_eof() -> None:
    """Send SIGTERM first, so that a SuperNode deactivates itself and the server does not wait for it."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SHUTDOWN_TIMEOUT_S)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_on_stdin_eof, daemon=True).start()
    sys.argv.pop(0)
    entry_points(group="console_scripts")[sys.argv[0]].load()()
    # A SuperNode's main function returns if a connection closes during the TLS handshake. Its HTTP thread would keep
    # the process alive, and the client would never reconnect.
    os._exit(1)
