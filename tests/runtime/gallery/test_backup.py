import stat
from datetime import date

import pytest
from helpers import invoke_fvedge, render_frame

from fvedge.runtime import ConflictError, DecryptionError, Gallery, InvalidInputError, Recognizer

PASSPHRASE = "correct horse"


@pytest.fixture
def backup_path(recognizer, tmp_path):
    recognizer.gallery.update("bob", card=5, suspended=True)
    recognizer.gallery.backup(tmp_path / "gallery.backup", PASSPHRASE)
    return tmp_path / "gallery.backup"


def test_restore_copies_people_model_and_log(recognizer, backup_path, tmp_path, other_model):
    with Recognizer(tmp_path / "new", model=other_model, key=bytes(range(32))) as restored:
        restored.gallery.restore(backup_path, PASSPHRASE)
        assert restored.gallery.people() == recognizer.gallery.people()
        assert restored.gallery.model_digest == recognizer.gallery.model_digest
        assert [restored.identify(render_frame(seed)).person for seed in (1, 2)] == ["ada", None]
        assert "enrolled" in {event.event for event in restored.gallery.log.events(person="ada")}


def test_backup_is_private_and_encrypted(backup_path):
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    assert b"right index" not in backup_path.read_bytes()


def test_restore_over_used_gallery_requires_replace(recognizer, backup_path):
    recognizer.enroll("cy", render_frame(3, 0))
    with pytest.raises(ConflictError, match="--replace"):
        recognizer.gallery.restore(backup_path, PASSPHRASE)
    assert recognizer.identify(render_frame(3, 0))
    recognizer.gallery.restore(backup_path, PASSPHRASE, replace=True)
    assert [person.name for person in recognizer.gallery] == ["ada", "bob"]
    assert not recognizer.identify(render_frame(3, 0))


def test_restore_keeps_known_revocations(recognizer, backup_path):
    gallery = recognizer.gallery
    gallery.remove("ada")
    gallery.update("bob", name="Robert", card=6, suspended=False, valid_until=date(2026, 1, 1))
    report = gallery.restore(backup_path, PASSPHRASE, replace=True)
    assert report.knows_later_changes
    assert sorted(report.kept_revocations) == ["ada stays removed.", "bob keeps the later value of card, valid_until."]
    (bob,) = gallery
    assert (bob.name, bob.card, bob.suspended, bob.valid_until) == ("bob", 6, True, date(2026, 1, 1))
    assert not recognizer.identify(render_frame(1))


def test_restore_into_new_directory_says_what_is_unknown(backup_path, tmp_path, monkeypatch):
    monkeypatch.setenv("FVEDGE_PASSPHRASE", PASSPHRASE)
    result = invoke_fvedge("gallery", "restore", backup_path, "--home", tmp_path / "new")
    assert "cannot know who was removed or suspended after" in result.stderr


def test_from_backup_rejects_incorrect_passphrase(backup_path):
    with pytest.raises(DecryptionError, match="passphrase is incorrect"):
        Gallery.from_backup(backup_path, "wrong horse")


def test_from_backup_rejects_flipped_bit(backup_path):
    data = bytearray(backup_path.read_bytes())
    data[-100] ^= 1
    backup_path.write_bytes(data)
    with pytest.raises(DecryptionError, match="corrupt"):
        Gallery.from_backup(backup_path, PASSPHRASE)


def test_from_backup_rejects_truncated_file(backup_path):
    for data in (backup_path.read_bytes()[:-1], b""):
        backup_path.write_bytes(data)
        with pytest.raises(InvalidInputError, match="truncated"):
            Gallery.from_backup(backup_path, PASSPHRASE)


def test_from_backup_provides_training_frames(backup_path):
    with Gallery.from_backup(backup_path, PASSPHRASE) as gallery:
        shapes = [(finger.person, [frame.shape for frame in frames]) for finger, frames in gallery.captures()]
    assert shapes == [("ada", [(240, 320)] * 3), ("bob", [(240, 320)] * 3)]


def test_backup_rejects_short_passphrase(recognizer, home):
    with pytest.raises(InvalidInputError, match="too short"):
        recognizer.gallery.backup(home / "backup", "")


def test_backup_does_not_overwrite_other_file(recognizer, home):
    with pytest.raises(ConflictError, match="not a backup"):
        recognizer.gallery.backup(home / "gallery.key", PASSPHRASE)


def test_backup_of_unused_gallery_does_not_overwrite_backup(backup_path):
    with Gallery() as gallery, pytest.raises(ConflictError, match="another gallery"):
        gallery.backup(backup_path, PASSPHRASE)
