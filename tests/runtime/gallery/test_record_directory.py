import pytest
from gallery_helpers import execute_sql

from fvedge.runtime import ConflictError, CorruptDatabaseError, Gallery, SimilarNameError
from fvedge.runtime.gallery import changes, format2

PERSON_COUNT = 100


@pytest.fixture
def home(tmp_path):
    """A gallery with a record directory, in which each person has one finger."""
    with Gallery(tmp_path) as gallery, gallery.transaction():
        for number in range(PERSON_COUNT):
            person = gallery.add_person(f"person {number}", card=number)
            changes.add_finger(gallery.store, person, "thumb", [], [])
        gallery.set_site_record("key", 1)
    Gallery(tmp_path, preload=False).close()
    return tmp_path


@pytest.fixture
def decoded_records(monkeypatch):
    records, decode_record = [], format2.decode_record
    monkeypatch.setattr(format2, "decode_record", lambda data: records.append(data) or decode_record(data))
    return records


def assert_equals_full_load(gallery):
    with Gallery(gallery.home) as expected:
        assert len(gallery) == len(expected)
        assert gallery.store.index.get_finger_table().tolist() == expected.store.index.get_finger_table().tolist()
        for person in expected.people("person 1"):
            assert gallery.person(person.name) == person
            assert [finger.person for finger in gallery.fingers(person)] == [person.name]
        assert gallery.store.index.records == expected.store.index.records


def test_lookup_decodes_one_person(home, decoded_records):
    with Gallery(home, preload=False) as gallery:
        assert len(gallery) == PERSON_COUNT
        assert gallery.get_site_records() == {"key": 1}
        assert [(finger.person, finger.label) for finger in gallery.fingers("person 7")] == [("person 7", "thumb")]
    assert len(decoded_records) == 3


def test_uniqueness_checks_cover_pending_records(home):
    with Gallery(home, preload=False) as gallery:
        with pytest.raises(SimilarNameError):
            gallery.add_person("PERSON-7")
        with pytest.raises(ConflictError, match="belongs to person 8"):
            gallery.update("person 9", card=8)


@pytest.mark.parametrize("suspension_count", [1, 80])
def test_changes_after_directory_are_applied(home, decoded_records, suspension_count):
    with Gallery(home, preload=False) as reader:
        with Gallery(home, preload=False) as writer, writer.transaction():
            for number in range(suspension_count):
                writer.suspend(f"person {number}")
            writer.remove("person 10")
            writer.rename("person 11", "person 1000")
        assert "person 10" not in reader
        assert "person 11" not in reader
        assert_equals_full_load(reader)
    Gallery(home, preload=False).close()  # stores a new directory after 80 suspensions
    decoded_records.clear()
    with Gallery(home, preload=False) as gallery:
        # the site record and, with the old directory, two tombstones and two changed people with their fingers
        assert len(decoded_records) == (7 if suspension_count == 1 else 1)
        assert_equals_full_load(gallery)


@pytest.mark.parametrize(
    "statement", ["DELETE FROM records WHERE id = ?", "UPDATE records SET sealed = '' WHERE id = ?"]
)
def test_modified_row_is_detected_when_loaded(home, statement):
    with Gallery(home) as gallery:
        execute_sql(home, statement, gallery.store._row_ids[gallery.person("person 7").id])
    with Gallery(home, preload=False) as gallery:
        for _ in range(2):
            with pytest.raises(CorruptDatabaseError):
                gallery.person("person 7")


def test_replayed_row_is_ignored_and_fails_check(home):
    execute_sql(home, "CREATE TABLE old_records AS SELECT * FROM records")
    with Gallery(home) as gallery:
        gallery.suspend("person 7")
    execute_sql(home, "INSERT OR IGNORE INTO records SELECT * FROM old_records")
    with Gallery(home, preload=False) as gallery:
        assert gallery.person("person 7").suspended
        with pytest.raises(CorruptDatabaseError):
            gallery.check()
