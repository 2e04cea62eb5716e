"""Measure the time to join a site, the delay of decisions by sync, and the time until a removal holds at every door.

Usage: python benchmarks/sync_latency.py [--doors 10] [--fingers 4000] [--samples 40]

One NATS server, an office machine (`fvedge sync run`) and each door (`fvedge serve`) are processes on this machine.
The fingers are synthetic.
"""

import argparse
import json
import shutil
import sqlite3
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
from gallery_fixtures import SYNTHETIC_FINGER_COUNT, populate_gallery
from sync_fixtures import (
    FVEDGE,
    RestartableProcess,
    allocate_port,
    run_fvedge,
    start_door,
    start_nats_server,
    update_config,
    wait_until,
)

from fvedge.runtime import Gallery
from fvedge.service.console import LoginStore
from fvedge.service.sync import is_agent_running
from fvedge.service.sync.site_key import Membership
from fvedge.simulator import Finger
from fvedge.simulator.camera import SimulatedCamera, SimulatedStream

CHANGE_INTERVAL_S = 0.2
STARTUP_TIMEOUT_S = 600


def time_command(*arguments: object) -> float:
    """Run a command, and return its duration in seconds."""
    start_time = time.monotonic()
    run_fvedge(*arguments).check_returncode()
    return time.monotonic() - start_time


def clone_door(source: Path, home: Path) -> None:
    """Copy a joined door under a new device id, which is cheaper than joining it."""
    shutil.copytree(source, home)
    with Gallery(home) as gallery:
        replace(Membership.read_file(home, gallery), device_id=Membership().device_id).write_file(home, gallery)
    update_config(home, "door", name=home.name)
    update_config(home, "console", enabled=False)


def format_percentiles(values_ms: list[float]) -> str:
    p50, p95 = np.percentile(values_ms, [50, 95])
    return f"p50 {p50:.1f} ms, p95 {p95:.1f} ms, max {max(values_ms):.1f} ms ({len(values_ms)} samples)"


def measure_decision_delay(home: Path, office: Gallery, sample_count: int) -> None:
    """Alternate presentations with no sync traffic, and with a change at the office every `CHANGE_INTERVAL_S`."""
    port, password = allocate_port(), LoginStore(home).reset_password()
    update_config(home, "console", port=port)
    is_changing, is_finished = threading.Event(), threading.Event()

    def change_people() -> None:
        while not is_finished.wait(CHANGE_INTERVAL_S):
            if is_changing.is_set():
                office.update("person 0", external_id=str(time.monotonic_ns()))

    camera, latencies_ms = SimulatedCamera(), {False: [], True: []}
    with (
        closing(SimulatedStream(camera)) as stream,
        closing(start_door(home, stream.url)) as door,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=60) as client,
    ):
        wait_until(lambda: "Service started" in door.log_path.read_text(), STARTUP_TIMEOUT_S)
        token = client.post("/session", json={"name": "admin", "password": password}).json()["token"]
        client.headers["Authorization"] = f"Bearer {token}"
        wait_until(lambda: client.get("/health").json()["sync"]["is_connected"], STARTUP_TIMEOUT_S)
        (thread := threading.Thread(target=change_people, daemon=True)).start()
        for index in range(2 * sample_count):
            (is_changing.set if index % 2 else is_changing.clear)()
            time.sleep(0.3)
            previous_latency_ms = client.get("/health").json()["decision_ms"]
            camera.present_finger(Finger(index // 2 % SYNTHETIC_FINGER_COUNT), duration_s=0.5)
            wait_until(lambda: camera.is_empty, 60)
            if (latency_ms := client.get("/health").json()["decision_ms"]) != previous_latency_ms:
                latencies_ms[is_changing.is_set()].append(latency_ms)
        is_finished.set()
        thread.join()
    print(f"decision, no sync traffic: {format_percentiles(latencies_ms[False])}")
    print(f"decision, {1 / CHANGE_INTERVAL_S:g} changes per second: {format_percentiles(latencies_ms[True])}")


def measure_removal_latency(homes: list[Path], office: Gallery, sample_count: int) -> None:
    """Time each removal from the call at the office until every door has committed it. An attempt then denies."""
    with ExitStack() as stack:
        for home in homes:
            stack.enter_context(closing(start_door(home)))
            wait_until(lambda home=home: is_agent_running(home), STARTUP_TIMEOUT_S)
        databases = [stack.enter_context(closing(sqlite3.connect(home / "gallery.db"))) for home in homes]

        def is_removed_everywhere(finger_id: int) -> bool:
            query = "SELECT 1 FROM frames WHERE finger = ?"
            return not any(database.execute(query, [finger_id]).fetchall() for database in databases)

        latencies_ms = []
        for finger in office.fingers()[-sample_count - 1 :]:
            time.sleep(1)
            assert not is_removed_everywhere(finger.id)
            start_time = time.monotonic()
            office.remove(finger.person)
            wait_until(lambda finger=finger: is_removed_everywhere(finger.id), 120, 0.005)
            latencies_ms.append(1000 * (time.monotonic() - start_time))
        # The first removal waits for the doors to connect.
        print(f"removal at all {len(homes)} doors: {format_percentiles(latencies_ms[1:])}")
        time.sleep(2)
        doors = json.loads(run_fvedge("sync", "status", "--json", "--home", office.home).stdout)
        print(f"online with no lag: {sum(door['is_online'] and not door['lag'] for door in doors)} of {len(doors)}")


def run_benchmark(directory: Path, door_count: int, finger_count: int, sample_count: int) -> None:
    office_home, site_path, port = directory / "office", directory / "site.fvedge", allocate_port()
    homes = [directory / f"door {index}" for index in range(door_count)]
    populate_gallery(office_home, finger_count)
    with ExitStack() as stack:
        stack.enter_context(closing(start_nats_server(directory / "nats", port)))
        duration_s = time_command("sync", "init", site_path, "--server", f"127.0.0.1:{port}", "--home", office_home)
        print(f"sync init, {finger_count:,} fingers: {duration_s:.1f} s")
        duration_s = time_command("sync", "join", site_path, "--name", homes[0].name, "--home", homes[0])
        with Gallery(homes[0]) as gallery:
            print(f"sync join, {len(gallery.fingers()):,} fingers: {duration_s:.1f} s")
        for home in homes[1:]:
            clone_door(homes[0], home)
        command = [FVEDGE, "sync", "run", "--home", office_home]
        stack.enter_context(closing(RestartableProcess(command, directory / "office.log")))
        office = stack.enter_context(Gallery(office_home))
        measure_decision_delay(homes[0], office, sample_count)
        measure_removal_latency(homes, office, sample_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--doors", type=int, default=10)
    parser.add_argument("--fingers", type=int, default=4000)
    parser.add_argument("--samples", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(Path(temporary_directory), options.doors, options.fingers, options.samples)
