"""Authentication, request validation and TLS."""

import socket
import ssl
import stat
from contextlib import closing, suppress
from http.client import HTTPConnection

import httpx
import pytest

from fvedge.runtime.errors import ConfigurationError
from fvedge.service.config import ConsoleConfig, is_loopback
from fvedge.service.console import LoginStore, auth, ensure_certificate, server, start
from fvedge.service.console.address import open_tcp_listener


def sign_in(client, password, name="admin"):
    return client.post("session", json={"name": name, "password": password})


def build_auth_headers(response):
    return {"Authorization": f"Bearer {response.json()['token']}"}


def test_routes_require_token_except_sign_in_and_health(anonymous_client):
    paths = anonymous_client.get("openapi.json").json()["paths"]
    operations = {
        (method, path.removeprefix("/api/")): operation
        for path, methods in paths.items()
        for method, operation in methods.items()
    }
    for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": "Bearer wrong"}):
        public = {route for route in operations if anonymous_client.request(*route, headers=headers).status_code != 401}
        assert public == {("post", "session"), ("get", "health")}
    assert public == {route for route, operation in operations.items() if "security" not in operation}
    assert anonymous_client.get("health").json() == {"ok": True}


def test_sign_in_has_no_default_password(demo, anonymous_client):
    (demo.home / "logins.json").unlink()
    assert [sign_in(anonymous_client, password).status_code for password in ("", "admin", "fvedge")] == [401] * 3


def test_sign_in_normalizes_name_and_is_logged(demo, anonymous_client, password):
    headers = build_auth_headers(sign_in(anonymous_client, password, "Admin "))
    assert anonymous_client.get("session", headers=headers).json()["name"] == "admin"
    assert next(demo.door.gallery.log.events()).detail == "admin from 127.0.0.1"


def test_sign_out_revokes_token(client):
    assert client.delete("session").status_code == 204
    assert client.get("people").status_code == 401


def test_token_expires(anonymous_client, password, monkeypatch):
    monkeypatch.setattr(auth, "SESSION_LIFETIME_S", 0)
    headers = build_auth_headers(sign_in(anonymous_client, password))
    response = anonymous_client.get("people", headers=headers)
    assert response.status_code == 401
    assert "expired" in response.json()["detail"]


@pytest.mark.parametrize("change_login", [LoginStore.reset_password, LoginStore.remove_login])
def test_login_change_revokes_token(demo, client, change_login):
    assert client.get("people").is_success
    change_login(LoginStore(demo.home), "admin")
    assert client.get("people").status_code == 401


def test_change_password_validates_both_passwords(client, password):
    assert client.put("password", json={"password": "wrong", "new_password": "a long password"}).status_code == 403
    assert "12 characters" in client.put("password", json={"password": password, "new_password": "short"}).text


def test_change_password_replaces_token_and_stored_hash(demo, client, password):
    new_password = "ein längeres Kennwort"
    response = client.put("password", json={"password": password, "new_password": new_password})
    assert client.get("people").status_code == 401
    assert client.get("people", headers=build_auth_headers(response)).is_success
    assert sign_in(client, new_password.replace("ä", "a\u0308")).is_success
    logins_file = demo.home / "logins.json"
    assert "Kennwort" not in logins_file.read_text()
    assert stat.S_IMODE(logins_file.stat().st_mode) == 0o600


def test_sign_in_is_rate_limited_after_five_failures(demo, anonymous_client, password, monkeypatch):
    assert [sign_in(anonymous_client, "wrong").status_code for _ in range(6)] == [401] * 5 + [429]
    assert sign_in(anonymous_client, password).status_code == 429
    assert [event.event for event in demo.door.gallery.log.events()].count("sign_in_refused") == 1
    monkeypatch.setattr(auth, "FAILURE_WINDOW_S", 0)
    assert sign_in(anonymous_client, password).is_success


def test_corrupt_logins_file_rejects_tokens_and_sign_in(demo, client, anonymous_client, password):
    (demo.home / "logins.json").write_text("{")
    assert client.get("people").status_code == 401
    response = sign_in(anonymous_client, password)
    assert response.status_code == 503
    assert "corrupt" in response.json()["detail"]


def test_middleware_rejects_unknown_host(client):
    port = client.base_url.port
    for host in ("other.example", f"localhost.other.example:{port}", f"localhost:{port}@other.example", ""):
        assert client.get("people", headers={"Host": host}).status_code == 421
    assert client.get("people", headers={"Host": f"LOCALHOST:{port}"}).is_success


def test_middleware_rejects_cross_origin_request(client, console):
    for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
        response = client.delete("person?name=Ada", headers={"Origin": origin})
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    assert client.get("person?name=Ada", headers={"Origin": console.url.rstrip("/")}).is_success


def test_middleware_adds_security_headers(client, console):
    for path in (console.url, "live", "events.csv", "missing"):
        headers = client.get(path).headers
        assert headers["cache-control"] == "no-store"
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "frame-ancestors" in headers["content-security-policy"]


def test_app_serves_no_api_browser_or_source_file(client, console):
    assert {client.get(f"{console.url}{path}").status_code for path in ("docs", "redoc", "%2e%2e/app.py")} == {404}


def test_demo_route_is_absent_in_production(start_console):
    console = start_console(is_demo=False)
    token = console.sessions.create_session("admin", console.sessions.logins.get_credential("admin")).token
    response = httpx.post(
        f"{console.url}api/demo/present", json={"name": "Ada"}, headers={"Authorization": f"Bearer {token}"}
    )
    assert response.status_code in (404, 405)


@pytest.mark.parametrize(
    ("path", "header", "expected_status"),
    [
        ("/api/fingers", ("Content-Length", 16 * 2**20 + 1), 413),
        ("/api/session", ("Content-Length", 16 * 2**10 + 1), 413),
        ("/api/fingers", ("Transfer-Encoding", "chunked"), 411),
    ],
)
def test_middleware_rejects_body_size_from_headers(client, path, header, expected_status):
    with closing(HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)) as connection:
        connection.putrequest("POST", path)
        connection.putheader("Authorization", client.headers["Authorization"])
        connection.putheader(*header)
        connection.endheaders()
        assert connection.getresponse().status == expected_status


INCOMPLETE_REQUESTS = [
    b"",
    b"GET /api/health HTTP/1.1\r\nHost: 127.0.0.1\r\n",
    b"POST /api/session HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9\r\n\r\n{",
]


def test_server_evicts_stalled_connections_at_limit(anonymous_client, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", 600)
    for request in INCOMPLETE_REQUESTS:
        with socket.create_connection(("127.0.0.1", anonymous_client.base_url.port), 30) as connection:
            connection.sendall(request)
            assert anonymous_client.get("health", headers={"Connection": "close"}).is_success
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_server_closes_stalled_connections_after_timeout(anonymous_client, monkeypatch):
    monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", 0.2)
    for request in INCOMPLETE_REQUESTS:
        with socket.create_connection(("127.0.0.1", anonymous_client.base_url.port), 30) as connection:
            connection.sendall(request)
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_console_defaults_to_loopback():
    assert is_loopback(ConsoleConfig().host)


def test_console_requires_tls_on_other_addresses(demo, start_console, monkeypatch):
    # Bind to loopback regardless of the setting, so that the test opens no network port.
    monkeypatch.setattr(start, "open_tcp_listener", lambda _host, port: open_tcp_listener("127.0.0.1", port))
    url = httpx.URL(start_console(host="0.0.0.0", names=["Door.Example"]).url)
    assert (url.scheme, url.host) == ("https", "door.example")
    ssl_context = ssl.create_default_context(cafile=demo.home / "console.pem")
    with httpx.Client(verify=ssl_context, timeout=60) as client:
        assert client.get(f"https://127.0.0.1:{url.port}/api/health", headers={"Host": "door.example"}).is_success
        with pytest.raises(httpx.TransportError):
            client.get(f"http://127.0.0.1:{url.port}/api/health")
    assert stat.S_IMODE((demo.home / "console.pem").stat().st_mode) == 0o600


def test_console_uses_configured_certificate(start_console, tmp_path):
    certificate = ensure_certificate(tmp_path, ["127.0.0.1"])
    url = start_console(certificate=certificate).url
    assert httpx.get(f"{url}api/health", verify=ssl.create_default_context(cafile=certificate), timeout=60).is_success


def test_console_rejects_missing_certificate(start_console, tmp_path):
    with pytest.raises(ConfigurationError, match="PEM"):
        start_console(certificate=tmp_path / "missing.pem")


def test_ensure_certificate_regenerates_only_for_new_name(tmp_path):
    original = ensure_certificate(tmp_path, ["door"]).read_bytes()
    assert ensure_certificate(tmp_path, ["door"]).read_bytes() == original
    assert ensure_certificate(tmp_path, ["door", "192.0.2.7"]).read_bytes() != original
