import stat
import subprocess
import sys
import unicodedata
from contextlib import closing
from datetime import date

import pytest
from gallery_helpers import execute_sql, read_all_files
from helpers import render_enrollment_frames, render_frame

from fvedge.runtime import (
    ConflictError,
    CorruptDatabaseError,
    DatabaseBusyError,
    DecryptionError,
    Gallery,
    InvalidInputError,
    ModelError,
    Recognizer,
    StorageError,
    UnknownPersonError,
)
from fvedge.runtime.gallery.database import Database

KEY = bytes(range(32))


def identify_fingers(recognizer, *finger_seeds):
    return [recognizer.identify(render_frame(seed)).person for seed in finger_seeds]


def test_storage_imports_no_inference_code():
    program = "import sys, fvedge.runtime.gallery; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-I", "-c", program], text=True).split()
    subpackages = {f"fvedge.runtime.{name}" for name in ("inference", "extraction", "matching")}
    assert not {"faiss", "onnxruntime", *subpackages}.intersection(loaded_modules)


def test_gallery_persists_after_reopening(recognizer, home):
    ada = recognizer.gallery.update("ada", card=2**40, valid_from=date(2020, 2, 29), valid_until=date(2999, 1, 1))
    recognizer.close()
    with Recognizer(home) as reopened:
        assert reopened.gallery.person("ada") == ada
        assert reopened.identify(render_frame(1)).person == "ada"


def test_files_are_private_and_encrypted(recognizer, home):
    recognizer.enroll("Ada Lovelace", [render_frame(3)], "left little")
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home, *home.iterdir())} == {0}
    stored_bytes = read_all_files(home)
    for plaintext in (b"Lovelace", b"left little", b"JFIF\0", recognizer.extract(render_frame(3)).pack()[:32]):
        assert plaintext not in stored_bytes


def test_remove_erases_data_while_recognizer_is_open(recognizer, home):
    finger_id = recognizer.gallery.fingers("ada")[0].id
    ciphertexts = [
        execute_sql(home, f"SELECT sealed FROM {table} WHERE finger = ?", finger_id)[0][0]
        for table in ("frames", "templates")
    ]
    fragments = [data[offset : offset + 24] for data in ciphertexts for offset in range(0, len(data) - 24, 3000)]
    with Gallery(home) as other_gallery:
        other_gallery.remove("ada")
    stored_bytes = read_all_files(home)
    assert not any(fragment in stored_bytes for fragment in fragments)


def test_changes_by_other_process_apply_to_next_attempt(recognizer, home):
    assert recognizer.identify(render_frame(1))
    program = """if True:
        import sys
        from fvedge.runtime import Recognizer
        from fvedge.simulator import Finger, Sensor
        recognizer = Recognizer(sys.argv[1])
        recognizer.remove("ada")
        recognizer.enroll("cy", Sensor().capture(Finger(3), 0))
        recognizer.gallery.suspend("bob")"""
    subprocess.run([sys.executable, "-c", program, home], check=True)
    assert identify_fingers(recognizer, 1, 2, 3) == [None, None, "cy"]


def test_remove_finger_keeps_other_fingers(recognizer):
    recognizer.enroll("ada", render_enrollment_frames(3), "thumb")
    recognizer.remove("ada", "right index")
    assert identify_fingers(recognizer, 1, 3) == [None, "ada"]


def test_remove_rejects_unknown_label(recognizer):
    with pytest.raises(UnknownPersonError, match="ada has no finger labeled 'toe'"):
        recognizer.remove("ada", "toe")


def test_full_disk_rolls_back_enrollment(recognizer):
    recognizer.gallery.store.database.execute("PRAGMA max_page_count = 1")
    with pytest.raises(StorageError, match="free space") as raised:
        recognizer.enroll("cy", render_enrollment_frames(3))
    assert raised.type is StorageError
    assert identify_fingers(recognizer, 1, 3) == ["ada", None]
    assert list(recognizer.gallery.log.events(person="cy")) == []


def test_lock_timeout_raises_busy_error(home):
    with (
        Gallery(home) as gallery,
        closing(Database(home / "gallery.db", timeout_s=0.05)) as database,
        gallery.store.write_transaction(),
        pytest.raises(DatabaseBusyError, match="locked by another process"),
    ):
        database.wait_for_writers()


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM records",
        "DELETE FROM records WHERE id = (SELECT min(id) FROM records)",
        "UPDATE records SET sealed = (SELECT sealed FROM records ORDER BY id LIMIT 1)",
        "UPDATE records SET sealed = 'text'",
        "DELETE FROM header",
        "UPDATE model SET sealed = x'00'",
        "DROP TABLE records",
    ],
)
def test_open_detects_modified_row(recognizer, home, statement):
    recognizer.close()
    execute_sql(home, statement)
    with pytest.raises(CorruptDatabaseError):
        Recognizer(home)


@pytest.mark.parametrize(
    "statement",
    ["UPDATE templates SET sealed = (SELECT sealed FROM templates ORDER BY finger LIMIT 1)", "DELETE FROM templates"],
)
def test_corrupt_templates_are_rebuilt_from_frames(recognizer, home, statement, caplog):
    recognizer.close()
    execute_sql(home, statement)
    with Recognizer(home) as reopened:
        assert identify_fingers(reopened, 1, 2) == ["ada", "bob"]
        assert "right index in" in caplog.text
        assert reopened.gallery.check() == []
        assert next(reopened.gallery.log.events()).event == "repaired"
    caplog.clear()
    Recognizer(home).close()
    assert not caplog.text


def test_corrupt_finger_affects_no_other_and_can_be_removed(recognizer, home):
    finger_id = recognizer.gallery.fingers("ada")[0].id
    recognizer.close()
    for table in ("frames", "templates"):
        execute_sql(home, f"UPDATE {table} SET sealed = zeroblob(100) WHERE finger = ?", finger_id)
    with Recognizer(home) as reopened:
        assert identify_fingers(reopened, 1, 2) == [None, "bob"]
        with pytest.raises(CorruptDatabaseError, match="ada's right index"):
            reopened.gallery.check()
        reopened.remove("ada")
        assert reopened.gallery.check() == []


def test_gallery_without_images_erases_and_stores_no_frames(recognizer, home, other_model):
    recognizer.gallery.set_keep_images(False)
    recognizer.enroll("cy", render_enrollment_frames(3))
    with Gallery(home) as reopened:
        assert not reopened.keep_images
        assert list(reopened.captures()) == []
        assert reopened.check() == []
        with pytest.raises(ModelError, match="gallery is unchanged"):
            reopened.use_model(other_model)
    assert identify_fingers(recognizer, 1, 3) == ["ada", "cy"]


def test_replayed_row_does_not_undo_suspension(recognizer, home):
    rows_before = set(execute_sql(home, "SELECT * FROM records"))
    recognizer.gallery.suspend("ada")
    rows_after = set(execute_sql(home, "SELECT * FROM records"))
    (old_row,), (new_row,) = rows_before - rows_after, rows_after - rows_before
    execute_sql(home, "UPDATE records SET id = ?, sealed = ? WHERE id = ?", *old_row, new_row[0])
    assert not recognizer.identify(render_frame(1))
    with pytest.raises(CorruptDatabaseError):
        Gallery(home)


@pytest.mark.parametrize("remaining_fraction", [0, 0.5, None])
def test_open_detects_truncated_or_missing_file(recognizer, home, remaining_fraction):
    recognizer.close()
    path = home / "gallery.db"
    if remaining_fraction is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * remaining_fraction)])
    with pytest.raises(CorruptDatabaseError, match="restore a backup"):
        Recognizer(home)


def test_check_detects_corrupt_frame(recognizer, home):
    assert recognizer.gallery.check() == []
    execute_sql(home, "UPDATE frames SET sealed = zeroblob(100)")
    with pytest.raises(CorruptDatabaseError):
        recognizer.gallery.check()


def test_identify_fails_after_gallery_is_moved(recognizer, home):
    home.rename(home.with_name("moved"))
    with pytest.raises(StorageError, match="moved or replaced"):
        recognizer.identify(render_frame(1))


def test_open_rejects_later_format(recognizer, home):
    execute_sql(home, "PRAGMA user_version = 3")
    with pytest.raises(StorageError, match="upgrade fvedge"):
        Gallery(home)


def test_external_key_is_required_and_not_stored(home, tmp_path):
    Gallery(home, key=KEY).close()
    (tmp_path / "key").write_bytes(KEY + b"\n")
    Gallery(home, key=tmp_path / "key").close()
    for key, message in ((None, "--key-file"), (KEY[::-1], "does not decrypt"), (b"short", "32 random bytes")):
        with pytest.raises(DecryptionError, match=message):
            Gallery(home, key=key)
    assert not (home / "gallery.key").exists()


def test_equivalent_names_identify_one_person(recognizer):
    recognizer.enroll(unicodedata.normalize("NFD", " Zoë 王\u00a0"), render_enrollment_frames(3), "one")
    recognizer.enroll("\uff3aoë  王", render_enrollment_frames(4), "two")
    assert recognizer.identify(render_frame(4)).person == "Zoë 王"
    assert [person.name for person in recognizer.gallery.people("zoË")] == ["Zoë 王"]
    recognizer.remove("Zoë 王")
    assert len(recognizer.gallery) == 2


@pytest.mark.parametrize(
    ("attributes", "error_type"),
    [
        ({"card": 7}, ConflictError),
        ({"card": -1}, InvalidInputError),
        ({"card": "8"}, InvalidInputError),
        ({"suspended": "no"}, InvalidInputError),
        ({"id": 5}, InvalidInputError),
        ({"name": "Bob"}, ConflictError),
        ({"groups": "staff"}, InvalidInputError),
        ({"valid_from": date(27, 1, 1)}, InvalidInputError),
        ({"valid_from": "2030-01-01"}, InvalidInputError),
        ({"valid_from": date(2030, 1, 2), "valid_until": date(2030, 1, 1)}, InvalidInputError),
    ],
)
def test_invalid_update_changes_nothing(recognizer, attributes, error_type):
    recognizer.gallery.update("bob", card=7)
    people_before = recognizer.gallery.people()
    with pytest.raises(error_type):
        recognizer.gallery.update("ada", **attributes)
    assert recognizer.gallery.people() == people_before


def test_people_stay_sorted_after_changes(recognizer):
    assert [person.name for person in recognizer.gallery] == ["ada", "bob"]
    recognizer.enroll("Bea", render_frame(3))
    recognizer.gallery.update("bob", card=42)
    recognizer.remove("ada")
    assert [(person.name, person.card) for person in recognizer.gallery] == [("Bea", None), ("bob", 42)]


def test_search_matches_card_number(recognizer):
    recognizer.gallery.update("bob", card=42)
    assert [person.name for person in recognizer.gallery.people("0042")] == ["bob"]
