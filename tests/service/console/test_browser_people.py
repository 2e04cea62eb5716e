"""The person dialog in Chromium, with dropped requests, double clicks and a second login."""

from datetime import date

from console_pages import click_button, double_tap, drop_next_response, open_person_dialog
from playwright.sync_api import expect


def test_person_dialog_saves_card_and_dates(demo, open_page):
    page = open_page("People")
    open_person_dialog(page, "Grace")
    page.get_by_role("textbox", name="Card number").fill("1001")
    click_button(page, "Save")
    expect(page.locator("#person-form [role=alert]")).to_contain_text("Ada")
    page.get_by_role("textbox", name="Card number").fill(str(2**53 + 1))
    page.get_by_label("Last day").fill("2099-06-30")
    click_button(page, "Save")
    expect(page.get_by_role("button", name="Grace")).to_contain_text("Until 30 Jun 2099")
    person = demo.door.gallery.person("Grace")
    assert (person.card, person.valid_until) == (2**53 + 1, date(2099, 6, 30))


def test_person_dialog_suspends_and_removes(demo, open_page):
    page = open_page("People")
    open_person_dialog(page, "Grace")
    double_tap(page, "Suspend")
    expect(page.locator("#person-status")).to_have_text("Suspended")
    expect(page.get_by_role("alertdialog")).to_be_hidden()
    page.get_by_role("button", name="Remove person").press("Enter")
    click_button(page, "Cancel")
    assert demo.door.gallery.person("Grace").suspended
    click_button(page, "Remove person")
    click_button(page, "Remove")
    expect(page.get_by_role("button", name="Grace")).to_have_count(0)
    assert "Grace" not in demo.door.gallery


def test_person_dialog_keeps_changes_of_second_login(demo, open_page, create_client):
    reception = create_client("enroller")
    page = open_page("People")
    open_person_dialog(page, "Grace")
    page.get_by_label("First day").fill("2020-01-01")
    reception.patch("person?name=Grace", json={"card": "77"}).raise_for_status()
    click_button(page, "Suspend")
    expect(page.get_by_role("textbox", name="Card number")).to_have_value("77")
    reception.patch("person?name=Grace", json={"valid_until": "2031-01-01"}).raise_for_status()
    click_button(page, "Save")
    expect(page.locator("#person-form [role=alert]")).to_contain_text("Nothing was saved")
    expect(page.locator("#person-notice")).to_contain_text("last day is now 1 Jan 2031")
    page.get_by_role("button", name="Save").press("Enter")
    expect(page.locator("#person-dialog")).to_be_hidden()
    person = demo.door.gallery.person("Grace")
    assert (person.card, person.valid_from, person.valid_until) == (77, date(2020, 1, 1), date(2031, 1, 1))


def test_person_dialog_rejects_two_digit_year_and_repeats_lost_save(demo, open_page):
    page = open_page("People")
    open_person_dialog(page, "Grace")
    page.get_by_label("First day").fill("0027-03-01")
    click_button(page, "Save")
    assert page.get_by_label("First day").evaluate("input => input.validity.rangeUnderflow")
    page.get_by_label("First day").fill("2027-03-01")
    page.get_by_role("textbox", name="Card number").fill("0012345")
    expect(page.get_by_text("saved as 12345")).to_be_visible()
    drop_next_response(page, "PATCH", "person")
    page.keyboard.press("Enter")
    expect(page.locator("#person-form [role=alert]")).to_contain_text("not responding")
    page.keyboard.press("Enter")
    expect(page.locator("#person-dialog")).to_be_hidden()
    updates = [
        event.new_value for event in demo.door.gallery.log.events(person="Grace") if event.actor == "login:admin"
    ]
    assert sorted(updates) == ["***45", "2027-03-01"]


def test_enroller_adds_namesake_and_renames_them(demo, open_page):
    original = demo.door.gallery.person("Ada")
    page = open_page("People", role="enroller")
    click_button(page, "Add a person")
    page.get_by_role("textbox", name="Name", exact=True).fill("Ada")
    click_button(page, "Save")
    click_button(page, "Different person")
    expect(page.locator("#person-status")).to_have_text("No finger")
    expect(page.get_by_role("button", name="Remove person")).to_be_hidden()
    page.get_by_role("textbox", name="Name", exact=True).fill("Ada Byron")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Ada Byron")).to_be_visible()
    assert demo.door.gallery.person("Ada") == original
