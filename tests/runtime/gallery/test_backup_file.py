import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import render_frame

from fvedge.runtime import ConflictError, Event, Gallery
from fvedge.runtime.gallery import backup, snapshot
from fvedge.runtime.utils.files import generate_temporary_path, write_atomically

PASSPHRASE = "correct horse"
FIXTURE_DIRECTORY = Path(__file__).parent / "format1"


def test_backup_replaces_other_gallerys_backup_only_with_force(tmp_path):
    path = tmp_path / "backup"
    with Gallery() as first, Gallery() as second:
        first.log.record(Event("granted"))
        first.backup(path, "earlier passphrase")
        first.backup(path, PASSPHRASE)
        data = path.read_bytes()
        with pytest.raises(ConflictError, match=r"another gallery.*--force"):
            second.backup(path, PASSPHRASE)
        assert path.read_bytes() == data
        backup.write_backup(second.store, second.log, path, PASSPHRASE, force=True)
        assert path.read_bytes() != data


def test_backup_replaces_own_format1_backup(tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy")
    with Gallery(directory / "home") as gallery:
        gallery.backup(directory / "door.backup", "format one")
    assert (directory / "door.backup").read_bytes() != (FIXTURE_DIRECTORY / "door.backup").read_bytes()


def test_killed_backup_leaves_no_file(tmp_path):
    program = """if True:
        import os, sys
        from fvedge.runtime import Gallery
        from fvedge.runtime.gallery.snapshot import SnapshotWriter
        SnapshotWriter.copy_events = lambda *_: os.kill(os.getpid(), 9)
        Gallery().backup(sys.argv[1], "correct horse")"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "backup"]).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_write_without_anonymous_files_deletes_stale_file(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    generate_temporary_path(tmp_path / "file").touch()
    write_atomically(tmp_path / "file", b"data")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"data"}


def test_backup_is_consistent_and_does_not_block_other_threads(recognizer, tmp_path, monkeypatch):
    def decide_and_suspend():
        recognizer.gallery.log.record(Event.of(recognizer.identify(render_frame(1))))
        recognizer.gallery.suspend("ada")

    def run_thread_and_copy(*arguments):
        thread.start()
        thread.join(30)
        assert not thread.is_alive()
        return copy_records(*arguments)

    thread, copy_records = threading.Thread(target=decide_and_suspend), snapshot.SnapshotWriter._copy_records
    monkeypatch.setattr(snapshot.SnapshotWriter, "_copy_records", run_thread_and_copy)
    recognizer.gallery.backup(tmp_path / "backup", PASSPHRASE)
    with Gallery.from_backup(tmp_path / "backup", PASSPHRASE) as source:
        assert not source.person("ada").suspended
        assert len(list(source.captures())) == 2
