"""Access groups and the import of a staff list, in Chromium."""

from datetime import date

from console_pages import click_button, navigate_to, open_person_dialog
from playwright.sync_api import expect


def test_group_is_defined_assigned_and_deleted(demo, open_page):
    gallery, page = demo.door.gallery, open_page("Groups")
    expect(page.locator("#groups")).to_contain_text("everybody who is enrolled may enter")
    click_button(page, "Add a group")
    page.get_by_label("Group name").fill("<b>Night")
    page.get_by_label("All doors").check()
    page.get_by_label("Times").fill("mon-fri 22:00-6:00\nSat\n")
    click_button(page, "Save")
    click_button(page, "Require a group")
    expect(page.locator("#groups-notice")).to_contain_text("3 people")
    expect(page.locator("#groups")).to_contain_text("Mon-Fri 22:00-06:00, Sat 00:00-24:00")
    expect(page.locator("#health-banner")).to_contain_text("time zone")

    navigate_to(page, "People")
    expect(page.get_by_role("button", name="Grace")).to_contain_text("No access here")
    open_person_dialog(page, "Grace")
    page.get_by_label("<b>Night").check()
    click_button(page, "Save")
    expect(page.get_by_role("button", name="Grace")).to_contain_text("<b>Night")

    navigate_to(page, "Groups")
    page.get_by_role("button", name="Night").click()
    page.get_by_label("Always").check()
    click_button(page, "Save")
    expect(page.locator("#groups")).to_contain_text("All doors · Always")
    assert demo.door.get_health().problems == []
    navigate_to(page, "Events")
    expect(page.locator("#events li", has_text="Group changed").first).to_contain_text("24:00 → All doors · Always")

    navigate_to(page, "Groups")
    page.get_by_role("button", name="Night").click()
    click_button(page, "Delete group")
    click_button(page, "Delete")
    expect(page.locator("#groups")).to_contain_text("nobody may enter")
    assert gallery.person("Grace").groups == ()
    assert next(gallery.log.events()).actor == "login:admin"


def test_person_dialog_keeps_concurrent_unassignment(demo, open_page):
    groups = demo.door.gallery.groups
    for name in ("Office", "Vault"):
        groups.define_group(name, doors=None, schedule=None)
    groups.add_member("Vault", "Ada")
    page = open_page("People")
    open_person_dialog(page, "Ada")
    page.get_by_label("Office").check()
    groups.remove_member("Vault", "Ada")
    click_button(page, "Save")
    expect(page.get_by_label("Vault")).not_to_be_checked()
    expect(page.locator("#person-form [role=alert]")).to_contain_text("Nothing was saved")
    page.locator("#person-form").get_by_role("button", name="Save").press("Enter")
    expect(page.locator("#person-dialog")).to_be_hidden()
    assert demo.door.gallery.person("Ada").groups == ("Office",)


def test_staff_list_is_previewed_then_imported(demo, open_page):
    gallery, page = demo.door.gallery, open_page("People")
    click_button(page, "Import a list")
    content = "Name;Card;Valid until\r\nAda;7;\r\nZoë;8;01/02/2099\r\n".encode("utf-8-sig")
    page.get_by_label("CSV file").set_input_files({"name": "staff.csv", "mimeType": "text/csv", "buffer": content})
    click_button(page, "Preview")
    expect(page.locator("#import-form [role=alert]")).to_contain_text("Line 3")
    page.get_by_label("Date order").select_option("dmy")
    page.get_by_role("button", name="Preview").press("Enter")
    expect(page.locator("#import-changes")).to_contain_text("update Ada (card 1001 -> 7)")
    assert "Zoë" not in gallery
    page.get_by_role("button", name="Import", exact=True).press("Enter")
    expect(page.get_by_role("button", name="Zoë")).to_be_visible()
    assert (gallery.person("Ada").card, gallery.person("Zoë").valid_until) == (7, date(2099, 2, 1))


def test_stale_group_definition_is_rejected(client):
    definition = {"name": "Office", "doors": ["front"], "schedule": None}
    client.put("group", json=definition).raise_for_status()
    revision = client.get("groups").json()["groups"][0]["revision"]
    bodies = [definition | {"doors": None, "revision": value} for value in (None, revision, revision)]
    assert [client.put("group", json=body).status_code for body in bodies] == [409, 204, 409]
