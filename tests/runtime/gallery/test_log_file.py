import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from fvedge.runtime import CorruptDatabaseError, Event, Gallery, StorageError

PASSPHRASE = "correct horse"
PAGE_BYTES = 4096
EVENT_COUNT = 300


@pytest.fixture
def log_path(home):
    with Gallery(home) as gallery, gallery.log.access_events.database.transaction(write=True):
        for index in range(EVENT_COUNT):
            gallery.log.record(Event("granted", "ada", detail=str(index)))
    return home / "log.db"


def query_log(log_path, statement):
    with closing(sqlite3.connect(log_path)) as connection, connection:
        return connection.execute(statement).fetchone()


def erase_page(log_path, offset):
    with log_path.open("r+b") as file:
        file.seek(offset - offset % PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))


@pytest.mark.parametrize("size", [0, 50, PAGE_BYTES, 5 * PAGE_BYTES])
def test_open_renames_and_replaces_truncated_log(home, log_path, size, caplog):
    log_path.write_bytes(data := log_path.read_bytes()[:size])
    with Gallery(home) as gallery:
        gallery.log.record(Event("granted"))
        new_event, loss_event = gallery.log.events()
    (renamed_path,) = home.glob("log.db.corrupt-*")
    assert renamed_path.read_bytes() == data
    assert (new_event.event, loss_event.event) == ("granted", "log_lost")
    assert renamed_path.name in loss_event.detail
    assert renamed_path.name in caplog.text


def test_record_replaces_corrupt_log_for_every_open_gallery(home, log_path):
    (page_number,) = query_log(log_path, "SELECT rootpage FROM sqlite_master WHERE name = 'events_by_person'")
    erase_page(log_path, (page_number - 1) * PAGE_BYTES)
    with Gallery(home) as first, Gallery(home) as second:
        first.log.record(Event("first"))
        second.log.record(Event("second"))
    with Gallery(home) as gallery:
        assert sorted(event.event for event in gallery.log.events()) == ["first", "log_lost", "second"]


def test_record_recreates_deleted_log(home, log_path):
    with Gallery(home) as gallery:
        log_path.unlink()
        gallery.log.record(Event("granted"))
    with Gallery(home) as gallery:
        assert sorted(event.event for event in gallery.log.events()) == ["granted", "log_lost"]


def test_corrupt_event_is_skipped_and_reported(home, log_path, tmp_path, caplog):
    query_log(log_path, "UPDATE events SET sealed = zeroblob(99) WHERE rowid = 100")
    with Gallery(home) as gallery:
        gallery.backup(tmp_path / "backup", PASSPHRASE)
        assert f"Event 100 in {log_path} is corrupt" in caplog.text
        with pytest.raises(CorruptDatabaseError, match=r"Event 100 in .*log\.db"):
            gallery.log.check()
    with Gallery.from_backup(tmp_path / "backup", PASSPHRASE) as backup:
        assert {int(event.detail) for event in backup.log.events()} == set(range(EVENT_COUNT)) - {99}


def test_corrupt_page_loses_only_its_events(home, log_path):
    (ciphertext,) = query_log(log_path, "SELECT sealed FROM events WHERE rowid = 150")
    erase_page(log_path, log_path.read_bytes().index(ciphertext))
    with Gallery(home) as gallery:
        assert EVENT_COUNT - 30 < len(list(gallery.log.events())) < EVENT_COUNT


@pytest.mark.parametrize("statement", ["SELECT abs(-9223372036854775808)", "COMMIT", "SELECT unknown_function()"])
def test_other_sqlite_error_is_not_called_corruption(statement):
    with Gallery() as gallery, pytest.raises(StorageError, match=r"SQLite failed .* \(.+\)") as raised:
        gallery.store.database.execute(statement)
    assert raised.type is StorageError


FULL_DISK_PROGRAM = """
import contextlib, pathlib, shutil, subprocess, sys
from fvedge.runtime import Gallery, StorageError
home, disk, backup_path = map(pathlib.Path, sys.argv[1:])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk], check=True)
home = shutil.copytree(home, disk / "home")
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(32 << 20))
with Gallery(home) as gallery:
    gallery.backup(backup_path, "correct horse")
    print(len(gallery), len(list(gallery.log.events())))
    try:
        gallery.suspend("ada")
    except StorageError as error:
        print("free space" in str(error))
    (disk / "filler").unlink()
    subprocess.run([sys.executable, "-c", f"from fvedge.runtime import Gallery; Gallery('{home}').remove('bob')"])
    print(len(gallery), gallery.update("ada", card=5).card)
"""


def test_full_disk_allows_reading_and_backup_to_other_disk(recognizer, home, tmp_path):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("a private tmpfs requires user namespaces")
    recognizer.close()
    (tmp_path / "disk").mkdir()
    command = [*unshare_command, sys.executable, "-c", FULL_DISK_PROGRAM, home, tmp_path / "disk", tmp_path / "backup"]
    assert subprocess.check_output(command, text=True).split() == ["2", "2", "True", "1", "5"]
    with Gallery.from_backup(tmp_path / "backup", PASSPHRASE) as backup:
        assert len(backup) == 2
