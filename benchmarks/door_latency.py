"""Measure the startup time, idle CPU load, latency and memory of `fvedge serve` on a 640x480, 30 fps MJPEG stream.

Usage: python benchmarks/door_latency.py [FINGER_COUNT]

Latency is measured from the camera's first frame of a finger to the grant on stdout. It includes JPEG encoding,
streaming, the wait for a second frame, matching, and the write of the event to disk.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
from gallery_fixtures import SYNTHETIC_FINGER_COUNT, populate_gallery
from tqdm import trange

from fvedge.service.console import LoginStore
from fvedge.simulator import Finger
from fvedge.simulator.camera import SimulatedCamera, SimulatedStream

PRESENTATION_COUNT = 60
LOAD_SAMPLE_DURATION_S = 20


def read_cpu_time_s(pid: int) -> float:
    """Return the user plus system CPU time of a process."""
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def measure_cpu_load(pid: int) -> str:
    """Return the formatted mean CPU load of a process over the next `LOAD_SAMPLE_DURATION_S`."""
    initial_cpu_time_s = read_cpu_time_s(pid)
    time.sleep(LOAD_SAMPLE_DURATION_S)
    return f"{(read_cpu_time_s(pid) - initial_cpu_time_s) / LOAD_SAMPLE_DURATION_S:.1%} of a core"


def measure_latency_ms(service: subprocess.Popen, camera: SimulatedCamera) -> float:
    """Wait for the next decision, and return its latency in milliseconds, or NaN if it is a denial."""
    is_grant = json.loads(service.stdout.readline())["event"] == "granted"
    return 1000 * (time.monotonic() - camera.presentation_start_time) if is_grant else np.nan


def poll_live_view(port: int, password: str) -> None:
    """Long-poll the console's live view, as the web page does, until the service exits."""
    with suppress(httpx.TransportError), httpx.Client(base_url=f"http://127.0.0.1:{port}/api") as client:
        token = client.post("/session", json={"name": "admin", "password": password}).json()["token"]
        while True:
            client.get("/live?wait=true", headers={"Authorization": f"Bearer {token}"}).raise_for_status()


def run_benchmark(finger_count: int, home: Path) -> None:
    """Enroll `finger_count` fingers in `home`, start the service, and print each measurement."""
    populate_gallery(home, finger_count)
    password = LoginStore(home).reset_password()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    camera = SimulatedCamera()
    stream = SimulatedStream(camera)
    executable = Path(sys.executable).with_name("fvedge")
    camera.present_finger(Finger(0), duration_s=4 + finger_count / 4000)
    start_time = time.monotonic()
    command = [executable, "serve", "--camera", stream.url, "--home", home, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as service:
        try:
            measure_latency_ms(service, camera)
            print(f"{finger_count:,} fingers: first decision {time.monotonic() - start_time:.2f} s after startup")
            time.sleep(5)
            print(f"idle: {measure_cpu_load(service.pid)}")
            threading.Thread(target=poll_live_view, args=(port, password), daemon=True).start()
            time.sleep(2)
            print(f"idle, with the console open: {measure_cpu_load(service.pid)}")
            latencies_ms = []
            for index in trange(PRESENTATION_COUNT, delay=2, leave=False):
                camera.present_finger(Finger(index % SYNTHETIC_FINGER_COUNT), duration_s=0.5)
                latencies_ms.append(measure_latency_ms(service, camera))
                while not camera.is_empty:
                    time.sleep(0.05)
            print(
                f"latency: p50 {np.nanmedian(latencies_ms):.0f} ms, max {np.nanmax(latencies_ms):.0f} ms, "
                f"{np.isfinite(latencies_ms).sum()} grants in {len(latencies_ms)} presentations"
            )
            peak_memory_kb = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{service.pid}/status").read_text())[1]
            print(f"peak memory: {int(peak_memory_kb) / 1024:.0f} MB")
        finally:
            service.terminate()
    stream.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(int(sys.argv[1]) if sys.argv[1:] else 4000, Path(temporary_directory))
