"""Servers, doors and network links for the sync benchmarks. Everything listens on loopback."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tomlkit

FVEDGE = Path(sys.executable).with_name("fvedge")
NATS_SERVER = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
ENVIRONMENT = os.environ | {"FVEDGE_PASSPHRASE": "benchmark passphrase", "OMP_NUM_THREADS": "1"}
ABSENT_CAMERA = "/dev/video999"  # The service waits for it, and synchronizes meanwhile.

_allocated_ports: set[int] = set()


def allocate_port() -> int:
    """Return a free port below the ephemeral range, which no outgoing connection takes while its process is down."""
    for port in range(20000 + os.getpid() % 100 * 100, 32768):
        if port not in _allocated_ports:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _allocated_ports.add(port)
                return port
    raise OSError("No port in [20000, 32768) is free.")


def wait_until(predicate: Callable[[], object], timeout_s: float, interval_s: float = 0.1) -> float:
    """Poll `predicate`, and return the elapsed seconds. Raises `TimeoutError` after `timeout_s`."""
    start_time = time.monotonic()
    while not predicate():
        if time.monotonic() - start_time > timeout_s:
            raise TimeoutError(f"The condition was not met within {timeout_s} s.")
        time.sleep(interval_s)
    return time.monotonic() - start_time


def run_fvedge(*arguments: object) -> subprocess.CompletedProcess:
    """Run a command, and capture its stdout."""
    return subprocess.run([FVEDGE, *map(str, arguments)], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)


def update_config(home: Path, section: str, **settings: object) -> None:
    """Set keys in one section of a door's fvedge.toml."""
    document = tomlkit.parse((path := home / "fvedge.toml").read_text())
    document.setdefault(section, {}).update(settings)
    path.write_text(tomlkit.dumps(document))


class RestartableProcess:
    """A process that starts at once, with its output appended to `log_path`."""

    def __init__(self, command: list[object], log_path: Path) -> None:
        self._command, self.log_path = list(map(str, command)), log_path
        self.start_process()

    def start_process(self) -> None:
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(self._command, env=ENVIRONMENT, stdout=log, stderr=log)

    def close(self) -> None:
        """Send SIGKILL."""
        self._process.kill()
        self._process.wait()


def start_nats_server(directory: Path, port: int, **settings: object) -> RestartableProcess:
    """Start a server that stores its data in the new `directory`."""
    directory.mkdir()
    config = {"listen": f"127.0.0.1:{port}", "jetstream": {"store_dir": str(directory)}, **settings}
    (directory / "nats.conf").write_text(json.dumps(config))
    server = RestartableProcess([NATS_SERVER, "-c", directory / "nats.conf"], directory / "nats.log")
    wait_until(lambda: "Server is ready" in server.log_path.read_text(), 60)
    return server


def start_door(home: Path, camera: str = ABSENT_CAMERA) -> RestartableProcess:
    """Start `fvedge serve`."""
    update_config(home, "camera", source=camera)
    return RestartableProcess([FVEDGE, "serve", "--home", home], home / "serve.log")


class Network:
    """TCP proxies between named hosts. A link to or from an isolated host delivers nothing, and stays open."""

    def __init__(self) -> None:
        self.isolated_hosts: set[str] = set()
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task] = set()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def create_link(self, source: str, target: str, target_port: int) -> str:
        """Return the address through which `source` reaches `target`."""

        async def wait_for_link() -> None:
            while self.isolated_hosts & {source, target}:
                await asyncio.sleep(0.05)

        async def copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError):
                while data := await reader.read(2**16):
                    await wait_for_link()
                    writer.write(data)
                    await writer.drain()
            await wait_for_link()
            writer.close()

        async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.add(task := asyncio.current_task())
            await wait_for_link()
            with suppress(OSError):
                target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
                await asyncio.gather(copy_stream(reader, target_writer), copy_stream(target_reader, writer))
            writer.close()
            self._tasks.remove(task)

        port = allocate_port()
        server = asyncio.start_server(handle_connection, "127.0.0.1", port)
        asyncio.run_coroutine_threadsafe(server, self._loop).result()
        return f"127.0.0.1:{port}"
