"""Actions on the console's pages, for browser tests."""

from helpers import wait_until
from playwright.sync_api import expect


def click_button(page, name):
    """Click a button of the topmost dialog, or of the page if no dialog is open."""
    dialogs = page.locator("dialog[open]")
    (dialogs.last if dialogs.count() else page).get_by_role("button", name=name, exact=True).click()


def navigate_to(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def fill_enrollment_form(page, name):
    click_button(page, "Enroll a person")
    page.get_by_label("Full name").fill(name)


def open_person_dialog(page, name):
    page.get_by_role("button", name=name).click()
    expect(page.locator("#person-dialog")).to_be_visible()


def double_tap(page, name):
    """Tap twice at the position of a button, so that the second tap hits whatever has replaced it."""
    box = page.locator("dialog[open]").last.get_by_role("button", name=name, exact=True).bounding_box()
    page.mouse.dblclick(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=100)


def drop_requests(page, method, path):
    """Fail matching requests before they reach the server."""
    page.route(f"**/api/{path}?*", lambda route: route.abort() if route.request.method == method else route.fallback())


def drop_next_response(page, method, path):
    """Let the next matching request reach the server, and fail its response."""
    dropped_requests = []

    def handle_route(route):
        if dropped_requests or route.request.method != method:
            return route.fallback()
        dropped_requests.append(route.request)
        route.fetch()
        return route.abort()

    page.route(f"**/api/{path}?*", handle_route)


def wait_in_page(page, predicate):
    """Like `wait_until`, and run the page's route handlers meanwhile."""
    wait_until(lambda: page.wait_for_timeout(20) or predicate())
