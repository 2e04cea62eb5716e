"""The HTTP API against a running service."""

import base64
import csv
import io
import re
import time
from datetime import datetime

import cv2
import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, render_enrollment_frames, render_frame, wait_until
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fvedge.runtime import Event
from fvedge.service.card_formats import CARD_FORMATS
from fvedge.service.console import enrollment_registry
from fvedge.service.console.routes import events
from fvedge.simulator import Finger

DOCS_PATH = REPOSITORY_ROOT / "docs/console.md"


def encode_png(frame):
    return base64.b64encode(cv2.imencode(".png", frame)[1]).decode()


def present_finger(client, name):
    """Present a synthetic finger, and return the most recent decision."""
    client.post("demo/present", json={"name": name}).raise_for_status()
    return client.get("live").json()["decision"]


def test_live_state_is_idle_without_finger(client):
    state = client.get("live?wait=true").json()
    assert (state["prompt_text"], state["picture"]["outline"], state["decision"]) == ("Place your finger", [], None)


def test_live_state_has_finger_outline(demo, client):
    demo.camera.present_finger(Finger(5), duration_s=30)
    preview = wait_until(lambda: (preview := client.get("live?wait=true").json()["picture"])["outline"] and preview)
    image = cv2.imdecode(np.frombuffer(base64.b64decode(preview["jpeg"]), np.uint8), cv2.IMREAD_GRAYSCALE)
    assert abs(np.array(preview["outline"]) - demo.door.latest_observation.outline.to_polygon(image.shape)).max() < 5


def test_guided_enrollment_suspends_identification_until_done(client):
    assert client.get("enrolment").status_code == 404
    assert client.post("enrolment", json={"name": " Zoë ", "finger": "left ring"}).json()["name"] == "Zoë"
    assert [present_finger(client, "Zoë") for _ in range(3)] == [None] * 3
    assert client.get("enrolment").json()["state"] == "done"
    assert present_finger(client, "Zoë")["person"] == "Zoë"
    assert present_finger(client, None)["event"] == "denied"


def test_guided_enrollment_rejects_concurrent_start(client):
    assert client.post("enrolment", json={"name": "Zoë"}).status_code == 201
    response = client.post("enrolment", json={"name": "Bob"})
    assert response.status_code == 409
    assert "enroll" in response.json()["detail"]


def test_guided_enrollment_with_lease_belongs_to_its_client(demo, client, create_client):
    body = {"name": "Bob", "lease": "first-lease"}
    enrollment_id = client.post("enrolment", json=body).json()["id"]
    assert client.post("enrolment", json=body).json()["id"] == enrollment_id
    assert client.post("enrolment/confirmation", json={"lease": "first-lease"}).status_code == 409
    other_client = create_client("enroller")
    assert other_client.post("enrolment/confirmation", json={"lease": "first-lease"}).status_code == 404
    for query in ("lease=first-lease", "id=0"):
        assert other_client.delete(f"enrolment?{query}").status_code == 404
    assert other_client.delete(f"enrolment?id={enrollment_id}").json()["state"] == "cancelled"


def test_enrollment_with_lease_rejects_existing_name(client):
    assert client.post("enrolment", json={"name": "Ada", "lease": "first-lease"}).status_code == 409


def test_upload_expires_without_confirmation(demo, client, monkeypatch):
    monkeypatch.setattr(enrollment_registry, "UPLOAD_LIFETIME_S", 0)
    client.post("enrolment/images", json={"name": "Bob", "lease": "first-lease", "images": [""]}).raise_for_status()
    wait_until(lambda: client.get("enrolment?lease=first-lease").json()["state"] == "cancelled")
    assert client.post("enrolment/confirmation", json={"lease": "first-lease"}).status_code == 409


def test_namesakes_are_addressed_by_id(client):
    original = client.get("person?name=Ada").json()
    assert client.post("people", json={"name": "Ada"}).status_code == 409
    namesake = client.post("people", json={"name": "Ada", "allow_similar_name": True}).json()
    assert client.delete("person?name=Ada").status_code == 409
    assert [client.delete(f"person?id={namesake['id']}").status_code for _ in range(2)] == [204] * 2
    assert client.get("person?name=Ada").json() == original


def test_remove_finger_by_id_is_idempotent(client):
    person = client.get("person?name=Ada").json()
    query = {"id": person["id"], "finger_id": person["fingers"][0]["id"]}
    assert [client.delete("finger", params=query).status_code for _ in range(2)] == [204] * 2
    assert client.get("person?name=Ada").json()["fingers"] == []


def test_stale_revision_does_not_lift_later_suspension(client):
    revision = client.patch("person?name=Ada", json={"suspended": True}).json()["revision"]
    for is_suspended in (False, True):
        client.patch("person?name=Ada", json={"suspended": is_suspended}).raise_for_status()
    assert client.patch("person?name=Ada", json={"suspended": False, "revision": revision}).status_code == 409


def test_card_is_rejected_if_an_output_cannot_send_it(demo, client, monkeypatch):
    monkeypatch.setattr(demo.door, "check_card", CARD_FORMATS["H10301"].check_card)
    assert "65535" in client.patch("person?name=Ada", json={"card": "65536"}).json()["detail"]
    assert client.post("people", json={"name": "Bob", "card": "65536"}).status_code == 400
    assert demo.door.gallery.person("Ada").card == 1001


def test_update_person_applies_to_next_attempt(client):
    assert client.patch("person?name=Ada", json={"suspended": True}).json()["refusal"] == "suspended"
    decision = present_finger(client, "Ada")
    assert (decision["reason"], decision["person"]) == ("suspended", "Ada")
    person = client.patch("person?name=Ada", json={"suspended": False, "valid_until": "2020-01-01"}).json()
    assert (person["refusal"], person["card"]) == ("expired", "1001")
    assert client.patch("person?name=Ada", json={"valid_until": None, "card": None}).json()["card"] is None
    assert present_finger(client, "Ada")["event"] == "granted"


def test_remove_person_applies_to_next_attempt(client):
    assert client.delete("person?name=Ada").status_code == 204
    assert present_finger(client, "Ada")["reason"] == "unknown"
    assert client.get("person?name=Ada").status_code == 404


def test_update_person_rejects_invalid_change(client):
    original = client.get("person?name=Ada").json()
    cases = [
        ({"suspend": True}, 422),
        ({"suspended": "no"}, 422),
        ({"suspended": None}, 422),
        ({"card": "-1"}, 422),
        ({"valid_until": "soon"}, 422),
        ({"valid_from": "0027-01-01"}, 422),
        ({"valid_from": "86400"}, 422),
        ({"valid_from": 0}, 422),
        ({"name": " "}, 400),
        ({"name": "grace"}, 409),
        ({"card": "5", "revision": original["revision"] + 1}, 409),
        ({"card": "9" * 19}, 400),
        ({"valid_from": "2030-01-02", "valid_until": "2030-01-01"}, 400),
        ({"card": "1002"}, 409),
    ]
    assert [(body, client.patch("person?name=Ada", json=body).status_code) for body, _ in cases] == cases
    assert client.get("person?name=Ada").json() == original


def test_remove_rejects_invalid_finger_parameter(client):
    original = client.get("person?name=Ada").json()
    urls = ["finger?name=Ada", "finger?name=Ada&finger=", "finger?name=Ada&finger=nose", "person?name=Ada&finger=nose"]
    assert all(client.delete(url).is_client_error for url in urls)
    assert client.get("person?name=Ada").json() == original


def test_update_person_preserves_63_bit_card_number(client):
    assert client.patch("person?name=Ada", json={"card": str(2**63 - 1)}).json()["card"] == str(2**63 - 1)


def test_list_people_paginates_and_searches(client, add_people):
    add_people(f"Person {index:04}" for index in range(4000))

    def query_names(**parameters):
        page = client.get("people", params=parameters).json()
        return page["total"], [person["name"] for person in page["people"]]

    assert query_names(limit=2, offset=2) == (4003, ["Grace", "Person 0000"])
    assert query_names(search="SON 399", limit=1) == (14, ["Person 0399"])
    assert query_names(search="1001") == (2, ["Ada", "Person 1001"])
    assert query_names(name="Person 0001") == (1, ["Person 0001"])
    assert query_names(name="Person") == (0, [])
    client.delete("person?name=Grace")
    add_people(["Bea"])
    assert query_names(limit=2, offset=2) == (4003, ["Bea", "Person 0000"])


def test_routes_accept_names_with_url_characters(client, add_people):
    names = ["..", "a/b", "50% + &x=#?", "山田 太郎"]
    add_people(names)
    for name in names:
        assert client.get("person", params={"name": name}).json()["name"] == name
        assert client.delete("finger", params={"name": name, "finger": "left index"}).status_code == 204
        page = client.get("events", params={"person": name}).json()
        assert [event["person"] for event in page["events"]] == [name] * 2


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.text(), st.binary(max_size=40))
def test_arbitrary_input_causes_no_server_error(client, text, body):
    queries = [("people", "search"), ("people", "name"), ("person", "name"), ("events", "person"), ("events", "before")]
    responses = [client.get(path, params={key: text}) for path, key in queries]
    for content in (body, b'{"name": "\\ud800", "\\ud800": 1}', b'{"name": "\\ud800"}'):
        responses.append(client.post("enrolment", content=content, headers={"Content-Type": "application/json"}))
    for response in responses:
        assert response.is_success or (response.is_client_error and response.json()["detail"])


def test_enroll_from_images_adds_finger(demo, client):
    images = [encode_png(frame) for frame in render_enrollment_frames(9)]
    response = client.post("fingers", json={"name": "Bob", "finger": "left index", "images": images})
    assert [finger["label"] for finger in response.json()["fingers"]] == ["left index"]
    assert demo.recognizer.identify(render_frame(9, 3)).person == "Bob"


def test_enroll_from_images_rejects_invalid_upload(demo, client):
    text_file = base64.b64encode(b"plain text").decode()
    cases = [
        ([text_file], 400, "Image 1 "),
        ([encode_png(np.zeros((4097, 4096), np.uint8))], 400, "4096"),
        ([text_file] * 11, 422, "at most 10"),
        (["a"], 422, "Base64"),
    ]
    for images, expected_status, expected_text in cases:
        response = client.post("fingers", json={"name": "Bob", "images": images})
        assert response.status_code == expected_status
        assert expected_text in response.json()["detail"]
    assert "Bob" not in demo.door.gallery


def test_enroll_from_images_rejects_frame_without_finger(demo, client):
    response = client.post("fingers", json={"name": "Bob", "images": [encode_png(render_frame(None))]})
    assert response.status_code == 400
    assert "Bob" not in demo.door.gallery


@pytest.fixture
def event_details(demo):
    """Log 1,200 events, three per timestamp and every hundredth a denial. Return their details, newest first."""
    log = demo.door.gallery.log
    start_time = time.time() - 5000
    with log.access_events.database.transaction(write=True):
        for index in range(1200):
            event_type = "granted" if index % 100 else "denied"
            log.record(Event(event_type, "=Eve", detail=f"n{index}", time=start_time + index // 3))
    return [f"n{index}" for index in reversed(range(1200))]


@pytest.mark.parametrize(
    ("event_types", "expected_slice"), [([], slice(None)), (["denied", "other"], slice(99, None, 100))]
)
def test_list_events_returns_each_event_once(client, event_details, monkeypatch, event_types, expected_slice):
    monkeypatch.setattr(events, "MAX_SCANNED_EVENTS", 250)
    query = {"person": "=Eve", "limit": 100, "event": event_types}
    details = []
    while query.get("before", True):
        page = client.get("events", params=query).json()
        details += [event["detail"] for event in page["events"]]
        query["before"] = page["next"]
    assert details == event_details[expected_slice]


def test_export_events_is_complete_and_escapes_formulas(client, event_details):
    text = client.get("events.csv", params={"person": "=Eve"}).content.decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["detail"] for row in rows] == event_details
    assert {row["person"] for row in rows} == {"'=Eve"}


def test_export_events_filters_by_type(client, event_details):
    assert len(client.get("events.csv?event=denied").text.splitlines()) == 1 + 12


def test_events_filter_by_local_day_across_daylight_saving_change(door_time_zone, demo, client):
    for text in ("24T23:59+02:00", "25T00:00+02:00", "25T23:59+01:00", "26T00:00+01:00"):
        demo.door.gallery.log.record(Event("granted", time=datetime.fromisoformat(f"2026-10-{text}").timestamp()))
    query = {"first_day": "2026-10-25", "last_day": "2026-10-25", "event": "granted"}
    local_times = [event["local_time"] for event in client.get("events", params=query).json()["events"]]
    assert local_times == ["2026-10-25T23:59:00+01:00", "2026-10-25T00:00:00+02:00"]
    rows = csv.DictReader(client.get("events.csv", params=query).content.decode("utf-8-sig").splitlines())
    assert [row["local_time"] for row in rows] == ["2026-10-25 23:59:00", "2026-10-25 00:00:00"]


def test_events_filter_by_person_ignores_case_and_accents(demo, client):
    def list_event_types():
        return [event["event"] for event in client.get("events?person=jose o'neil").json()["events"]]

    demo.door.gallery.add_person("José O\u2019Neil")
    assert list_event_types() == ["added"]
    demo.door.gallery.remove("José O\u2019Neil")
    assert list_event_types() == ["removed", "added"]


def test_events_mark_undelivered_grant_across_pages(demo, client):
    for timestamp, event_type, detail in (
        (10, "granted", None),
        (12, "granted", None),
        (13, "undelivered", "relay: x"),
    ):
        demo.door.gallery.log.record(Event(event_type, "Ada", reason="match", detail=detail, time=1e9 + timestamp))
    for before, expected_reasons in ((20, ["undelivered", "match"]), (13, ["undelivered", "match"]), (12, ["match"])):
        page = client.get("events", params={"event": "granted", "before": 1e9 + before}).json()
        assert [event["reason"] for event in page["events"]] == expected_reasons


def test_health_reports_problem_details_only_with_token(demo, client, anonymous_client, monkeypatch):
    monkeypatch.setattr(type(demo.camera), "fault", "The camera is unplugged; plug it in.")
    response = anonymous_client.get("health")
    assert (response.status_code, response.json()) == (503, {"ok": False})
    assert client.get("health").json()["problems"] == ["The camera is unplugged; plug it in."]


def test_docs_list_every_route(anonymous_client):
    paths = anonymous_client.get("openapi.json").json()["paths"]
    documented = set(re.findall(r"^\| `([A-Z]+) (/api/[\w./]+)", DOCS_PATH.read_text(), re.MULTILINE))
    assert documented == {(method.upper(), path) for path, methods in paths.items() for method in methods}


def test_docs_example_runs(demo, console, password):
    example = re.search(r"```python\n(.*?)```", DOCS_PATH.read_text(), re.DOTALL)[1]
    exec(example.replace("http://127.0.0.1:8470/", console.url), {"password": password})
    assert demo.door.gallery.person("Ada").card == 4711
