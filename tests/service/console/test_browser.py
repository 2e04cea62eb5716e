"""End-to-end tests of the web pages in Chromium."""

import re
import time
from datetime import date, datetime, timedelta
from pathlib import Path

from console_pages import click_button, drop_requests, navigate_to, open_person_dialog
from helpers import wait_until
from playwright.sync_api import expect

from fvedge.runtime import Event
from fvedge.service.console import LoginStore
from fvedge.simulator import Finger

CONTENT_SELECTOR_BY_PAGE = {
    "Door": "#demo-controls button",
    "People": "#people li",
    "Events": "#events li",
    "Health": "#health-issues li",
}
HAS_OUTLINE_SCRIPT = """() => {
  const canvas = document.querySelector("#door-preview canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.some((red, index) => index % 4 === 0 && data[index + 1] - red > 100);
}"""


def test_sign_in_requires_correct_password(open_page, password):
    page = open_page(is_signed_in=False)
    for entered, expected_text in (("wrong", "The name or the password is wrong"), (password, "Place your finger")):
        page.get_by_label("Password", exact=True).fill(entered)
        page.keyboard.press("Enter")
        expect(page.get_by_text(expected_text)).to_be_visible()


def test_account_dialog_changes_password_and_signs_out(demo, open_page, password):
    page = open_page()
    click_button(page, "Account: admin")
    page.get_by_label("Current password").fill(password)
    for field in page.get_by_label("new password").all():
        field.fill("a new long password")
    click_button(page, "Change password")
    expect(page.get_by_text("The password has been changed.")).to_be_visible()
    assert LoginStore(demo.home).verify_password("admin", "a new long password")
    click_button(page, "Account: admin")
    drop_requests(page, "DELETE", "session")
    click_button(page, "Sign out")
    expect(page.get_by_text("You are still signed in")).to_be_visible()
    page.unroute_all()
    page.get_by_role("button", name="Sign out").press("Enter")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert "Ada" not in page.content()


def test_door_page_shows_decisions_and_outline(demo, open_page):
    page = open_page()
    assert "token" not in page.url
    click_button(page, "Ada")
    expect(page.locator("#decision-status")).to_contain_text("Access granted")
    expect(page.locator("#recent-events li").first).to_contain_text("Granted · right index")
    click_button(page, "Unknown person")
    expect(page.locator("#decision-status")).to_contain_text("Finger not recognized")
    demo.camera.present_finger(Finger(5), duration_s=60)
    wait_until(lambda: page.evaluate(HAS_OUTLINE_SCRIPT))


def test_people_page_paginates(open_page, add_people):
    add_people(f"Person {index}" for index in range(120))
    page = open_page("People")
    expect(page.locator("#people li")).to_have_count(50)
    click_button(page, "Show more")
    expect(page.locator("#people li")).to_have_count(100)
    navigate_to(page, "People")
    assert page.evaluate("scrollY") == 0


def test_filters_survive_reload_and_results_stay_current(demo, open_page):
    people_page, events_page = open_page("People"), open_page("Events")
    people_page.get_by_role("searchbox").fill("jose")
    events_page.get_by_label("Show").select_option("Changes")
    events_page.get_by_label("Person").first.fill("jose smith")
    for page, empty_text in ((people_page, "Nobody matches"), (events_page, "No matching events")):
        page.reload()
        expect(page.get_by_text(empty_text)).to_be_visible()
    demo.door.gallery.add_person("José Smith")
    expect(people_page.locator("#people strong")).to_have_text(["José Smith"])
    expect(events_page.locator("#events strong")).to_have_text(["José Smith"])


def test_events_page_shows_yesterday_in_door_time_zone(door_time_zone, demo, open_page):
    midnight = datetime.combine(date.today(), datetime.min.time())
    change = {"detail": "valid_until 2030-06-30", "new_value": "2030-06-30", "actor": "login:reception"}
    for minutes, event_type, fields in ((-1450, "granted", {}), (-1430, "granted", {}), (-10, "updated", change)):
        timestamp = (midnight + timedelta(minutes=minutes)).timestamp()
        demo.door.gallery.log.record(Event(event_type, "Ada", time=timestamp, **fields))
    page = open_page("Events", role="viewer", timezone_id="Pacific/Auckland")
    page.get_by_label("When").select_option("Yesterday")
    expect(page.locator("#events time")).to_have_text(["23:50:00", "00:10:00"])
    expect(page.locator("#events small").first).to_have_text(re.compile("last day: none → 30 Jun 2030 · by .reception"))
    expect(page.get_by_text("system time zone: CE")).to_be_visible()


def test_pages_render_markup_in_names_as_text(open_page, add_people):
    name = '<img src="x"> & <b>Bob</b>'
    add_people([name])
    page = open_page("People")
    page.get_by_role("searchbox").fill("<B>")
    expect(page.get_by_text("1 person found")).to_be_visible()
    open_person_dialog(page, name)
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    click_button(page, "See events")
    expect(page.locator("#events strong")).to_have_text([name])
    assert page.locator("#pages img, #pages b").count() == 0


def test_events_page_filters_and_exports(demo, open_page):
    last_week = time.time() - 7 * 86400
    for index in range(60):
        demo.door.gallery.log.record(Event("denied", reason="expired", time=last_week - index))
    page = open_page("Events")
    page.get_by_label("Show").select_option("Denied")
    expect(page.locator("#events strong")).to_have_text(["Denied"] * 50)
    click_button(page, "Show older")
    expect(page.locator("#events strong")).to_have_count(60)
    with page.expect_download() as download:
        click_button(page, "Download CSV")
    assert len(Path(download.value.path()).read_text("utf-8-sig").splitlines()) == 61
    page.get_by_label("Up to").fill(str(date.fromtimestamp(last_week - 2 * 86400)))
    expect(page.get_by_text("No matching events.")).to_be_visible()


def test_health_banner_links_to_problem(demo, open_page, monkeypatch):
    monkeypatch.setattr(type(demo.camera), "fault", "The camera is unplugged; plug it in.")
    page = open_page("People")
    page.get_by_role("link", name="The camera is unplugged").click()
    expect(page.locator("#health-issues")).to_contain_text("plug it in")
    navigate_to(page, "Door")
    expect(page.locator("#decision-status")).to_contain_text("plug it in")


def test_health_page_reports_lost_connection(open_page):
    page = open_page("Health")
    expect(page.locator("#health-issues")).to_contain_text("Everything is working")
    page.context.set_offline(True)
    expect(page.locator("#health-issues")).to_contain_text("state is unknown")


def test_door_page_reports_lost_connection(open_page):
    page = open_page()
    page.context.set_offline(True)
    expect(page.locator("#decision-status")).to_contain_text("No connection")
    page.context.set_offline(False)
    expect(page.locator("#decision-status")).to_contain_text("Ready")


def test_page_signs_out_when_login_is_removed(demo, open_page):
    page = open_page()
    LoginStore(demo.home).remove_login("admin")
    expect(page.locator("#sign-in-form")).to_contain_text("This login was removed")


def test_pages_fit_narrow_viewport_with_accessible_names(open_page, add_people):
    add_people(["W" * 200])
    page = open_page(viewport={"width": 320, "height": 600}, has_touch=True)
    devtools = page.context.new_cdp_session(page)

    def check_layout_and_names():
        assert page.evaluate(
            "[...document.querySelectorAll('html, dialog')].every(node => node.scrollWidth <= node.clientWidth)"
        )
        roles = ("button", "link", "textbox", "searchbox", "combobox", "radio", "image", "dialog")
        nodes = devtools.send("Accessibility.getFullAXTree")["nodes"]
        controls = [node for node in nodes if not node["ignored"] and node["role"]["value"] in roles]
        assert controls and all(node["name"]["value"] for node in controls)

    for name, selector in CONTENT_SELECTOR_BY_PAGE.items():
        navigate_to(page, name)
        page.locator(selector).first.wait_for()
        check_layout_and_names()
    navigate_to(page, "People")
    open_person_dialog(page, "WWW")
    check_layout_and_names()
    click_button(page, "Add a finger")
    check_layout_and_names()
