"""The published names of the HTTP API and the logins file, against fixtures from release fb9814c."""

import json
import shutil
from pathlib import Path

from fvedge.service.console import LoginStore, Role

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


def extract_published_names(spec):
    """Reduce an OpenAPI spec to the names that generated clients depend on."""

    def get_schema_name(message):
        schema = message.get("content", {}).get("application/json", {}).get("schema", {})
        return schema.get("$ref", "").removeprefix("#/components/schemas/")

    operations = {
        f"{method.upper()} {path}": {
            "operation_id": operation["operationId"],
            "tags": operation["tags"],
            "parameters": [parameter["name"] for parameter in operation.get("parameters", [])],
            "request": get_schema_name(operation.get("requestBody", {})),
            "responses": {
                status: get_schema_name(response)
                for status, response in operation["responses"].items()
                if status < "500"
            },
        }
        for path, methods in spec["paths"].items()
        for method, operation in methods.items()
    }
    schemas = {
        name: {
            "title": schema["title"],
            "members": schema.get("enum") or list(schema["properties"]),
            "required": schema.get("required", []),
        }
        for name, schema in spec["components"]["schemas"].items()
    }
    return {"operations": operations, "schemas": schemas}


def load_published_names():
    return json.loads((FIXTURE_DIRECTORY / "api_names.json").read_text())


def test_openapi_spec_keeps_published_names(anonymous_client):
    current, released = extract_published_names(anonymous_client.get("openapi.json").json()), load_published_names()
    for route, operation in released["operations"].items():
        assert set(operation["parameters"]) <= set(current["operations"][route]["parameters"])
        assert current["operations"][route] | {"parameters": operation["parameters"]} == operation
    request_names = {operation["request"] for operation in released["operations"].values()}
    for name, schema in released["schemas"].items():
        assert set(schema["members"]) <= set(current["schemas"][name]["members"])
        required, current_required = set(schema["required"]), set(current["schemas"][name]["required"])
        assert current_required <= required if name in request_names else required <= current_required


def test_responses_keep_published_keys(client):
    enrollment = client.post("enrolment", json={"name": "Bob"}).json()
    live_state = client.get("live").json()
    person = client.get("person?name=Ada").json()
    event_page = client.get("events").json()
    responses = {
        "Enrolment": enrollment,
        "Events": event_page,
        "Finger": person["fingers"][0],
        "Health": client.get("health").json(),
        "Identity": client.get("session").json(),
        "Live": live_state,
        "LoggedEvent": event_page["events"][0],
        "People": client.get("people").json(),
        "Person": person,
        "Picture": live_state["picture"],
    }
    schemas = load_published_names()["schemas"]
    for schema_name, response in responses.items():
        assert set(schemas[schema_name]["members"]) <= set(response)


def test_logins_file_format_1_has_administrators(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "logins.json", tmp_path)
    logins = LoginStore(tmp_path)
    assert logins.list_roles() == {"admin": Role.ADMINISTRATOR}
    logins.reset_password("maria", Role.VIEWER)
    assert logins.verify_password("admin", "correct horse battery").role is Role.ADMINISTRATOR
