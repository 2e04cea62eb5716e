import json
import time
from datetime import date, datetime, timedelta

import pytest
from helpers import render_frame
from scripted_frames import get_outcomes, render_presentation

from fvedge.runtime import ConfigurationError, Gallery, InvalidInputError, Reason, Recognizer
from fvedge.runtime.access import DoorPolicy
from fvedge.runtime.access.schedule import parse_time_range

FRONT_DOOR = DoorPolicy("Front", "Europe/Berlin")


@pytest.fixture
def set_clock(monkeypatch):
    return lambda text: monkeypatch.setattr(time, "time", lambda: datetime.fromisoformat(text).timestamp())


def define_member_group(gallery, name="Staff", doors=None, schedule=None):
    if "ada" not in gallery:
        gallery.add_person("ada")
    gallery.groups.define_group(name, doors=doors, schedule=schedule)
    gallery.groups.add_member(name, "ada")


def get_reason(gallery, policy=FRONT_DOOR):
    return policy.get_denial_reason(gallery.person("ada"), gallery.store.index)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" monday \u2013 FRIDAY  8:00 - 18:00", "Mon-Fri 08:00-18:00"),
        ("Sat, Sun", "Sat-Sun 00:00-24:00"),
        ("22:00-06:00", "Mon-Sun 22:00-06:00"),
        ("Sat-Mon,Wed 18:00-00:00", "Mon,Wed,Sat-Sun 18:00-24:00"),
    ],
)
def test_time_range_has_canonical_text(text, expected):
    assert str(parse_time_range(text)) == expected
    assert parse_time_range(expected) == parse_time_range(text)


@pytest.mark.parametrize(
    "text", ["", " ", "Mo", "Mon-Tue-Wed", "Mon 8-18", "08:00-08:00", "0:00-0:00", "24:00-06:00", "08:00-24:01", "Mon,"]
)
def test_invalid_time_range_is_rejected(text):
    with pytest.raises(InvalidInputError, match="time range"):
        parse_time_range(text)


@pytest.mark.parametrize(
    ("time_range", "utc_start", "expected_first", "expected_hours"),
    [
        ("Sun 22:00-06:00", "2027-01-10T12:00", "21:00", 8),  # continues into the next week
        ("Sat 22:00-06:00", "2027-03-27T12:00", "21:00", 7),  # summer time begins
        ("Sat 22:00-06:00", "2027-10-30T12:00", "20:00", 9),  # summer time ends
        ("Sun 08:00-09:00", "2027-03-27T12:00", "06:00", 1),
        ("Sun 02:00-03:00", "2027-03-27T12:00", None, 0),
        ("Sun 02:00-03:00", "2027-10-30T12:00", "00:00", 2),
    ],
)
def test_schedule_follows_wall_clock(gallery, set_clock, time_range, utc_start, expected_first, expected_hours):
    define_member_group(gallery, schedule=[time_range])
    admitted_times = []
    for minute in range(24 * 60):
        utc_time = datetime.fromisoformat(f"{utc_start}+00:00") + timedelta(minutes=minute)
        set_clock(utc_time.isoformat())
        if get_reason(gallery) is None:
            admitted_times.append(f"{utc_time:%H:%M}")
    assert (next(iter(admitted_times), None), len(admitted_times)) == (expected_first, 60 * expected_hours)


@pytest.mark.parametrize(
    ("doors", "schedule", "policy", "year", "expected_reason", "expected_problem"),
    [
        (["front"], ["Thu"], FRONT_DOOR, 2027, None, ""),
        (None, None, DoorPolicy(), 1970, None, ""),
        (["back"], None, FRONT_DOOR, 2027, Reason.NO_ACCESS_GROUP, "No access group includes this door"),
        (["front"], ["Fri"], FRONT_DOOR, 2027, Reason.OUTSIDE_SCHEDULE, ""),
        (["front"], None, DoorPolicy(), 2027, Reason.DOOR_UNCONFIGURED, "door.name"),
        (None, ["Mon-Sun"], DoorPolicy("front"), 2027, Reason.DOOR_UNCONFIGURED, "door.time_zone"),
        (None, ["Mon-Sun"], FRONT_DOOR, 1970, Reason.CLOCK_UNSET, "set the clock"),
    ],
)
def test_reason_and_problem(gallery, set_clock, doors, schedule, policy, year, expected_reason, expected_problem):
    define_member_group(gallery, doors=doors, schedule=schedule)
    set_clock(f"{year}-01-07T12:00+00:00")
    assert get_reason(gallery, policy) is expected_reason
    problems = policy.list_problems(gallery.store.index)
    assert [expected_problem in problem for problem in problems] == ([True] if expected_problem else [])


def test_door_and_schedule_must_be_of_one_group(gallery, set_clock):
    define_member_group(gallery, "A", ["front"], ["Fri"])
    define_member_group(gallery, "B", ["back"], ["Thu"])
    set_clock("2027-01-07T12:00+00:00")
    assert (get_reason(gallery), get_reason(gallery, DoorPolicy("back", "UTC"))) == (Reason.OUTSIDE_SCHEDULE, None)


def test_validity_dates_use_door_time_zone(gallery, set_clock):
    gallery.add_person("ada", valid_until=date(2027, 1, 7))
    set_clock("2027-01-07T23:30+00:00")
    assert (get_reason(gallery), get_reason(gallery, DoorPolicy(None, "UTC"))) == (Reason.EXPIRED, None)


@pytest.mark.parametrize("time_zone", ["Berlin", "Europe", "", "+01:00"])
def test_unknown_time_zone_is_rejected(time_zone):
    with pytest.raises(ConfigurationError, match="IANA"):
        DoorPolicy("front", time_zone)


@pytest.mark.parametrize(
    "arguments", [{"name": "a,b"}, {"name": "None"}, {"doors": "front"}, {"doors": []}, {"schedule": []}]
)
def test_invalid_definition_is_rejected(gallery, arguments):
    with pytest.raises(InvalidInputError):
        gallery.groups.define_group(**{"name": "Staff", "doors": None, "schedule": None} | arguments)
    assert not gallery.groups.is_enforced


def test_deleting_last_group_denies_until_everybody_is_admitted(gallery):
    define_member_group(gallery)
    gallery.groups.delete_group("STAFF")
    assert (gallery.groups.list_groups(), get_reason(gallery)) == ([], Reason.NO_ACCESS_GROUP)
    gallery.groups.define_group("Staff", doors=None, schedule=None)
    assert get_reason(gallery) is Reason.NO_ACCESS_GROUP
    gallery.groups.define_group("All", doors=None, schedule=None, includes_everybody=True)
    assert get_reason(gallery) is None
    gallery.suspend("ada")
    assert get_reason(gallery) is Reason.SUSPENDED


def test_definition_with_unknown_key_admits_nobody(gallery):
    define_member_group(gallery)
    gallery.set_site_record("group/staff", gallery.groups.get_group("Staff").to_json() | {"holidays": False})
    assert get_reason(gallery) is Reason.NO_ACCESS_GROUP


def test_changes_are_logged_with_actor_and_values(gallery):
    with gallery.acting_as("login:grace"):
        define_member_group(gallery, doors=["front"])
        gallery.groups.define_group("Staff", doors=["back"], schedule=None)
    definition, assignment = list(gallery.log.events())[:2]
    assert [json.loads(value)["doors"] for value in (definition.old_value, definition.new_value)] == [
        ["front"],
        ["back"],
    ]
    assert (assignment.new_value, assignment.actor, definition.actor) == ("Staff", "login:grace", "login:grace")


def test_recognizer_enforces_groups_of_another_connection(recognizer, home):
    with Gallery(home) as gallery:
        define_member_group(gallery, doors=["front"])
    assert recognizer.identify(render_frame(1)).reason is Reason.DOOR_UNCONFIGURED
    assert recognizer.verify("bob", render_frame(2)).reason is Reason.NO_ACCESS_GROUP
    assert get_outcomes(recognizer, render_presentation(2)) == [Reason.NO_ACCESS_GROUP]
    with Recognizer(home, door_name="front") as front_recognizer:
        assert front_recognizer.identify(render_frame(1)).person == "ada"


@pytest.mark.parametrize("is_deleted", [False, True])
def test_concurrent_definitions_deny_until_defined_again(gallery, bundled_model, is_deleted):
    define_member_group(gallery, doors=["front"])
    with Recognizer(model=bundled_model) as other:
        other.import_people(gallery)
        assert get_reason(other.gallery) is None
        other.gallery.groups.define_group("Staff", doors=None, schedule=None)
        definition = gallery.groups.get_group("Staff").to_json() | {"doors": ["front", "back"]}
        gallery.set_site_record("group/staff", None if is_deleted else definition)
        other.import_people(gallery)
        assert get_reason(other.gallery) is Reason.NO_ACCESS_GROUP
        assert "conflicting" in FRONT_DOOR.list_problems(other.gallery.store.index)[-1]
        other.gallery.groups.define_group("Staff", doors=None, schedule=None)
        assert get_reason(other.gallery) is None


def test_restore_carries_groups_and_keeps_later_definition(gallery, bundled_model):
    define_member_group(gallery)
    with Gallery(model=bundled_model) as restored:
        restored.restore_from(gallery)
        assert restored.groups.list_groups() == gallery.groups.list_groups()
        restored.groups.define_group("Staff", doors=["back"], schedule=None)
        restored.restore_from(gallery, replace=True)
        assert get_reason(restored) is Reason.NO_ACCESS_GROUP
