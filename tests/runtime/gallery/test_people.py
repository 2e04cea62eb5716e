import pytest
from helpers import invoke_fvedge, render_frame

from fvedge.runtime import (
    AmbiguousNameError,
    ConflictError,
    Event,
    Gallery,
    InvalidInputError,
    SimilarNameError,
    UnknownPersonError,
)


@pytest.fixture
def gallery():
    with Gallery() as gallery:
        yield gallery


def test_person_without_finger_is_found_by_id_card_and_external_id(gallery):
    ada = gallery.add_person("ada", card=7, external_id="E-1", groups=["night", "day"])
    assert gallery.get_person(ada.id) == gallery.find_by_card(7) == gallery.find_by_external_id("E-1") == ada
    assert (ada.groups, gallery.fingers(ada), gallery.find_by_card(8)) == (("day", "night"), [], None)


@pytest.mark.parametrize("name", ["Nora Berg", "nora berg", "Nóra  Berg", "Nora\u00adBerg", "Nora-Berg"])
def test_similar_name_is_added_only_on_request(gallery, name):
    nora = gallery.add_person("Nora Berg")
    with pytest.raises(SimilarNameError, match="Nora Berg"):
        gallery.add_person(name)
    assert gallery.add_person(name, allow_similar_name=True).id != nora.id


@pytest.mark.parametrize("name", ["\u200c", "\u3164", "\u00ad", "\u2800 \ufe0f"])
def test_invisible_name_is_rejected(gallery, name):
    with pytest.raises(InvalidInputError, match="invisible"):
        gallery.add_person(name)


def test_numbered_names_are_not_similar(gallery):
    for name in ("1_11", "11_1", "111"):
        gallery.add_person(name)
    assert [person.name for person in gallery.find_similar_people("1-11")] == ["1_11"]


def test_namesakes_are_selected_by_record(gallery):
    first, second = (gallery.add_person("Li Wei", allow_similar_name=True) for _ in range(2))
    with pytest.raises(AmbiguousNameError):
        gallery.suspend("Li Wei")
    gallery.remove(first)
    assert gallery.person("Li Wei") == second
    assert gallery.was_removed("li wei")
    with pytest.raises(UnknownPersonError, match="has been removed"):
        gallery.resume(first)


def test_stale_revision_is_rejected(gallery):
    ada = gallery.add_person("ada")
    assert gallery.update(ada, ada.revision, card=1).revision > ada.revision
    with pytest.raises(ConflictError, match="changed meanwhile"):
        gallery.update(ada, ada.revision, card=2)
    with pytest.raises(ConflictError, match="changed meanwhile"):
        gallery.remove(ada, expected_revision=ada.revision)
    assert gallery.person(ada).card == 1


def test_transaction_commits_all_changes_or_none(gallery):
    with pytest.raises(ConflictError), gallery.transaction():
        for name in ("ada", "bob"):
            gallery.add_person(name, card=1)
    assert (gallery.people(), list(gallery.log.events())) == ([], [])


def test_search_ignores_accents_apostrophe_form_and_word_order(gallery):
    for name in ("Zoë", "Åsa", "José O\u2019Neil"):
        gallery.add_person(name)
    assert [person.name[0] for person in gallery] == ["Å", "J", "Z"]
    assert [person.name[0] for person in gallery.people("o'neil, jose")] == ["J"]


def test_event_has_actor_and_values_but_no_card_number(gallery):
    gallery.add_person("ada", card=1234567)
    with gallery.acting_as("login:bob"):
        gallery.update("ada", card=7654321)
    newest, previous = gallery.log.events(2)
    assert (newest.actor, newest.detail, newest.old_value, newest.new_value) == ("login:bob", "card", "***67", "***21")
    assert previous.actor == "api"


def test_person_filter_follows_rename_and_excludes_namesake(gallery):
    ada = gallery.rename(gallery.add_person("ada"), "Ada King")
    gallery.add_person("ada")
    assert [(event.event, event.person_id) for event in gallery.log.events(person=ada)] == [
        ("updated", ada.id),
        ("added", ada.id),
    ]


def test_rename_by_other_connection_applies_to_fingers_and_decisions(recognizer, home):
    with Gallery(home) as other_gallery:
        other_gallery.update("ada", name="Ada King", suspended=True)
    event = Event.of(recognizer.identify(render_frame(1)))
    assert (event.event, event.person, event.person_id) == ("denied", "Ada King", recognizer.gallery.people()[0].id)
    assert recognizer.gallery.fingers("Ada King")[0].person == "Ada King"


def test_commands_select_namesake_by_id_and_name_their_actor(home):
    for _ in range(2):
        invoke_fvedge("gallery", "add", "Li Wei", "--allow-similar-name", "--home", home)
    first_id = invoke_fvedge("gallery", "list", "--home", home).stdout.split("(")[1].split(")")[0]
    invoke_fvedge("gallery", "rename", first_id, "Li Wei 2", "--home", home)
    with Gallery(home) as gallery:
        assert f"id:{gallery.person('Li Wei 2').id}" == first_id
        assert next(gallery.log.events()).actor.startswith("command:")
