"""Random histories of changes, restores and imports on three galleries whose clocks are wrong."""

import itertools
import random
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from helpers import render_enrollment_frames, render_frame

from fvedge.runtime import EnrollmentRejectedError, Gallery, Recognizer
from fvedge.runtime.enrollment import Captures

OWNER_BY_FINGER_SEED = {1: "ada", 2: "ada", 3: "bob"}
OPERATION_WEIGHTS = {"enroll": 5, "remove": 1, "remove_finger": 1, "suspend": 2, "resume": 1, "import": 5, "restore": 1}
HISTORY_COUNT = 6
STEP_COUNT = 40


@dataclass(frozen=True, eq=False)
class Act:
    """An operator's grant or revocation, with the acts that had reached that gallery."""

    kind: str  # "grant", "remove" or "suspend"
    finger_seeds: frozenset
    known_acts: frozenset


@dataclass
class Device:
    recognizer: Recognizer
    clock_offset_s: float
    known_acts: set = field(default_factory=set)
    backups: list = field(default_factory=list)

    def record_act(self, kind, finger_seeds):
        self.known_acts.add(Act(kind, frozenset(finger_seeds), frozenset(self.known_acts)))

    def find_revoked_seeds(self):
        """Return the fingers with a known revocation that no known grant deliberately followed."""
        grants, removals, suspensions = (
            [(seed, act) for act in self.known_acts if act.kind == kind for seed in act.finger_seeds]
            for kind in ("grant", "remove", "suspend")
        )
        # A finger that was removed and enrolled again may belong to a new person, whom no old suspension concerns.
        revocations = removals + [(seed, act) for seed, act in suspensions if seed not in dict(removals)]
        return {
            seed
            for seed, revocation in revocations
            if not any(seed == granted_seed and revocation in grant.known_acts for granted_seed, grant in grants)
        }

    def import_from(self, other):
        self.recognizer.import_people(other.recognizer.gallery)
        self.known_acts |= other.known_acts


class Site(ExitStack):
    def __init__(self, seed, model, captures, probes):
        super().__init__()
        self.rng, self.captures, self.probes = random.Random(seed), captures, probes
        offsets_s = self.rng.sample([-400 * 86400, -60, 0, 86400, 3650 * 86400], 3)
        self.devices = [Device(self.enter_context(Recognizer(model=model)), offset_s) for offset_s in offsets_s]

    def identify_owners(self, device):
        """Return the matching decision for each enrolled finger, whether accepted or denied."""
        decisions = {seed: device.recognizer.match_probe(probe) for seed, probe in self.probes.items()}
        return {seed: decision for seed, decision in decisions.items() if decision or decision.denied_person}

    def run_operation(self, device, operation):
        gallery, seed = device.recognizer.gallery, self.rng.choice(list(OWNER_BY_FINGER_SEED))
        name, decisions = OWNER_BY_FINGER_SEED[seed], self.identify_owners(device)
        owner_ids = {seed: decision.person_id or decision.denied_person_id for seed, decision in decisions.items()}
        if operation == "import":
            device.import_from(self.rng.choice(self.devices))
        elif operation == "restore":
            self.restore_backup(device)
        elif operation == "enroll":
            with suppress(EnrollmentRejectedError):  # The finger belongs to a namesake.
                device.recognizer.enroll(self.rng.choice(gallery.people(name) or [name]), self.captures[seed])
                if seed not in owner_ids:  # New captures of an enrolled finger grant nothing.
                    device.record_act("grant", [seed])
        elif seed in owner_ids:
            person = gallery.get_person(owner_ids[seed])
            person_seeds = [other_seed for other_seed, owner_id in owner_ids.items() if owner_id == person.id]
            if operation == "remove_finger":
                gallery.remove(person, decisions[seed].finger or decisions[seed].denied_finger)
                device.record_act("remove", [seed])
            else:
                getattr(gallery, operation)(person)
                if operation != "resume":
                    device.record_act(operation, person_seeds)
                elif person.suspended:
                    device.record_act(
                        "grant", [other for other, owner in OWNER_BY_FINGER_SEED.items() if owner == name]
                    )

    def restore_backup(self, device):
        source = self.rng.choice(self.devices)
        if source.backups:
            backup, known_acts = self.rng.choice(source.backups)
            device.recognizer.gallery.restore_from(backup, replace=True)
            device.known_acts |= known_acts
        backup = self.enter_context(Gallery())
        backup.restore_from(device.recognizer.gallery)
        device.backups.append((backup, set(device.known_acts)))

    def check_revocations(self, device):
        accepted_seeds = {seed for seed, decision in self.identify_owners(device).items() if decision}
        assert not accepted_seeds & device.find_revoked_seeds()


@pytest.fixture(scope="module")
def biometrics(bundled_model):
    """The enrollment captures and a probe of each finger, extracted once."""
    with Recognizer(model=bundled_model) as recognizer:
        captures = {
            seed: Captures([], list(map(recognizer.extract, render_enrollment_frames(seed))), bundled_model.digest)
            for seed in OWNER_BY_FINGER_SEED
        }
        return captures, {seed: recognizer.create_probe(render_frame(seed)) for seed in OWNER_BY_FINGER_SEED}


@pytest.mark.parametrize("seed", range(HISTORY_COUNT))
def test_galleries_converge_and_keep_revocations(seed, bundled_model, biometrics, monkeypatch):
    get_time = time.time
    id_rng = random.Random(seed)
    monkeypatch.setattr("fvedge.runtime.gallery.history.secrets", SimpleNamespace(randbits=id_rng.getrandbits))
    with Site(seed, bundled_model, *biometrics) as site:
        for operation in site.rng.choices(list(OPERATION_WEIGHTS), OPERATION_WEIGHTS.values(), k=STEP_COUNT):
            device = site.rng.choice(site.devices)
            monkeypatch.setattr(time, "time", lambda offset_s=device.clock_offset_s: get_time() + offset_s)
            site.run_operation(device, operation)
            site.check_revocations(device)
        for device, other in 2 * list(itertools.permutations(site.devices, 2)):
            device.import_from(other)
            site.check_revocations(device)
        first_records, *other_records = (device.recognizer.gallery.store.index.records for device in site.devices)
        assert other_records == [first_records] * 2
