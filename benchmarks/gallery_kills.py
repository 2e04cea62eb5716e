"""Crash consistency test: SIGKILL during enrollments, removals, rebuilds and migrations, with a check after each.

python benchmarks/gallery_kills.py [KILL_COUNT]
"""

import json
import os
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tqdm import trange

from fvedge.runtime import Gallery, Recognizer
from fvedge.runtime.gallery import Store
from fvedge.runtime.inference import Model
from fvedge.simulator import Finger, Sensor

PERSON_COUNT = 12
REBUILD_PROBABILITY = 0.08
# (operation, maximum delay in seconds from its start to the kill). The kills cycle through these, so that short
# operations are interrupted as often as long ones.
KILL_TARGETS = (("enroll", 0.03), ("remove", 0.01), ("rebuild", 0.4))
FORMAT1_HOME = Path(__file__).parents[1] / "tests/runtime/gallery/format1/site/front"
MIGRATION_INTERVAL = 4  # every fourth kill interrupts a migration
SENSOR = Sensor()
CAPTURES = {
    f"person {finger_seed}": [SENSOR.capture(Finger(finger_seed), capture_seed) for capture_seed in range(3)]
    for finger_seed in range(PERSON_COUNT)
}
BUNDLED_MODEL = Model.load()
MODELS = [BUNDLED_MODEL, Model(BUNDLED_MODEL.data + b"\x32\x05other")]  # An ONNX doc_string changes only the digest.


def get_state(recognizer: Recognizer) -> dict:
    """Return the enrolled names and the model digest."""
    return {"people": sorted(person.name for person in recognizer.gallery), "model": recognizer.gallery.model_digest}


def run_worker(home: Path, seed: int, pipe_descriptor: int) -> None:
    """Modify the gallery until killed. Before each operation, write its name and both states to the pipe."""
    rng = random.Random(seed)
    recognizer = Recognizer(home)
    while True:
        state, name = get_state(recognizer), rng.choice(list(CAPTURES))
        other_model = next(model for model in MODELS if model.digest != state["model"])
        if rng.random() < REBUILD_PROBABILITY:
            operation, next_state = "rebuild", state | {"model": other_model.digest}
        else:
            operation = "remove" if name in state["people"] else "enroll"
            next_state = state | {"people": sorted({*state["people"]} ^ {name})}
        os.write(pipe_descriptor, json.dumps([operation, state, next_state]).encode() + b"\n")
        if operation == "rebuild":
            recognizer.gallery.use_model(other_model)
            recognizer.refresh()
        elif operation == "remove":
            recognizer.remove(name)
        else:
            recognizer.enroll(name, CAPTURES[name])
        assert get_state(recognizer) == next_state


def run_trial(home: Path, seed: int) -> str:
    """Start a worker, kill it, and check the gallery. Return the name of the interrupted operation."""
    read_descriptor, write_descriptor = os.pipe()
    if not (worker_pid := os.fork()):
        try:
            run_worker(home, seed, write_descriptor)
        finally:
            os._exit(1)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as pipe:
        target_operation, max_delay_s = KILL_TARGETS[seed % len(KILL_TARGETS)]
        while target_operation not in (line := pipe.readline()):
            assert line, "the worker exited before the kill"
        time.sleep(random.Random(seed).uniform(0, max_delay_s))
        os.kill(worker_pid, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(worker_pid, 0)[1]), "the worker exited before the kill"
        operation, committed_state, pending_state = json.loads([line, *pipe][-1])
    with Recognizer(home) as recognizer:
        state = get_state(recognizer)
        assert state in (committed_state, pending_state), f"kill {seed} lost a committed change"
        assert recognizer.gallery.check() == []
        for name, frames in CAPTURES.items():
            last_event = next(recognizer.gallery.log.events(person=name), None)
            is_enrolled = name in state["people"]
            assert recognizer.identify(frames[0]).person == (name if is_enrolled else None)
            is_logged_as_enrolled = bool(last_event and last_event.event == "enrolled")
            assert is_enrolled == is_logged_as_enrolled, f"after kill {seed}, the log and the records disagree"
    return operation


def read_contents(home: Path) -> tuple:
    """Open a gallery, which migrates it, and return its records, frames and events."""
    with Gallery(home) as gallery:
        frames = [[frame.tobytes() for frame in frames] for _, frames in gallery.captures()]
        return gallery.store.index.records, frames, list(gallery.log.events())


def run_migration_worker(home: Path, seed: int) -> None:
    """Migrate, and send SIGKILL to this process at a random SQL statement: the migration is too short for a timer."""
    migrate_records, rng = Store.migrate_records, random.Random(seed)

    def migrate_until_killed(store: Store) -> None:
        execute, statement_numbers = store.database.execute, iter(range(rng.randrange(35), -1, -1))

        def execute_or_kill(*arguments: object) -> list:
            if not next(statement_numbers):
                os.kill(os.getpid(), signal.SIGKILL)
            return execute(*arguments)

        store.database.execute = execute_or_kill
        store.database.execute("PRAGMA cache_size = 1")  # Uncommitted pages then reach the write-ahead log.
        migrate_records(store)
        os.kill(os.getpid(), signal.SIGKILL)

    Store.migrate_records = migrate_until_killed
    Gallery(home)


def run_migration_trial(directory: Path, seed: int) -> str:
    """Kill the migration of a gallery that the first release wrote, and compare with an uninterrupted one."""
    home, reference_home = (
        shutil.copytree(FORMAT1_HOME, directory / f"{name}-{seed}") for name in ("home", "reference")
    )
    if not (worker_pid := os.fork()):
        try:
            run_migration_worker(home, seed)
        finally:
            os._exit(1)
    assert os.WIFSIGNALED(os.waitpid(worker_pid, 0)[1]), "the worker exited before the kill"
    with closing(sqlite3.connect(f"{(home / 'gallery.db').as_uri()}?mode=ro", uri=True)) as connection:
        (format_version,) = connection.execute("PRAGMA user_version").fetchone()
    assert read_contents(home) == read_contents(reference_home), f"kill {seed} changed the migrated gallery"
    return f"migration, {'committed' if format_version == 2 else 'rolled back'}"


if __name__ == "__main__":
    kill_count = int(sys.argv[1]) if sys.argv[1:] else 200
    with tempfile.TemporaryDirectory() as directory:
        operations = Counter(
            (run_trial if seed % MIGRATION_INTERVAL else run_migration_trial)(Path(directory), seed)
            for seed in trange(kill_count, delay=2, mininterval=2)
        )
    print(f"{kill_count} kills, no data lost. Interrupted operations: {dict(operations)}")
