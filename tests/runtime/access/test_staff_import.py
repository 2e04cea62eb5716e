import csv
import io
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from helpers import render_frame

from fvedge.runtime import InvalidInputError
from fvedge.runtime.access import DateOrder, import_staff_list, parse_staff_list
from fvedge.runtime.gallery import changes

TABLE = [
    ["Name", "Card", "Valid from", "Valid until", "Groups", "External ID"],
    ["Byron, Zoë", "004711", "2027-02-01", "2027-12-31", "staff; Night", "007"],
    ["Bob O'Neil", "", "", "", "", ""],
]
EXPECTED_ROWS = [
    {
        "name": "Byron, Zoë",
        "card": 4711,
        "valid_from": date(2027, 2, 1),
        "valid_until": date(2027, 12, 31),
        "groups": ("Night", "staff"),
        "external_id": "007",
    },
    {"name": "Bob O'Neil", "groups": ()},
]


def format_table(table=TABLE, **dialect):
    csv.writer(output := io.StringIO(), **dialect).writerows(table)
    return output.getvalue()


def import_text(gallery, text, **options):
    return import_staff_list(gallery, parse_staff_list(text.encode()), **options)


def get_state(gallery):
    return gallery.people(), list(gallery.log.events())


@pytest.mark.parametrize(
    "text",
    [
        format_table(),
        "\ufeffsep=;\r\n" + format_table(delimiter=";"),
        format_table(delimiter="\t", lineterminator="\r", quoting=csv.QUOTE_ALL),
        format_table([["Staff, 2027"], [], TABLE[0], TABLE[1], [""] * 6, TABLE[0], TABLE[2]]),
        format_table([["", *(f" {cell}\xa0" for cell in reversed(row)), ""] for row in TABLE]),
    ],
)
def test_saved_forms_give_same_rows(text):
    staff_list = parse_staff_list(text.encode())
    assert (list(staff_list.rows.values()), staff_list.errors) == (EXPECTED_ROWS, {})


@pytest.mark.parametrize(
    ("column", "cell", "date_order", "expected"),
    [
        ("valid_until", "01/02/2027", DateOrder.DMY, date(2027, 2, 1)),
        ("valid_until", "1/2/27", DateOrder.MDY, date(2027, 1, 2)),
        ("valid_until", "31.12.2027", None, date(2027, 12, 31)),
        ("valid_until", "2027/02/01 00:00:00", None, date(2027, 2, 1)),
        ("valid_until", "Feb 1, 2027", None, date(2027, 2, 1)),
        ("valid_until", "None", None, None),
        ("card", "4711.0", None, 4711),
        ("card", "'1234567890123450", None, 1234567890123450),
        ("external_id", '="007"', None, "007"),
    ],
)
def test_cell_value(column, cell, date_order, expected):
    content = format_table([["first name", "surname", column], ["Ada", "Byron", cell]]).encode()
    assert parse_staff_list(content, date_order=date_order).rows == {2: {"name": "Ada Byron", column: expected}}


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("bob,,01/02/2027", "ambiguous"),
        ("bob,,27-02-01", "ambiguous"),
        ("bob,,46388", "must be a date"),
        ("bob,,2027-02-30", "must be a date"),
        ("bob,,2027-02-01 12:00", "must be a date"),
        ("bob,,2027-02-02,2027-02-01", "before valid_from"),
        ("bob,4.71E+11", "lost the value"),
        ("#N/A,", "lost the value"),
        ("bob,1234567890123450", "rounded"),
        ("bob,4.000", "digits"),
        ("bob,1", "line 2 has the same card"),
        ("bob,9", "belongs to eve"),
        ("bob,,,,Staf", "No access group"),
        ("bob,,,,,E1", "same external_id"),
        ("ada,", "several rows"),
        ("EVE,", "similar to eve"),
        ("eve,,,,,E8", "similar to eve"),
        ("Total,10", "labels a summary"),
        (",5", "name is empty"),
        ("Byron,bob,,,,,E2", "expected 6 cells"),
        ("Exported on Monday", "expected 6 cells"),
        ('"bob,\ncy,', "quotation marks"),
    ],
)
def test_invalid_row_names_line_and_changes_nothing(gallery, row, expected_message):
    gallery.add_person("eve", card=9, external_id="E9")
    state = get_state(gallery)
    with pytest.raises(InvalidInputError, match=f"^Line 4: .*{expected_message}"):
        import_text(gallery, f"name,card,from,until,groups,external id\nada,1,,31/12/2027,,E1\n\n{row}\n")
    assert get_state(gallery) == state


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("name\nZoë".encode("cp1252"), "CSV UTF-8"),
        (b"ada,1\n", "no header"),
        (b"name,valid untill\n", "unknown columns 'valid untill'"),
        (b"name,card,badge\n", "two columns"),
        (b"name\n" + b"a\n" * 20_001, "20,000"),
        (bytes(4 * 2**20 + 1), "4 MB"),
    ],
    ids=range(6),
)
def test_invalid_file_is_rejected(content, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        parse_staff_list(content)


def test_dry_run_and_repetition_change_nothing(gallery):
    for name in ("Staff", "Night"):
        gallery.groups.define_group(name, doors=None, schedule=None)
    state = get_state(gallery)
    preview = import_text(gallery, format_table(), dry_run=True)
    assert get_state(gallery) == state
    assert import_text(gallery, format_table()) == preview
    assert gallery.find_by_card(4711).groups == ("Night", "Staff")
    state = get_state(gallery)
    assert import_text(gallery, format_table()).unchanged_count == 2
    assert get_state(gallery) == state


def test_failed_write_is_rolled_back(gallery, monkeypatch):
    gallery.add_person("ada")
    state = get_state(gallery)
    monkeypatch.setattr(changes, "add_person", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        import_text(gallery, "name,card\nada,1\nbob,2")
    assert get_state(gallery) == state


def test_import_does_not_block_recognition(recognizer):
    people = []
    with ThreadPoolExecutor(1) as executor:

        def identify_during_transaction(_card):
            people.append(executor.submit(recognizer.identify, render_frame(1)).result(60).person)

        import_text(recognizer.gallery, "name,card,until\nada,1,2020-01-01", check_card=identify_during_transaction)
    assert (people, recognizer.identify(render_frame(1)).reason) == (["ada"], "expired")


def test_import_joins_enclosing_transaction(recognizer):
    with pytest.raises(ZeroDivisionError), recognizer.gallery.transaction():
        import_text(recognizer.gallery, "name\ncy")
        raise ZeroDivisionError
    assert "cy" not in recognizer.gallery


def test_removed_and_suspended_people_stay_denied(gallery):
    text = "name,card,external id\nada,1,\nbob,2,02\ncy,3,3"
    import_text(gallery, text)
    gallery.remove("ada")
    gallery.remove(gallery.rename("bob", "robert"))
    gallery.suspend("cy")
    assert len(import_text(gallery, text.replace("3,3", "4,3").replace("02", "2")).skipped) == 2
    assert [(person.name, person.card, person.suspended) for person in gallery] == [("cy", 4, True)]


def test_removed_person_does_not_update_namesake(gallery):
    gallery.remove(gallery.add_person("ada", external_id="1"))
    namesake = gallery.add_person("ada")
    import_text(gallery, "name,card,external id\nada,1,1")
    assert gallery.people() == [namesake]


def test_empty_cells_never_extend_access(gallery):
    gallery.add_person("ada", card=1, valid_until=date(2020, 1, 1), groups=["Staff"])
    import_text(gallery, "name,card,until,groups\nada,,,")
    ada = gallery.person("ada")
    assert (ada.card, ada.valid_until, ada.groups) == (1, date(2020, 1, 1), ())


def test_external_id_identifies_namesakes_through_rename_and_card_swap(gallery):
    import_text(gallery, "name,card,external id\nada,1,A\nada,2,B")
    first, second = gallery.find_by_card(1), gallery.find_by_card(2)
    import_text(gallery, "name,card,external id\nada,2,A\nada king,1,B")
    assert [(person.id, person.card) for person in gallery] == [(first.id, 2), (second.id, 1)]


def test_namesakes_without_external_id_are_not_guessed(gallery):
    gallery.add_person("ada")
    with pytest.raises(InvalidInputError, match="one of several people"):
        import_text(gallery, "name,external id\nada,A\nada,B")
