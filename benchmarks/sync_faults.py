"""Kill and partition doors and the nodes of a NATS cluster at random, while people are changed at every door.

Usage: python benchmarks/sync_faults.py [--rounds 200] [--doors 3] [--seed 0] [--keep DIR]

Each round starts one fault, which lasts up to three rounds, so faults overlap and the cluster can lose its quorum.
A change is acknowledged once its call on a door's gallery has returned. The exit status is 1 if a check fails.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
from sync_fixtures import (
    Network,
    RestartableProcess,
    allocate_port,
    run_fvedge,
    start_door,
    start_nats_server,
    update_config,
    wait_until,
)
from tqdm import trange

from fvedge.runtime import Gallery, Recognizer
from fvedge.runtime.errors import UnknownPersonError
from fvedge.runtime.extraction import Template
from fvedge.runtime.gallery import Person, changes, encode_frame
from fvedge.service.sync import is_agent_running
from fvedge.simulator import Finger, Sensor

NODE_COUNT = 3
CHANGES_PER_ROUND = 3
MAX_FAULT_ROUNDS = 3
ROUNDS_PER_CHECK = 20  # after which all faults are repaired, and the doors must converge
CONVERGENCE_TIMEOUT_S = 180


class Workload:
    """Makes random changes, and remembers what each must lead to."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        frame = Sensor().capture(Finger(0), 0)
        with Recognizer(backend="cpu") as recognizer:
            self._template, self._frames = recognizer.extract(frame), [encode_frame(frame)]
        self.change_counts: Counter[str] = Counter()
        self._templates: dict[int, list[bytes]] = {}  # by person id
        self._removed_ids: set[int] = set()
        self._updated_people: list[Person] = []
        self._known_removals: dict[Path, set[int]] = {}

    def apply_random_change(self, gallery: Gallery) -> None:
        people = gallery.people()
        kind = self._rng.choices(
            ["enrollment", "removal", "suspension", "update"], [4, 2, 1, 3] if people else [1, 0, 0, 0]
        )[0]
        with suppress(UnknownPersonError):  # The door's agent has just imported a removal.
            if kind == "enrollment":
                self._enroll_person(gallery)
            elif kind == "removal":
                gallery.remove(person := self._rng.choice(people))
                self._removed_ids.add(person.id)
            else:
                values = {"suspended": True} if kind == "suspension" else {"card": self._rng.getrandbits(40)}
                self._updated_people.append(gallery.update(self._rng.choice(people), **values))
            self.change_counts[kind] += 1

    def count_returned_people(self, gallery: Gallery) -> int:
        """Count the people whom `gallery` has, although it had their removal at an earlier call."""
        with gallery.store.read_transaction() as index:
            known_ids = self._known_removals.setdefault(gallery.home, set())
            known_ids.update(key for key in self._removed_ids if index.find_record(key) and key not in index.people)
            return len(known_ids & index.people.keys())

    def count_lost_changes(self, gallery: Gallery) -> int:
        """Count the acknowledged changes that `gallery` does not reflect."""
        with gallery.store.read_transaction() as index:
            lost_count = len(self._removed_ids & index.people.keys())
            for person_id in self._templates.keys() - self._removed_ids:
                templates = [gallery.store.read_templates(finger.id) for finger in index.get_fingers(person_id)]
                lost_count += templates != [self._templates[person_id]]
            for updated in (person for person in self._updated_people if person.id not in self._removed_ids):
                current = index.people.get(updated.id)
                is_included = current and current.history.merge(updated.history) == current.history
                lost_count += not is_included or (updated.suspended and not current.suspended)
        return lost_count

    def _enroll_person(self, gallery: Gallery) -> None:
        generator, source = np.random.default_rng(self._rng.getrandbits(32)), self._template
        templates = [Template(generator.permutation(source.embedding), generator.permutation(source.vein_map)).pack()]
        person = changes.create_person(f"person {len(self._templates)}")
        with gallery.transaction():
            changes.add_finger(gallery.store, person, None, self._frames, templates)
        self._templates[person.id] = templates


def start_cluster(directory: Path, network: Network, ports: dict[str, int]) -> dict[str, RestartableProcess]:
    """Start one node for each client port. Every route passes through a link of `network`."""
    route_ports = {name: allocate_port() for name in ports}
    network.isolated_hosts.add("gossip")  # A node would otherwise connect directly to one that it learns about.
    return {
        name: start_nats_server(
            directory / name,
            port,
            server_name=name,
            cluster={
                "name": "site",
                "listen": f"127.0.0.1:{route_ports[name]}",
                "advertise": network.create_link("gossip", name, route_ports[name]),
                "routes": [
                    f"nats://{network.create_link(name, other, route_ports[other])}" for other in ports if other != name
                ],
            },
        )
        for name, port in ports.items()
    }


def join_door(home: Path, site_path: Path, network: Network, ports: dict[str, int], *options: str) -> None:
    """Create or join the site, retrying while the cluster elects its leaders, and route the door through `network`."""
    servers = [f"--server=127.0.0.1:{port}" for port in ports.values()]

    def try_joining() -> bool:
        arguments = ["join", *options] if site_path.exists() else ["init", *servers]
        return not run_fvedge(
            "sync", *arguments, site_path, "--replace", "--name", home.name, "--home", home
        ).returncode

    wait_until(try_joining, CONVERGENCE_TIMEOUT_S)
    update_config(home, "sync", servers=[network.create_link(home.name, name, port) for name, port in ports.items()])
    update_config(home, "console", enabled=False)


def have_equal_records(galleries: list[Gallery]) -> bool:
    record_sets = set()
    for gallery in galleries:
        with gallery.store.read_transaction() as index:
            record_sets.add(frozenset(index.records.values()))
    return len(record_sets) == 1


def run_benchmark(directory: Path, round_count: int, door_count: int, seed: int) -> bool:
    """Run the rounds, print the results, and return whether all checks passed."""
    rng, network, site_path = random.Random(seed), Network(), directory / "site.fvedge"
    workload, ports = Workload(rng), {f"node{index}": allocate_port() for index in range(NODE_COUNT)}
    with ExitStack() as stack:
        processes = start_cluster(directory, network, ports)
        stack.callback(lambda: [process.close() for process in processes.values()])
        homes = [directory / f"door{index}" for index in range(door_count)]
        for home in homes:
            join_door(home, site_path, network, ports, "--trust-server")
            processes[home.name] = start_door(home)
        wait_until(lambda: all(map(is_agent_running, homes)), CONVERGENCE_TIMEOUT_S)
        galleries = [stack.enter_context(Gallery(home)) for home in homes]
        faults, fault_counts, returned_count = {}, Counter(), 0
        for round_index in trange(round_count, desc="Injecting faults", leave=False, disable=None):
            for host in [host for host, (end_round, _) in faults.items() if end_round <= round_index]:
                faults.pop(host)[1]()
            for _ in range(CHANGES_PER_ROUND):
                workload.apply_random_change(rng.choice(galleries))
            time.sleep(rng.uniform(0, 0.15))  # The fault often interrupts the transfer of these changes.
            host, kind = rng.choice(sorted(processes.keys() - faults.keys())), rng.choice(["kill", "partition"])
            if kind == "kill":
                processes[host].close()
                repair_fault = processes[host].start_process
            else:
                network.isolated_hosts.add(host)
                repair_fault = partial(network.isolated_hosts.remove, host)
            faults[host] = round_index + rng.randint(1, MAX_FAULT_ROUNDS), repair_fault
            fault_counts[f"{host[:4]} {kind}"] += 1
            time.sleep(rng.uniform(0.5, 2.5))
            returned_count += sum(map(workload.count_returned_people, galleries))
            if (round_index + 1) % ROUNDS_PER_CHECK == 0 or round_index == round_count - 1:
                while faults:
                    faults.popitem()[1][1]()
                duration_s = wait_until(partial(have_equal_records, galleries), CONVERGENCE_TIMEOUT_S)
                print(f"after round {round_index + 1}: all doors converged in {duration_s:.1f} s", flush=True)
        join_door(directory / "replacement", site_path, network, ports)
        galleries.append(stack.enter_context(Gallery(directory / "replacement")))
        is_replacement_complete = have_equal_records(galleries)
        returned_count += sum(map(workload.count_returned_people, galleries))
        lost_count = sum(map(workload.count_lost_changes, galleries))
    print(f"faults: {dict(sorted(fault_counts.items()))}\nchanges: {dict(sorted(workload.change_counts.items()))}")
    print(f"lost changes: {lost_count}; removed people who returned: {returned_count}")
    print(f"a door that joined afterward has the same records: {is_replacement_complete}")
    return is_replacement_complete and not (lost_count or returned_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--doors", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="An empty directory that keeps the data and the logs.")
    options = parser.parse_args()
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as data_directory:
        sys.exit(not run_benchmark(Path(data_directory), options.rounds, options.doors, options.seed))
