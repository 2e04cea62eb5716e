import time
from types import SimpleNamespace

from playwright.sync_api import expect

from fvedge.service.sync import DoorStatus, SyncStatus


def test_health_page_lists_doors_of_site(demo, open_page, client):
    assert client.get("health").json()["sync"] is None
    doors = [
        DoorStatus("1", "<b>back</b>", time.time() - 3600, is_online=False, lag=3, is_diverged=False),
        DoorStatus("2", "front", time.time(), is_online=True, lag=0, is_diverged=False),
    ]
    demo.door._sync = SimpleNamespace(get_status=lambda: SyncStatus(is_connected=True, doors=doors))
    page = open_page("Health")
    expect(page.locator("#site-doors strong")).to_have_text(["<b>back</b>", "front"])
    expect(page.locator("#site-doors .pill")).to_have_text(["Offline", "Up to date"])
    expect(page.locator("#site-doors")).to_contain_text("3 changes behind")
    expect(page.locator("#health-issues")).to_contain_text("No recent contact with <b>back</b>")
