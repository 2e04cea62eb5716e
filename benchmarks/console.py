"""Measure the console's request latency, and its effect on the CPU load and decision latency of `fvedge serve`.

Usage: python benchmarks/console.py [FINGER_COUNT [EVENT_COUNT]]

Each finger belongs to a different person, the events span one year, and the camera is a simulated MJPEG stream.
"""

import base64
import math
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import httpx
from door_latency import measure_cpu_load, measure_latency_ms
from gallery_fixtures import SYNTHETIC_FINGER_COUNT, YEAR_S, populate_gallery, populate_log
from playwright.sync_api import sync_playwright

from fvedge.service.console import LoginStore
from fvedge.simulator import Finger
from fvedge.simulator.camera import SimulatedCamera, SimulatedStream

REQUEST_COUNT = 9
PRESENTATION_COUNT = 30


def print_latency_summary(label: str, latencies_ms: list[float]) -> None:
    """Print the median and the maximum of `latencies_ms` on a line that starts with `label`."""
    median_ms, max_ms = statistics.median(latencies_ms), max(latencies_ms)
    print(f"{label}: p50 {median_ms:,.1f} ms, max {max_ms:,.1f} ms (n = {len(latencies_ms)})", flush=True)


def measure_request_latency(
    label: str, send_request: Callable[[int], httpx.Response], sample_count: int = REQUEST_COUNT
) -> None:
    """Print the median and maximum latency of a request.

    Args:
        label: The label of the output line.
        send_request: Sends the request, given the iteration index.
        sample_count: The number of requests.
    """
    latencies_ms = []
    for index in range(sample_count):
        start_time = time.perf_counter()
        send_request(index).raise_for_status()
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    print_latency_summary(f"Request latency, {label}", latencies_ms)


def measure_route_latencies(client: httpx.Client, camera: SimulatedCamera) -> None:
    """Print the latency of each route.

    Args:
        client: An authenticated API client.
        camera: Renders the images for enrollment.
    """
    urls = [
        "health",
        "metrics",
        "live",
        "people",
        "people?offset=3900",
        "people?search=son 39",
        "person?name=person 7",
        "events",
    ]
    urls += [f"events?before={time.time() - YEAR_S / 2:.0f}", "events?person=person 7", "events?event=camera_lost"]
    for url in urls:
        measure_request_latency(f"GET {url}", lambda _, url=url: client.get(url))
    measure_request_latency(
        "PATCH person", lambda index: client.patch("person?name=person 30", json={"card": str(index)})
    )
    measure_request_latency(
        "PATCH, then GET people", lambda _: client.patch("person?name=person 30", json={}) and client.get("people")
    )
    measure_request_latency("DELETE person", lambda index: client.delete(f"person?name=person {40 + index}"))
    bodies = []
    for index in range(3):
        frames = [camera.sensor.capture(Finger(500 + index), capture_seed) for capture_seed in range(3)]
        images = [base64.b64encode(cv2.imencode(".png", frame)[1]).decode() for frame in frames]
        bodies.append({"name": f"new {index}", "images": images})
    measure_request_latency("POST fingers", lambda index: client.post("fingers", json=bodies[index]), len(bodies))
    measure_request_latency("GET events.csv", lambda _: client.get("events.csv"), 1)


def measure_decision_latency(label: str, service: subprocess.Popen, camera: SimulatedCamera) -> None:
    """Print the latency from a finger's first frame at the camera to the grant event on stdout.

    Args:
        label: The label of the output line.
        service: The `fvedge serve` process.
        camera: The camera that the process reads.
    """
    latencies_ms = []
    for index in range(PRESENTATION_COUNT):
        camera.present_finger(Finger(index % SYNTHETIC_FINGER_COUNT), duration_s=0.5)
        latencies_ms.append(measure_latency_ms(service, camera))
        while not camera.is_empty:
            time.sleep(0.05)
    grant_latencies_ms = [latency_ms for latency_ms in latencies_ms if not math.isnan(latency_ms)]
    print(f"Grants, {label}: {len(grant_latencies_ms)} of {PRESENTATION_COUNT} presentations")
    if grant_latencies_ms:
        print_latency_summary(f"Decision latency, {label}", grant_latencies_ms)


def generate_api_load(client: httpx.Client, stop_event: threading.Event) -> None:
    """Export the event log and search for people continuously.

    Args:
        client: An authenticated API client.
        stop_event: Ends the loop when set.
    """
    while not stop_event.is_set():
        with client.stream("GET", "events.csv") as response:
            for chunk_index, _ in enumerate(response.iter_bytes()):
                if stop_event.is_set():
                    break
                if chunk_index % 20 == 0:
                    client.get("people", params={"search": chunk_index})


def run_benchmark(home: Path, finger_count: int = 4000, event_count: int = 100_000) -> None:
    """Populate a gallery, start `fvedge serve`, and print all measurements.

    Args:
        home: An empty data directory.
        finger_count: The number of enrolled fingers.
        event_count: The number of logged events.
    """
    populate_gallery(home, finger_count)
    populate_log(home, event_count)
    credentials = {"name": "admin", "password": LoginStore(home).reset_password()}
    camera = SimulatedCamera()
    stream = SimulatedStream(camera)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("fvedge"), "serve", "--camera", stream.url, "--home", home]
    print(f"{finger_count:,} people, {event_count:,} events, {os.cpu_count()} cores")
    with (
        subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.PIPE) as service,
        sync_playwright() as playwright,
    ):
        try:
            transport = httpx.HTTPTransport(retries=10)
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}/api/", transport=transport, timeout=60)
            token = client.post("session", json=credentials).json()["token"]
            client.headers["Authorization"] = f"Bearer {token}"
            measure_route_latencies(client, camera)
            print(f"Idle CPU load, console closed: {measure_cpu_load(service.pid)}")
            measure_decision_latency("console closed", service, camera)

            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"http://127.0.0.1:{port}/#token={token}")
            page.get_by_text("Place your finger").wait_for()
            print(f"Idle CPU load, console open: {measure_cpu_load(service.pid)}")
            measure_decision_latency("console open", service, camera)

            stop_event = threading.Event()
            load_thread = threading.Thread(target=generate_api_load, args=(client, stop_event), daemon=True)
            load_thread.start()
            measure_decision_latency("console open, with continuous export and search", service, camera)
            stop_event.set()
            load_thread.join()
        finally:
            service.terminate()
    stream.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(Path(directory), *map(int, sys.argv[1:]))
