import os
import pwd
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from helpers import FVEDGE_EXECUTABLE, invoke_fvedge, run_fvedge

from fvedge.runtime import ConfigurationError
from fvedge.service import system_files

requires_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="requires systemd-analyze")


def run_systemd_analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, timeout=120)


@pytest.fixture
def command_log(tmp_path, monkeypatch):
    """A file that records the calls of fake `groupadd` and `udevadm` programs. The system paths are in `tmp_path`."""
    for name in ("groupadd", "udevadm"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "{tmp_path}/commands"\n')
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(system_files, "UDEV_RULE_PATH", tmp_path / "rules" / system_files.UDEV_RULE_PATH.name)
    monkeypatch.setattr(system_files, "UDEV_CONTROL_PATH", tmp_path)
    return tmp_path / "commands"


def test_setup_writes_private_config_and_unit(tmp_path):
    home, user_name = tmp_path / "home", pwd.getpwuid(os.geteuid()).pw_name
    assert invoke_fvedge("setup", "--home", home, "--unit-folder", tmp_path, "--user", user_name).exit_code == 0
    assert stat.S_IMODE((home / "fvedge.toml").stat().st_mode) == 0o600
    assert "WatchdogSec" in (tmp_path / "fvedge.service").read_text()


def test_setup_creates_nothing_for_invalid_listen_address(tmp_path):
    result = run_fvedge("setup", "--home", tmp_path / "home", "--unit-folder", tmp_path, "--listen", "0.0.0.0:8470")
    assert "console.host should be a host name" in result.stderr
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])


@requires_systemd
@pytest.mark.parametrize("has_argus", [False, True])
@pytest.mark.parametrize("user_name", ["root", "daemon"])
def test_unit_is_valid_and_hardened_and_allows_device_access(tmp_path, monkeypatch, user_name, has_argus):
    monkeypatch.setattr(system_files, "ARGUS_DAEMON_PATH", tmp_path if has_argus else tmp_path / "missing")
    options = {"executable": FVEDGE_EXECUTABLE, "key_file": None, "unit_directory": tmp_path, "report_status": print}
    system_files.install_unit(Path("/srv/100% escaped"), pwd.getpwnam(user_name), **options)
    unit_path = tmp_path / "fvedge.service"
    assert "fvedge" not in run_systemd_analyze("verify", unit_path).stderr
    result = run_systemd_analyze("security", "--offline=true", "--threshold=40", unit_path)
    assert result.returncode == 0, result.stdout
    directives = {line.partition("=")[0] for line in unit_path.read_text().splitlines()}
    assert not directives & {"PrivateDevices", "DeviceAllow", "DevicePolicy", "ProtectClock", "PrivateUsers"}
    assert ("PrivateTmp" in directives) != has_argus


def test_grant_gpio_access_creates_group_before_applying_rule(command_log):
    system_files.grant_gpio_access(print)
    assert command_log.read_text().splitlines() == [
        "groupadd --system --force gpio",
        "udevadm control --reload",
        "udevadm trigger --subsystem-match=gpio --settle",
    ]
    assert 'GROUP="gpio", MODE="0660"' in system_files.UDEV_RULE_PATH.read_text()


def test_grant_gpio_access_reports_missing_executable(command_log):
    command_log.with_name("groupadd").unlink()
    with pytest.raises(ConfigurationError, match="groupadd"):
        system_files.grant_gpio_access(print)
