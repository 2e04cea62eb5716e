import asyncio
import json
import re
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from helpers import invoke_fvedge, wait_until

from fvedge.runtime import Gallery
from fvedge.runtime.errors import ConfigurationError, ConflictError, DecryptionError, SyncError
from fvedge.runtime.utils.certificates import create_self_signed_certificate
from fvedge.service.config import load_config, parse_config
from fvedge.service.sync import SyncSupervisor
from fvedge.service.sync.status import Heartbeat

joining = pytest.importorskip("fvedge.service.sync.joining", exc_type=ConfigurationError)


@pytest.fixture(autouse=True)
def _skip_key_stretching(monkeypatch):
    monkeypatch.setattr("fvedge.service.sync.site_file.stretch_passphrase", lambda passphrase, _: passphrase)
    monkeypatch.setenv("FVEDGE_PASSPHRASE", "site passphrase")


def list_names(home):
    return [person["name"] for person in json.loads(invoke_fvedge("gallery", "list", "--json", "--home", home).stdout)]


def test_commands_set_up_site_and_deliver_changes(nats_server, tmp_path, monkeypatch):
    office, door, path = tmp_path / "office", tmp_path / "door", tmp_path / "site.fvedge"
    invoke_fvedge("gallery", "add", "ada", "--home", office)
    (office / "fvedge.toml").write_text("[door]\npause_after = 3  # a comment\n")
    invoke_fvedge("sync", "init", path, "--server", nats_server.address, "--name", 'the "office"', "--home", office)
    assert "# a comment" in (office / "fvedge.toml").read_text() and load_config(office).door.name == 'the "office"'
    invoke_fvedge("sync", "join", path, "--home", door)
    assert list_names(door) == ["ada"]
    invoke_fvedge("gallery", "remove", "ada", "--home", office)
    assert list_names(door) == []
    assert "removed,ada" in invoke_fvedge("sync", "log", "--home", door).stdout
    with pytest.raises(ConflictError, match="--replace"):
        invoke_fvedge("sync", "join", path, "--home", door)
    nats_server.stop_process()
    with pytest.raises(SyncError, match="has not reached the doors"):
        invoke_fvedge("gallery", "add", "grace", "--home", office)
    assert list_names(office) == ["grace"]
    monkeypatch.setenv("FVEDGE_PASSPHRASE", "another passphrase")
    with pytest.raises(DecryptionError):
        invoke_fvedge("sync", "join", path, "--home", tmp_path / "other")


def test_join_rejects_rolled_back_server_until_running_door_confirms(
    nats_server, site_file, add_device, tmp_path, monkeypatch
):
    front, new_device = add_device("front"), joining.JoiningDevice(tmp_path / "new")
    front.enroll_finger("ada", 1)
    front.synchronize_gallery()
    old_values = nats_server.read_values("records")
    front.gallery.remove("ada")
    front.synchronize_gallery()
    nats_server.stop_process()
    shutil.rmtree(nats_server.store_directory)
    nats_server.start_process()
    with monkeypatch.context() as patch:
        patch.setattr(joining, "VERIFICATION_TIMEOUT_S", 0)
        for _ in range(2):  # The first attempt creates the buckets.
            with pytest.raises(SyncError, match="No running door"):
                joining.join_site(new_device, site_file)
            nats_server.write_values("records", old_values)
    assert list_names(new_device.home) == [] and load_config(new_device.home).sync is None
    monkeypatch.setattr(joining, "VERIFICATION_TIMEOUT_S", 120)
    with closing(SyncSupervisor(front.home, load_config(front.home), front.gallery, None)):
        joining.join_site(new_device, site_file)
    assert list_names(new_device.home) == []


def test_supervisor_starts_agent_after_join_and_reports_outage(nats_server, site_file, add_device, tmp_path):
    office, home = add_device("office"), tmp_path / "door"
    with ExitStack() as stack:
        gallery = stack.enter_context(Gallery(home))
        supervisor = stack.enter_context(closing(SyncSupervisor(home, load_config(home), gallery, None)))
        assert supervisor.get_status() is None
        joining.join_site(joining.JoiningDevice(home, name="front"), site_file, trust_server=True)
        (door,) = wait_until(lambda: (status := supervisor.get_status()) and status.doors)
        assert (door.name, door.is_online, door.lag) == ("front", True, 0)
        office.enroll_finger("ada", 1)
        office.synchronize_gallery()
        wait_until(gallery.fingers)
        nats_server.stop_process()
        assert "do not reach this one" in wait_until(lambda: supervisor.get_status().get_warnings())[0]
        assert "This device is offline" in invoke_fvedge("gallery", "remove", "ada", "--home", home).stderr
        nats_server.start_process()
        wait_until(lambda: office.synchronize_gallery() and not office.gallery.people())
        wait_until(lambda: supervisor.get_status().is_connected)
        assert "offline" not in invoke_fvedge("gallery", "list", "--home", home).stderr


def test_supervisor_reports_joined_device_without_sync_section(add_device):
    door = add_device("front")
    (door.home / "fvedge.toml").write_text("")
    with closing(SyncSupervisor(door.home, load_config(door.home), door.gallery, None)) as supervisor:
        assert "no [sync] section" in wait_until(supervisor.get_status).error


def test_forget_removes_offline_door_from_status(add_device):
    from fvedge.service.sync.server import Bucket

    office = add_device("office")

    async def write_heartbeat():
        async with office.agent.connect_to_server() as server:
            await server.put_value(Bucket.DOORS, "1", Heartbeat("back", 1e9, 0, 2, "", 0).encode_value())

    asyncio.run(write_heartbeat())
    assert re.match(r"back: offline, .* 2001-.*, lag 2", invoke_fvedge("sync", "status", "--home", office.home).stdout)
    invoke_fvedge("sync", "forget", "back", "--home", office.home)
    assert invoke_fvedge("sync", "status", "--json", "--home", office.home).stdout == "[]\n"


def test_join_requires_trusted_certificate_and_password(nats_server, site_file, tmp_path):
    certificate, private_key = sorted(create_self_signed_certificate("nats", ["127.0.0.1"], 30))
    (tmp_path / "server.pem").write_bytes(certificate + private_key)
    secure_file = replace(site_file, username="door", password="secret", ca_certificates=certificate.decode())
    device = joining.JoiningDevice(tmp_path / "door")
    with pytest.raises(SyncError, match="secure connection"):
        joining.join_site(device, secure_file, trust_server=True)
    nats_server.stop_process()
    tls = dict.fromkeys(["cert_file", "key_file"], str(tmp_path / "server.pem"))
    nats_server.start_process(tls=tls, authorization={"user": "door", "password": "secret"})
    untrusted_file = replace(secure_file, ca_certificates=None, servers=[f"tls://{nats_server.address}"])
    with pytest.raises(SyncError, match="CERTIFICATE_VERIFY_FAILED"):
        joining.join_site(device, untrusted_file, trust_server=True)
    with pytest.raises(SyncError, match="Authorization"):
        joining.join_site(device, replace(secure_file, password="incorrect"), trust_server=True)
    joining.join_site(device, secure_file, trust_server=True)
    assert "every change" in invoke_fvedge("sync", "now", "--home", device.home).stdout


@pytest.mark.parametrize("address", ["nats.example", "nats://user:secret@127.0.0.1", "127.0.0.1:0", "ws://127.0.0.1"])
def test_config_rejects_invalid_or_anonymous_remote_server(address, tmp_path):
    with pytest.raises(ConfigurationError, match=r"sync\.servers") as error:
        parse_config(f'[sync]\nservers = ["{address}"]'.encode(), tmp_path / "fvedge.toml")
    assert "secret" not in str(error.value)
