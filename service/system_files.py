"""The system configuration that `fvedge setup` installs: the systemd unit, groups and the udev rule."""

import grp
import json
import os
import pwd
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template

from fvedge.runtime import ConfigurationError
from fvedge.runtime.gallery import tpm
from fvedge.runtime.utils.files import write_atomically

UNIT_FILE_NAME = "fvedge.service"
SYSTEM_UNIT_DIRECTORY = Path("/etc/systemd/system")
UDEV_RULE_PATH = Path("/etc/udev/rules.d/60-fvedge-gpio.rules")
UDEV_CONTROL_PATH = Path("/run/udev/control")
SYSTEMD_RUNTIME_DIRECTORY = Path("/run/systemd/system")
ARGUS_DAEMON_PATH = Path("/usr/sbin/nvargus-daemon")
TPM_GROUP = "tss"

_TEMPLATE_DIRECTORY = Path(__file__).parent / "assets"
_GPIO_GROUP = "gpio"
_DEVICE_GROUPS = ("video", "render", _GPIO_GROUP, "dialout", TPM_GROUP)
_ROOT_CAPABILITIES = "CAP_DAC_OVERRIDE CAP_NET_BIND_SERVICE"  # for files of other users, and ports below 1024

StatusCallback = Callable[[str], None]


def grant_gpio_access(report_status: StatusCallback) -> None:
    """Create the group `gpio`, and a udev rule that gives it the GPIO chips. Requires root.

    Args:
        report_status: Called with one line for the user.

    Raises:
        ConfigurationError: `groupadd` or `udevadm` failed.
    """
    run_system_command("groupadd", "--system", "--force", _GPIO_GROUP)
    UDEV_RULE_PATH.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(UDEV_RULE_PATH, render_template(UDEV_RULE_PATH.name, {"group": _GPIO_GROUP}))
    if UDEV_CONTROL_PATH.exists():  # udev does not run in a container or a chroot.
        run_system_command("udevadm", "control", "--reload")
        run_system_command("udevadm", "trigger", "--subsystem-match=gpio", "--settle")
    report_status(f"Wrote {UDEV_RULE_PATH}, which gives the group {_GPIO_GROUP} access to the GPIO chips.")


def install_unit(
    home: Path,
    account: pwd.struct_passwd,
    *,
    executable: Path,
    key_file: Path | None,
    unit_directory: Path | None,
    report_status: StatusCallback,
) -> None:
    """Write the systemd unit. If it is in `SYSTEM_UNIT_DIRECTORY` and systemd is running, enable and start it.

    Args:
        home: Absolute path of the data directory.
        account: The account that runs the service.
        executable: Absolute path of the `fvedge` executable.
        key_file: Gallery key, if it is stored outside `home`.
        unit_directory: Destination of the unit file. None selects `SYSTEM_UNIT_DIRECTORY`.
        report_status: Called with each line for the user.

    Raises:
        ConfigurationError: A `systemctl` command failed.
    """
    key_options = ["--key-file", str(key_file.absolute())] if key_file else []
    existing_groups = {group.gr_name for group in grp.getgrall()}
    values = {
        "user": account.pw_name,
        "groups": " ".join(group for group in _DEVICE_GROUPS if group in existing_groups),
        "capabilities": _ROOT_CAPABILITIES if account.pw_uid == 0 else "",
        # A Jetson's CSI camera is reached through /tmp/argus_socket, which its daemon recreates at each start.
        "temporary_directory": "ReadWritePaths=/tmp" if ARGUS_DAEMON_PATH.exists() else "PrivateTmp=yes",
        "home": _quote_unit_value(home),
        "serve_command": _format_unit_command([executable, "serve", "--home", home, *key_options]),
        "lock_command": _format_unit_command([executable, "lock", "--home", home]),
    }
    unit_path = (unit_directory or SYSTEM_UNIT_DIRECTORY) / UNIT_FILE_NAME
    unit_path.parent.mkdir(parents=True, exist_ok=True)
    unit = render_template(UNIT_FILE_NAME, values)
    if tcti := os.environ.get(tpm.TCTI_VARIABLE):
        unit += f"\n[Service]\nEnvironment={_quote_unit_value(f'{tpm.TCTI_VARIABLE}={tcti}')}\n".encode()
    write_atomically(unit_path, unit)
    if unit_path.parent != SYSTEM_UNIT_DIRECTORY or not SYSTEMD_RUNTIME_DIRECTORY.is_dir():
        report_status(f"Wrote {unit_path}. The service is not started; enable it with systemctl on a systemd host.")
        return
    for arguments in (["daemon-reload"], ["enable", UNIT_FILE_NAME], ["restart", "--no-block", UNIT_FILE_NAME]):
        run_system_command("systemctl", *arguments)
    report_status("The service starts now and at every boot. Check it with `systemctl status fvedge`.")


def run_system_command(*command: str) -> None:
    """Run a program without a shell. Raises `ConfigurationError` if it is missing or fails."""
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"exit status {error.returncode}"
        raise ConfigurationError(
            f"`{' '.join(command)}` failed ({cause}); correct that, and run setup again."
        ) from None


def render_template(file_name: str, values: dict[str, str]) -> bytes:
    """Return a file of the assets directory, with `values` substituted for its `$name` placeholders."""
    return Template((_TEMPLATE_DIRECTORY / file_name).read_text()).substitute(values).encode()


def _format_unit_command(arguments: Sequence[str | Path]) -> str:
    """Format an `Exec*=` command line, with environment variable expansion escaped."""
    return " ".join(_quote_unit_value(argument).replace("$", "$$") for argument in arguments)


def _quote_unit_value(value: str | Path) -> str:
    """Quote a value for a unit file, which uses JSON-compatible string escapes and % specifiers."""
    return json.dumps(str(value), ensure_ascii=False).replace("%", "%%")
