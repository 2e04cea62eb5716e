"""The permissions of each role, and the actor of each change."""

from fvedge.service.console import LoginStore, Role

VIEWER_WRITES = {"POST session", "DELETE session", "PUT password"}
ADMINISTRATOR_ROUTES = {
    "DELETE person",
    "DELETE finger",
    "GET groups",
    "PUT group",
    "DELETE group",
    "POST people/import",
}


def list_routes(client):
    paths = client.get("openapi.json").json()["paths"]
    return {f"{method.upper()} {path.removeprefix('/api/')}" for path, methods in paths.items() for method in methods}


def find_forbidden_routes(client):
    return {
        route for route in list_routes(client) - {"DELETE session"} if client.request(*route.split()).status_code == 403
    }


def test_viewer_changes_nothing(create_client):
    viewer = create_client("viewer")
    writes = {route for route in list_routes(viewer) if not route.startswith("GET")}
    assert find_forbidden_routes(viewer) == writes - VIEWER_WRITES | {"GET groups"}


def test_viewer_gets_no_preview(create_client):
    assert create_client("viewer").get("live").json()["picture"] is None
    assert create_client("enroller").get("live").json()["picture"]


def test_enroller_cannot_remove_suspend_or_replace(create_client):
    enroller = create_client("enroller")
    assert find_forbidden_routes(enroller) == ADMINISTRATOR_ROUTES
    responses = [enroller.patch("person?name=Ada", json={"suspended": value}) for value in (True, False)]
    responses.append(enroller.post("enrolment", json={"name": "Ada", "finger": "right index", "replace": True}))
    responses.append(enroller.post("fingers", json={"name": "Ada", "replace": True, "images": [""]}))
    responses.append(enroller.patch("person?name=Ada", json={"groups": []}))
    responses.append(enroller.post("people", json={"name": "Bob", "groups": ["Vault"]}))
    assert [response.status_code for response in responses] == [403] * 6


def test_role_change_applies_to_open_session(demo, client):
    LoginStore(demo.home).set_role("admin", Role.VIEWER)
    assert "requires the role administrator" in client.delete("person?name=Ada").json()["detail"]
    assert client.get("session").json()["role"] == "viewer"


def test_password_change_keeps_role(demo, create_client, password):
    create_client("viewer").put(
        "password", json={"password": password, "new_password": "a long password"}
    ).raise_for_status()
    assert LoginStore(demo.home).get_credential("auditor").role is Role.VIEWER


def test_changes_name_actor_and_values(client, create_client):
    enroller = create_client("enroller")
    person_id = enroller.post("people", json={"name": "Bob"}).json()["id"]
    enroller.patch(f"person?id={person_id}", json={"name": "Robert"}).raise_for_status()
    client.patch(f"person?id={person_id}", json={"valid_until": "2031-01-01"}).raise_for_status()
    events = client.get(f"events?person_id={person_id}").json()["events"]
    assert [(event["actor"], event["old_value"], event["new_value"]) for event in events] == [
        ("login:admin", None, "2031-01-01"),
        ("login:reception", "Bob", "Robert"),
        ("login:reception", None, None),
    ]
    assert client.get("events?actor=Reception").json()["events"] == events[1:]
