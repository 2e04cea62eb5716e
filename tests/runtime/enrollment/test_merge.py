from dataclasses import replace
from datetime import date

import pytest
from helpers import render_enrollment_frames, render_frame

from fvedge.runtime import AmbiguousNameError, Reason, Recognizer
from fvedge.runtime.enrollment import ImportReport
from fvedge.runtime.gallery import merge_records


@pytest.fixture
def replica(recognizer, other_model):
    """A recognizer with another model, which has imported the gallery of `recognizer`."""
    with Recognizer(model=other_model) as replica:
        assert len(replica.import_people(recognizer.gallery).added) == 2
        yield replica


def import_both_ways(first, second):
    first.import_people(second.gallery)
    second.import_people(first.gallery)


def test_imported_finger_is_identified(replica):
    assert replica.identify(render_frame(1)).person == "ada"


def test_import_is_idempotent(recognizer, replica):
    assert replica.import_people(recognizer.gallery) == recognizer.import_people(replica.gallery) == ImportReport()


def test_import_does_not_restore_removed_person(recognizer, replica):
    recognizer.remove("ada")
    replica.enroll("ada", render_enrollment_frames(3), "thumb")
    assert "ada: removed from this gallery" in recognizer.import_people(replica.gallery).skipped[0]
    replica.import_people(recognizer.gallery)
    assert not any(device.identify(render_frame(seed)) for device in (recognizer, replica) for seed in (1, 3))


def test_import_removes_independently_enrolled_name(recognizer):
    with Recognizer() as other:
        other.enroll("ada", render_enrollment_frames(1))
        recognizer.remove("ada")
        assert [person.name for person in other.import_people(recognizer.gallery).removed] == ["ada"]
        assert not other.identify(render_frame(1))


def test_import_of_reenrolled_person_omits_old_finger(recognizer, replica):
    recognizer.remove("ada")
    recognizer.enroll("ada", render_enrollment_frames(3))
    for _ in range(2):
        import_both_ways(recognizer, replica)
    for device in (recognizer, replica):
        assert [device.identify(render_frame(seed)).person for seed in (1, 3)] == [None, "ada"]


def test_import_propagates_finger_removal(recognizer, replica):
    recognizer.remove("ada", "right index")
    import_both_ways(recognizer, replica)
    assert not recognizer.identify(render_frame(1))
    assert not replica.identify(render_frame(1))


def test_import_merges_attributes_independently(recognizer, replica):
    recognizer.gallery.suspend("ada")
    replica.gallery.update("ada", card=9)
    import_both_ways(recognizer, replica)
    for device in (recognizer, replica):
        ada = device.gallery.person("ada")
        assert (ada.card, ada.suspended) == (9, True)


def test_import_swaps_cards(recognizer, replica):
    for name, card in (("ada", 1), ("bob", 2)):
        recognizer.gallery.update(name, card=card)
    replica.import_people(recognizer.gallery)
    for name, card in (("ada", None), ("bob", 1), ("ada", 2)):
        recognizer.gallery.update(name, card=card)
    assert replica.import_people(recognizer.gallery).skipped == []
    assert [person.card for person in replica.gallery] == [2, 1]


def test_import_unassigns_duplicate_card(recognizer, replica):
    replica.gallery.update("ada", card=3)
    recognizer.gallery.update("bob", card=3)
    assert "bob: the card belongs to ada" in replica.import_people(recognizer.gallery).conflicts[0]
    recognizer.import_people(replica.gallery)
    for device in (recognizer, replica):
        assert [person.card for person in device.gallery] == [3, None]


def test_import_skips_finger_enrolled_under_other_name(recognizer):
    with Recognizer() as other:
        other.enroll("eve", render_enrollment_frames(1))
        assert "already enrolled as ada" in recognizer.import_people(other.gallery).skipped[0]
    assert recognizer.identify(render_frame(1)).person == "ada"


def test_finger_tombstone_applies_until_reenrollment(recognizer, replica):
    replica.enroll("ada", render_enrollment_frames(1), "Right Index")
    replica.remove("ada", "right index")
    import_both_ways(replica, recognizer)
    assert not replica.identify(render_frame(1))
    assert not recognizer.identify(render_frame(1))
    recognizer.enroll("ada", render_enrollment_frames(1), "right index")
    replica.import_people(recognizer.gallery)
    assert replica.identify(render_frame(1)).person == "ada"


@pytest.fixture
def other_door(bundled_model):
    """A recognizer that has never exchanged data with `recognizer`."""
    with Recognizer(model=bundled_model) as other_door:
        yield other_door


def render_later_frames(finger_seed):
    return [render_frame(finger_seed, capture_seed) for capture_seed in (3, 4, 5)]


def test_import_links_independent_enrollments_of_one_finger(recognizer, other_door):
    other_door.enroll("Ada", render_later_frames(1))
    other_door.enroll("Ada", render_enrollment_frames(3), "right index")
    for device, name in ((recognizer, "ada"), (other_door, "Ada")):
        device.gallery.update(name, card=7)
    ada = recognizer.gallery.person("ada")
    import_both_ways(recognizer, other_door)
    assert recognizer.gallery.people() == other_door.gallery.people()
    assert recognizer.gallery.person(ada).card == 7
    assert len({finger.label for finger in recognizer.gallery.fingers(ada)}) == 2
    recognizer.remove(ada, recognizer.identify(render_frame(1)).finger)
    other_door.import_people(recognizer.gallery)
    assert [bool(other_door.identify(render_frame(seed))) for seed in (1, 3)] == [False, True]


@pytest.mark.parametrize("name", ["ada", "ADA", "A. Lovelace"])
@pytest.mark.parametrize("label", [None, "right index"], ids=["person", "finger"])
def test_removal_applies_to_independent_enrollment_of_finger(recognizer, other_door, name, label):
    other_door.enroll(name, render_later_frames(1))
    recognizer.remove("ada", label)
    import_both_ways(recognizer, other_door)
    assert not recognizer.identify(render_frame(1))
    assert not other_door.identify(render_frame(1))


def test_removal_outlasts_concurrent_removal_and_reenrollment(recognizer, other_door):
    other_door.import_people(recognizer.gallery)
    other_door.remove("ada")
    other_door.enroll("ada", render_later_frames(1))
    recognizer.remove("ada")
    import_both_ways(recognizer, other_door)
    assert not recognizer.identify(render_frame(1))
    assert not other_door.identify(render_frame(1))


def test_replaced_finger_does_not_return(recognizer, other_door):
    other_door.enroll("ada", render_later_frames(1))
    recognizer.enroll("ada", render_enrollment_frames(3), "right index", replace=True)
    recognizer.import_people(other_door.gallery)
    assert [recognizer.identify(render_frame(seed)).person for seed in (1, 3)] == [None, "ada"]


def test_removal_keeps_other_finger_with_same_label(recognizer, other_door):
    other_door.enroll("ada", render_enrollment_frames(3), "right index")
    recognizer.remove("ada", "right index")
    other_door.import_people(recognizer.gallery)
    assert other_door.identify(render_frame(3))


def test_removal_reports_and_keeps_namesake(recognizer, other_door):
    other_door.enroll("ada", render_enrollment_frames(3))
    recognizer.remove("ada")
    assert "a removed person had this name" in other_door.import_people(recognizer.gallery).conflicts[0]
    assert other_door.identify(render_frame(3))


def test_import_suspends_new_namesake_of_removed_person(recognizer, other_door):
    other_door.enroll("ada", render_enrollment_frames(3))
    recognizer.remove("ada")
    assert "ada: suspended" in recognizer.import_people(other_door.gallery).conflicts[0]
    assert recognizer.identify(render_frame(3)).reason is Reason.SUSPENDED
    recognizer.gallery.resume("ada")
    import_both_ways(recognizer, other_door)
    assert recognizer.identify(render_frame(3))


def test_removal_under_other_model_suspends_possible_match(recognizer, other_model):
    with Recognizer(model=other_model) as other_door:
        other_door.enroll("ada", render_later_frames(1))
        recognizer.remove("ada", "right index")
        assert other_door.import_people(recognizer.gallery).conflicts
        assert other_door.identify(render_frame(1)).reason is Reason.SUSPENDED


def test_namesakes_stay_separate_people(recognizer, other_door):
    other_door.enroll("ada", render_enrollment_frames(3))
    report = recognizer.import_people(other_door.gallery)
    assert "another person has" in report.conflicts[0]
    with pytest.raises(AmbiguousNameError, match="id:"):
        recognizer.remove("ada")
    recognizer.remove(other_door.gallery.person("ada"))
    assert [recognizer.identify(render_frame(seed)).person for seed in (1, 3)] == ["ada", None]


def test_suspension_outlasts_concurrent_resumption(recognizer, replica):
    recognizer.gallery.suspend("ada")
    replica.import_people(recognizer.gallery)
    recognizer.gallery.suspend("ada")
    replica.gallery.resume("ada")
    assert "set suspended differently" in replica.import_people(recognizer.gallery).conflicts[0]
    assert not replica.identify(render_frame(1))
    replica.gallery.resume("ada")
    recognizer.import_people(replica.gallery)
    assert recognizer.identify(render_frame(1))


def test_redundant_resumption_keeps_suspension(recognizer, replica):
    recognizer.gallery.suspend("ada")
    replica.gallery.resume("ada")
    assert recognizer.import_people(replica.gallery) == ImportReport()


def test_inverted_dates_deny_access_and_allow_changes(recognizer, replica):
    recognizer.gallery.update("ada", valid_from=date(2999, 1, 1))
    replica.gallery.update("ada", valid_until=date(2998, 1, 1))
    assert "before valid_from" in replica.import_people(recognizer.gallery).conflicts[0]
    assert not replica.identify(render_frame(1))
    replica.gallery.suspend("ada")
    assert replica.identify(render_frame(1)).reason is Reason.SUSPENDED


def test_import_merges_site_records(recognizer, replica):
    recognizer.gallery.set_site_record("group/night", {"doors": ["back"]})
    for device, doors in ((recognizer, ["front"]), (replica, ["back"])):
        device.gallery.set_site_record("group/day", {"doors": doors})
    assert "group/day" in replica.import_people(recognizer.gallery).conflicts[0]
    assert replica.gallery.get_site_records("group/") == {"group/day": None, "group/night": {"doors": ["back"]}}


@pytest.mark.parametrize("default_label_id", [1, 3])
def test_chosen_label_replaces_default_label_of_same_finger(default_label_id):
    with Recognizer() as recognizer:
        chosen = replace(recognizer.enroll("ada", render_enrollment_frames(1), "left index"), id=2)
    default = replace(chosen, id=default_label_id, label="finger 1")
    assert merge_records(chosen, default).label == merge_records(default, chosen).label == "left index"
