import shutil
import threading
import time
from contextlib import ExitStack, closing

import httpx
import pytest
from helpers import render_frame
from playwright.sync_api import expect, sync_playwright

from fvedge.runtime.gallery import changes
from fvedge.service.config import ConsoleConfig
from fvedge.service.console import LoginStore, Role, open_console
from fvedge.service.demo import Demo

LOGIN_NAMES_BY_ROLE = {"administrator": "admin", "enroller": "reception", "viewer": "auditor"}


@pytest.fixture(scope="session")
def password():
    return "correct horse battery"


@pytest.fixture(scope="session")
def _logins_file(tmp_path_factory, password):
    directory = tmp_path_factory.mktemp("logins")
    for role, login_name in LOGIN_NAMES_BY_ROLE.items():
        LoginStore(directory).set_password(login_name, password, Role(role))
    return directory / "logins.json"


@pytest.fixture
def demo(tmp_path, _logins_file):
    """A running service with one login per role, and with Ada, Grace and Alan enrolled (cards 1001 to 1003)."""
    with closing(Demo(tmp_path / "home")) as demo:
        shutil.copy(_logins_file, demo.home)
        thread = threading.Thread(target=demo.door.run, daemon=True)
        thread.start()
        demo.door.wait_for_observation(30)
        yield demo
        demo.door.stop()
        thread.join()


@pytest.fixture
def start_console(demo):
    """A function that starts a console for `demo` on a free port."""
    with ExitStack() as stack:

        def start_console(*, is_demo=True, camera=None, **settings):
            config = ConsoleConfig(**settings).model_copy(update={"port": 0})
            context = open_console(demo.door, demo.home, config, camera=camera, demo=demo if is_demo else None)
            return stack.enter_context(context)

        yield start_console


@pytest.fixture
def console(start_console):
    return start_console()


@pytest.fixture
def create_token(console):
    """A function that creates a session for the login with a role."""

    def create_token(role):
        login_name = LOGIN_NAMES_BY_ROLE[role]
        return console.sessions.create_session(login_name, console.sessions.logins.get_credential(login_name)).token

    return create_token


@pytest.fixture
def anonymous_client(console):
    with httpx.Client(base_url=f"{console.url}api/", timeout=60, verify=False) as client:
        yield client


@pytest.fixture
def create_client(console, create_token):
    """A function that creates an API client for the login with a role."""
    with ExitStack() as stack:

        def create_client(role):
            headers = {"Authorization": f"Bearer {create_token(role)}"}
            client = httpx.Client(base_url=f"{console.url}api/", headers=headers, timeout=60, verify=False)
            return stack.enter_context(client)

        yield create_client


@pytest.fixture
def client(create_client):
    """An API client that is signed in as admin."""
    return create_client("administrator")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, console, create_token):
    """A function that opens a page. A script error, a CSP violation or an external request fails the test."""
    contexts, errors = [], []

    def check_log_message(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    def check_request(request):
        if not request.url.removeprefix("blob:").startswith(console.url):
            errors.append(request)

    def open_page(name="Door", *, is_signed_in=True, role="administrator", **options):
        contexts.append(context := browser.new_context(locale="en-GB", reduced_motion="reduce", **options))
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", check_log_message)
        page.on("request", check_request)
        page.goto(f"{console.url}#token={create_token(role)}" if is_signed_in else console.url)
        if is_signed_in:
            page.get_by_role("navigation").get_by_role("link", name=name).click()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture
def door_time_zone():
    """Set this process's time zone to Central European Time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def add_people(demo):
    """A function that stores one shared template under each name, bypassing the enrollment checks for speed."""

    def add_people(names):
        template = demo.recognizer.extract(render_frame(77))
        store = demo.recognizer.gallery.store
        with store.write_transaction():
            for name in names:
                changes.add_finger(store, changes.create_person(name), "left index", [], [template.pack()])

    return add_people
