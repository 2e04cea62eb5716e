"""The enrollment dialog in Chromium, with dropped requests, double clicks and a second login."""

import cv2
import pytest
from console_pages import (
    click_button,
    double_tap,
    drop_next_response,
    drop_requests,
    fill_enrollment_form,
    open_person_dialog,
    wait_in_page,
)
from helpers import render_enrollment_frames, wait_until
from playwright.sync_api import expect

from fvedge.runtime.presentation import guided_enrollment
from fvedge.simulator import Finger


@pytest.fixture(autouse=True)
def _extend_lease(monkeypatch):
    """Keep a slow machine from expiring a lease."""
    monkeypatch.setattr(guided_enrollment, "HEARTBEAT_TIMEOUT_S", 600)


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, frame in zip(paths, render_enrollment_frames(9), strict=True):
        cv2.imwrite(str(path), frame)
    return paths


def start_enrollment(page, name):
    fill_enrollment_form(page, name)
    click_button(page, "Start at the sensor")
    expect(page.get_by_text("0 of 3 placements")).to_be_visible()


def upload_images(page, name, paths):
    fill_enrollment_form(page, name)
    with page.expect_file_chooser() as chooser:
        click_button(page, "Use image files")
    chooser.value.set_files(paths)


def assert_nothing_stored_and_access_granted(demo):
    wait_until(lambda: not demo.door.enrollment.is_active and demo.camera.is_empty)
    assert len(demo.door.gallery) == len(demo.door.gallery.fingers()) == 3
    demo.present_finger("Grace")
    wait_until(lambda: demo.door.last_decision and demo.door.last_decision.person == "Grace")
    assert demo.door.last_decision.event == "granted"


def test_enrollment_is_stored_only_on_save_despite_double_click_and_lost_response(demo, open_page):
    page = open_page("People", role="enroller")
    fill_enrollment_form(page, "Zoë Ng")
    page.get_by_role("radio", name="Left middle").check()
    double_tap(page, "Start at the sensor")
    for capture_count in range(3):
        expect(page.get_by_text(f"{capture_count} of 3 placements")).to_be_visible()
        page.locator("#enrollment-present:not([aria-disabled])").press("Enter")
    expect(page.get_by_text("Save only if you saw")).to_be_visible()
    assert "Zoë Ng" not in demo.door.gallery
    drop_next_response(page, "POST", "enrolment/confirmation")
    click_button(page, "Save finger")
    expect(page.get_by_text("left middle is enrolled")).to_be_visible()
    assert next(demo.door.gallery.log.events(person="Zoë Ng")).actor == "login:reception"
    click_button(page, "Card and dates")
    expect(page.locator("#person-name")).to_have_text("Zoë Ng")


@pytest.mark.parametrize(
    "close_dialog",
    [lambda page: page.keyboard.press("Escape"), lambda page: page.goto("about:blank")],
    ids=["escape", "navigation"],
)
def test_enrollment_is_canceled_on_close(demo, open_page, close_dialog):
    page = open_page()
    start_enrollment(page, "Bob")
    close_dialog(page)
    wait_until(lambda: not demo.door.enrollment.is_active)
    assert demo.door.enrollment.state == "cancelled"


def test_enrollment_expires_if_cancellation_is_dropped(demo, open_page, monkeypatch):
    page = open_page()  # the Door page keeps polling with the same token, as a duplicated tab does
    start_enrollment(page, "Bob")
    drop_requests(page, "DELETE", "enrolment")
    click_button(page, "Cancel")
    monkeypatch.setattr(guided_enrollment, "HEARTBEAT_TIMEOUT_S", 2)
    for _ in range(3):
        demo.camera.present_finger(Finger(7))
    wait_in_page(page, lambda: not demo.door.enrollment.is_active)
    assert_nothing_stored_and_access_granted(demo)


def test_enrollment_is_canceled_if_start_response_is_lost(demo, open_page):
    page = open_page()
    drop_next_response(page, "POST", "enrolment")
    fill_enrollment_form(page, "Bob")
    click_button(page, "Start at the sensor")
    expect(page.locator("#enrollment-form [role=alert]")).to_contain_text("not responding")
    wait_in_page(page, lambda: demo.door.enrollment.state == "cancelled")
    assert_nothing_stored_and_access_granted(demo)


def test_second_login_cancels_enrollment_and_stale_dialog_cancels_no_other(demo, open_page):
    first_page = open_page("People", role="enroller")
    start_enrollment(first_page, "Bob")
    second_page = open_page("People")
    click_button(second_page, "Cancel enrollment")
    expect(first_page.get_by_text("Nothing was saved")).to_be_visible()
    click_button(first_page, "Start at the sensor")
    expect(first_page.get_by_text("0 of 3 placements")).to_be_visible()
    drop_requests(first_page, "GET", "live")
    expect(first_page.locator("#enrollment-preview")).to_contain_text("No connection")
    demo.door.enrollment.cancel()
    start_enrollment(second_page, "Bob")
    with first_page.expect_response(lambda response: response.request.method == "DELETE"):
        first_page.keyboard.press("Escape")
    assert demo.door.enrollment.is_active


def test_enrollment_asks_about_similar_name(demo, open_page):
    page = open_page("People")
    fill_enrollment_form(page, "ada ")
    click_button(page, "Start at the sensor")
    expect(page.get_by_role("alertdialog")).to_contain_text("Is this the same person?")
    click_button(page, "Same person")
    expect(page.get_by_role("alertdialog")).to_contain_text("replaces their right index")
    page.keyboard.press("Escape")
    assert demo.door.enrollment is None
    page.locator("#enrollment-form .primary:not([aria-disabled])").press("Enter")
    click_button(page, "Different person")
    expect(page.get_by_text("0 of 3 placements")).to_be_visible()
    assert demo.door.enrollment.name == "ada"


def test_enrollment_does_not_restore_removed_person(demo, open_page):
    page = open_page("People")
    open_person_dialog(page, "Ada")
    click_button(page, "Add a finger")
    demo.recognizer.remove("Ada")
    click_button(page, "Start at the sensor")
    expect(page.locator("#enrollment-form [role=alert]")).to_contain_text("not enrolled")
    assert demo.door.enrollment is None


def test_upload_is_stored_only_if_dialog_stays_open(demo, open_page, image_paths):
    page = open_page("People")
    held_responses = []
    page.route("**/api/enrolment/images?*", lambda route: held_responses.append(route.fetch()), times=1)
    upload_images(page, "Bob", image_paths)
    wait_in_page(page, lambda: held_responses)
    with page.expect_response(lambda response: response.request.method == "DELETE") as cancellation:
        page.keyboard.press("Escape")
    assert cancellation.value.json()["state"] == "cancelled"
    upload_images(page, "Ada Byron", image_paths)
    expect(page.get_by_text("right index is enrolled")).to_be_visible()
    assert [person.name for person in demo.door.gallery] == ["Ada", "Ada Byron", "Alan", "Grace"]
