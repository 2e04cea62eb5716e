"""The console as started by the command line."""

import re
import signal
import socket
import stat
import subprocess
import sys

import httpx
import pytest
from helpers import FVEDGE_EXECUTABLE, invoke_fvedge, run_fvedge

from fvedge.cli.options import get_command_actor
from fvedge.runtime import Gallery
from fvedge.runtime.errors import InvalidInputError
from fvedge.service.console import LoginStore, enroll_through_service
from fvedge.service.console.address import get_control_socket_path
from fvedge.simulator import Finger


def start_fvedge(*arguments):
    return subprocess.Popen([FVEDGE_EXECUTABLE, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def read_until_match(pipe, pattern):
    while not (match := re.search(pattern, line := pipe.readline())):
        assert line
    return match


def test_package_import_does_not_load_web_framework():
    code = "import sys, fvedge.service.console; assert not {'fastapi', 'starlette', 'uvicorn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_serve_supports_login_and_enrollment_in_empty_directory(tmp_path, stream):
    home = tmp_path / ("long" * 30)  # exceeds the length limit of a Unix socket address
    options = ["--camera", stream.url, "--home", home]
    socket_path = get_control_socket_path(home, stream.url)
    with start_fvedge("serve", *options, "--port", "0") as service:
        try:
            url = read_until_match(service.stderr, r"The console is at (\S+)")[1]
            assert "`fvedge login`" in service.stderr.readline()  # a hint, because stderr is not a terminal
            password = run_fvedge("login", "--home", home).stdout.split()[-1]
            assert httpx.post(f"{url}api/session", json={"name": "admin", "password": password}, timeout=60).is_success
            assert stat.S_IMODE(socket_path.stat().st_mode) == 0o600

            with start_fvedge("enroll", "bob", *options) as enrollment:
                read_until_match(enrollment.stderr, r"\[0/3\] Place")
                for _ in range(4):  # three enrollment captures and one identification attempt
                    stream.camera.present_finger(Finger(3))
                assert "Enrolled bob" in enrollment.communicate(timeout=60)[0]
            assert re.match('"granted".*"bob"', read_until_match(service.stdout, '"(granted|denied)".*')[0])
            with Gallery(home) as gallery:
                actors = [event.actor for event in gallery.log.events(person="bob") if event.event == "enrolled"]
            assert actors == [get_command_actor()]
        finally:
            service.terminate()
    assert service.returncode == 0
    assert not socket_path.exists()


def test_enroll_through_service_connects_only_for_same_camera(demo, start_console):
    start_console(camera=0, enabled=False)
    assert enroll_through_service(demo.door.gallery, 1, "bob", None, print) is None
    with pytest.raises(InvalidInputError, match="name"):
        enroll_through_service(demo.door.gallery, "0", " ", None, print)


def test_enroll_through_service_cancels_on_interrupt(demo, start_console):
    def raise_interrupt(_prompt):
        raise KeyboardInterrupt

    start_console(camera=0, enabled=False)
    with pytest.raises(KeyboardInterrupt):
        enroll_through_service(demo.door.gallery, "/dev/video0", "bob", None, raise_interrupt)
    assert demo.door.enrollment.state == "cancelled"


def test_enroll_through_service_ignores_stale_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Gallery(tmp_path) as gallery, socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(get_control_socket_path(tmp_path, 0).name)
        assert enroll_through_service(gallery, 0, "bob", None, print) is None


@pytest.fixture
def occupied_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_serve_fails_if_port_option_is_occupied(home, stream, occupied_port):
    result = run_fvedge("serve", "--camera", stream.url, "--home", home, "--port", occupied_port)
    assert result.returncode == 2
    assert "cannot listen" in result.stderr


def test_serve_continues_if_configured_port_is_occupied(home, stream, start_service, occupied_port):
    (home / "fvedge.toml").write_text(f"[console]\nport = {occupied_port}")
    service = start_service("--camera", stream.url, "--home", home)
    stream.camera.present_finger(Finger(1))
    assert service.read_event()["event"] == "granted"


def test_demo_prints_url_with_valid_token():
    with start_fvedge("demo", "--port", "0") as demo:
        try:
            url, token = read_until_match(demo.stderr, r"(http\S+)#token=(\S+)").groups()
            response = httpx.get(f"{url}api/session", headers={"Authorization": f"Bearer {token}"}, timeout=60)
            assert (response.json()["name"], response.json()["is_demo"]) == ("admin", True)
        finally:
            demo.send_signal(signal.SIGINT)
            demo.communicate(timeout=60)
    assert demo.returncode == 0


def test_setup_creates_login_and_certificate_once(tmp_path):
    home = tmp_path / "home"
    arguments = ["setup", "--home", home, "--unit-folder", tmp_path, "--listen", "0.0.0.0"]
    first_output = run_fvedge(*arguments).stdout
    certificate = (home / "console.pem").read_bytes()
    assert "https://" in first_output
    assert "only now" not in run_fvedge(*arguments).stdout
    assert LoginStore(home).verify_password("admin", re.search(r"only now: (\S+)", first_output)[1])
    assert (home / "console.pem").read_bytes() == certificate


def test_login_command_adds_lists_and_removes(tmp_path):
    def run_login(*arguments):
        return run_fvedge("login", *arguments, "--home", tmp_path)

    assert run_login().stdout.split()[-1] != run_login("maria").stdout.split()[-1]
    assert run_login("admin", "--remove").returncode == 0
    assert run_login("admin", "--remove").returncode == 2
    assert run_login("--list").stdout.split() == ["maria"]


def test_login_command_sets_role_and_keeps_password(tmp_path):
    password = invoke_fvedge("login", "maria", "--role", "viewer", "--home", tmp_path).stdout.split()[-1]
    assert invoke_fvedge("login", "--list", "--home", tmp_path).stdout == "maria (viewer)\n"
    invoke_fvedge("login", "Maria", "--role", "enroller", "--home", tmp_path)
    assert LoginStore(tmp_path).verify_password("maria", password).role == "enroller"


def test_login_command_logs_changes(home):
    for arguments in (["--role", "viewer"], ["--role", "enroller"], [], ["--remove"]):
        invoke_fvedge("login", "maria", *arguments, "--home", home)
    with Gallery(home) as gallery:
        events = list(gallery.log.events(4))[::-1]
    assert [(event.event, event.old_value, event.new_value) for event in events] == [
        ("login_changed", None, "viewer"),
        ("login_changed", "viewer", "enroller"),
        ("password_reset", None, None),
        ("login_changed", "enroller", None),
    ]
    assert all(event.actor.startswith("command:") for event in events)
