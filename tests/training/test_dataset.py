import pytest

from fvedge.runtime.errors import InvalidInputError
from fvedge.training.fedpsfv.dataset import read_shared_fingers, select_validation_subjects


def test_select_validation_subjects_excludes_test_subjects():
    subjects = select_validation_subjects([f"{number:03}" for number in range(1, 101)])
    assert len(subjects) == 16
    assert all(int(subject) % 5 for subject in subjects)


def test_select_validation_subjects_takes_fifth_of_names_in_any_order():
    names = [f"person {letter}" for letter in "abcdefghijklmno"]
    assert select_validation_subjects(names) == select_validation_subjects(names[::-1] * 2)
    assert len(select_validation_subjects(names)) == 3


def test_read_shared_fingers_accepts_bom_crlf_and_padding(tmp_path):
    path = tmp_path / "shared.csv"
    path.write_bytes("site,person,finger,name\r\nnorth,1,index,é\r\nsouth, 7, index, é \r\n".encode("utf-8-sig"))
    shared_ids = read_shared_fingers(path)
    assert shared_ids["north"]["1", "index"] == shared_ids["south"]["7", "index"]


def test_read_shared_fingers_rejects_missing_header(tmp_path):
    path = tmp_path / "shared.csv"
    path.write_text("north,1,index,a\nsouth,7,index,a\n")
    with pytest.raises(InvalidInputError, match="site,person,finger,name"):
        read_shared_fingers(path)
