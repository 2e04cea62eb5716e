"""Migration from format 1, and the stored form of format 2.

The first release wrote the files in format1/, from synthetic fingers. Never regenerate them. They contain a stub model
to stay small, so the tests rebuild the templates from the stored frames.

In site/, `back` imported ada, bob, cy, di and eve (finger seeds 21 to 25, card 1) from `front`. Then `front` suspended
ada, removed bob, removed cy and enrolled that name with finger 26, and removed di's finger. `back` resumed ada, added
di's thumb (27), enrolled eve's finger again, and gave her card 2.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fvedge.runtime import Event, Gallery, ModelError, Reason, Recognizer, read_image
from fvedge.runtime.gallery import Store
from fvedge.simulator import Finger, Sensor

FIXTURE_DIRECTORY = Path(__file__).parent / "format1"
BACKUP_PATH = FIXTURE_DIRECTORY / "door.backup"
PASSPHRASE = "format one"
EXPECTED_PEOPLE = [
    ("ada", 2**34 + 2, date(2025, 1, 1), date(2999, 12, 31), False),
    ("Zoë 王", None, None, None, True),
]
EXPECTED_REASONS = [Reason.MATCH, Reason.SUSPENDED, Reason.UNKNOWN]
RECORD_KEYS = {
    "person": ["id", "aliases", "kind", "history"],
    "finger": ["id", "aliases", "kind", "person_id", "label", "enrolled_at", "revision"],
    "tombstone": ["id", "aliases", "kind", "name_hashes", "person_id", "signatures"],
    "site": ["id", "aliases", "kind", "key", "history"],
}


class RawReader:
    """Reads a home directory without fvedge's code, so that it does not follow a change of the format."""

    def __init__(self, home):
        self._home = home
        ((salt,),) = self.query("SELECT salt FROM header")
        key_material = HKDF(SHA256(), 64, salt, b"fvedge gallery 1").derive((home / "gallery.key").read_bytes())
        self._aes, self._mac_key = AESGCM(key_material[:32]), key_material[32:]

    def query(self, sql, file_name="gallery.db"):
        with closing(sqlite3.connect(self._home / file_name)) as connection:
            return connection.execute(sql).fetchall()

    def decrypt(self, ciphertext, associated_data):
        return self._aes.decrypt(ciphertext[:12], ciphertext[12:], associated_data.encode())

    def compute_mac(self, message):
        return hashlib.blake2b(message.encode(), key=self._mac_key, digest_size=16).digest()

    def read_header(self):
        return json.loads(self.decrypt(self.query("SELECT sealed FROM header")[0][0], "header"))


@pytest.fixture
def reader(recognizer, home):
    """A reader of a gallery that the current code wrote, with every kind of record and both event tables."""
    recognizer.gallery.update("ada", card=7, valid_from=date(2025, 1, 1), valid_until=None, suspended=False)
    recognizer.gallery.set_site_record("group/day", [])
    recognizer.remove("bob", "right index")
    recognizer.remove("bob")
    recognizer.gallery.log.record(
        Event("granted", "ada", "thumb", "match", "text", 1.0, 2, "api", "entry", "old", "new")
    )
    recognizer.close()
    return RawReader(home)


def identify_probes(recognizer):
    return [recognizer.identify(read_image(path)).reason for path in sorted(FIXTURE_DIRECTORY.glob("probe-*.jpg"))]


def list_attributes(gallery):
    return [(person.name, person.card, person.valid_from, person.valid_until, person.suspended) for person in gallery]


def open_site_door(name, tmp_path):
    with Gallery(shutil.copytree(FIXTURE_DIRECTORY / "site" / name, tmp_path / name)) as gallery:
        gallery.use_model(None)
    return Recognizer(tmp_path / name)


@pytest.mark.parametrize("source", ["directory", "backup"])
def test_fixture_opens_with_people_frames_and_log(home, source):
    if source == "directory":
        shutil.copytree(FIXTURE_DIRECTORY / "home", home)
    with Gallery(home) as gallery:
        if source == "backup":
            gallery.restore(BACKUP_PATH, PASSPHRASE)
        assert list_attributes(gallery) == EXPECTED_PEOPLE
        assert gallery.check() == []
        assert [event.event for event in gallery.log.events(person="ada")] == ["granted", "updated", "enrolled"]
        with pytest.raises(ModelError, match="use-model bundled"):
            Recognizer(home)
        gallery.use_model(None)
    with Recognizer(home) as recognizer:
        assert identify_probes(recognizer) == EXPECTED_REASONS


def test_fixture_tombstone_suspends_namesake():
    with Recognizer() as recognizer, Gallery.from_backup(BACKUP_PATH, PASSPHRASE) as source:
        recognizer.enroll("gone", read_image(FIXTURE_DIRECTORY / "probe-13.jpg"))  # The backup has its tombstone.
        assert "gone: suspended" in recognizer.import_people(source).conflicts[0]
        assert identify_probes(recognizer) == [Reason.MATCH, Reason.SUSPENDED, Reason.SUSPENDED]


def test_separately_migrated_galleries_merge(tmp_path):
    probes = [Sensor(size=(240, 320)).capture(Finger(seed), 0) for seed in range(21, 28)]
    with open_site_door("front", tmp_path) as front, open_site_door("back", tmp_path) as back:
        with Gallery.from_backup(FIXTURE_DIRECTORY / "site" / "back.backup", PASSPHRASE) as backup:
            assert backup.store.index.records == back.gallery.store.index.records
            front.import_people(backup)
        back.import_people(front.gallery)
        assert front.gallery.store.index.records == back.gallery.store.index.records
        for door in (front, back):
            assert [door.identify(probe).person for probe in probes] == [None, None, None, None, "eve", "cy", "di"]
            assert [(person.name, person.card) for person in door.gallery] == [
                *((name, None) for name in ("ada", "cy", "di")),
                ("eve", 2),
            ]
        back.gallery.resume("ada")
        front.import_people(back.gallery)
        assert front.identify(probes[0]).person == "ada"


def test_failed_migration_leaves_format1_unchanged(home, monkeypatch):
    reader = RawReader(shutil.copytree(FIXTURE_DIRECTORY / "home", home))
    rows = reader.query("SELECT * FROM records")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Store, "_write_header", lambda _: 1 / 0)
        Gallery(home)
    assert (reader.query("PRAGMA user_version"), reader.query("SELECT * FROM records")) == ([(1,)], rows)
    Gallery(home).close()
    assert reader.query("PRAGMA user_version") == [(2,)]


def test_written_header_has_format2_keys(reader):
    header, checksum = reader.read_header(), 0
    for (row_id,) in reader.query("SELECT id FROM records"):
        checksum ^= int.from_bytes(reader.compute_mac(f"record {row_id}"), "little")
    assert list(header) == ["model", "pipeline", "checksum", "keep_images", "format", "journal"]
    assert header["checksum"] == checksum
    assert reader.query("SELECT key_check FROM header") == [(reader.compute_mac("key"),)]


def test_written_records_have_format2_keys(reader):
    rows = reader.query("SELECT id, sealed FROM records")
    records = [json.loads(reader.decrypt(ciphertext, f"record {row_id}")) for row_id, ciphertext in rows]
    assert {record["kind"]: list(record) for record in records} == RECORD_KEYS
    (person,) = (record for record in records if record["kind"] == "person")
    writes, superseded_ids = person["history"]
    assert {attribute: value for _, attribute, value in writes} == {
        "name": "ada",
        "card": 7,
        "valid_from": "2025-01-01",
    }
    assert superseded_ids == []


def test_written_event_has_format2_keys(reader):
    ((timestamp, person_mac, ciphertext),) = reader.query("SELECT time, person, sealed FROM events", "log.db")
    assert json.loads(reader.decrypt(ciphertext, f"event {timestamp!r}")) == {
        **{"event": "granted", "person": "ada", "finger": "thumb", "reason": "match", "detail": "text", "time": 1.0},
        **{"person_id": 2, "actor": "api", "reader": "entry", "old": "old", "new": "new"},
    }
    assert person_mac == reader.compute_mac("person ada")


def test_written_blobs_use_format1_associated_data(reader, bundled_model):
    header = reader.read_header()
    ((model_ciphertext,),) = reader.query("SELECT sealed FROM model")
    ((finger_id, frames_ciphertext),) = reader.query("SELECT finger, sealed FROM frames")
    ((version, templates_ciphertext),) = reader.query("SELECT recipe, sealed FROM templates")
    assert reader.decrypt(model_ciphertext, f"model {header['model']}") == bundled_model.data
    assert reader.decrypt(frames_ciphertext, f"frames {finger_id}")[4:6] == b"\xff\xd8"  # JPEG, after the length
    assert version == f"{header['model']}/{header['pipeline']}"
    assert reader.decrypt(templates_ciphertext, f"templates {finger_id} {version}")
