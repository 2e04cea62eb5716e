"""Commands that run and provision the service: serve, demo, setup, login and lock."""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from fvedge.cli.options import (
    BackendOption,
    FpirOption,
    HomeOption,
    KeyOption,
    ModelOption,
    get_command_actor,
    get_data_directory,
)

app = typer.Typer()

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Configuration file. Default: fvedge.toml in the data directory."),
]
PortOption = Annotated[
    int | None, typer.Option("--port", min=0, max=65535, metavar="N", help="TCP port of the web console.")
]


@app.command("serve")
def start_service(
    camera_source: Annotated[
        str | None,
        typer.Option("--camera", metavar="SOURCE", help="Camera index, device, URL, video or directory of frames."),
    ] = None,
    port: PortOption = None,
    config_path: ConfigOption = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
    model_path: ModelOption = None,
    backend: BackendOption = None,
    fpir: FpirOption = None,
) -> None:
    """Run the access-control service. Prints each event as one line of JSON."""
    from fvedge.service.config import load_config
    from fvedge.service.launcher import run_service

    _configure_logging()
    home = get_data_directory(home)
    config = load_config(home, config_path).apply_overrides(source=camera_source, backend=backend, fpir=fpir, port=port)
    run_service(
        home,
        config,
        key_file=key_file,
        model_path=model_path,
        is_console_required=port is not None,
        wait_for_camera=camera_source is None,
        report_status=_print_status,
    )


@app.command("demo")
def start_demo(port: PortOption = None, backend: BackendOption = None) -> None:
    """Run the service on a simulated camera, with synthetic fingers."""
    from fvedge.service.launcher import run_demo

    _configure_logging()
    is_interactive = port is not None or all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))
    run_demo(port=port, backend=backend, is_interactive=is_interactive, report_status=_print_status)


@app.command("setup")
def provision_device(
    camera_source: Annotated[
        str | None, typer.Option("--camera", metavar="SOURCE", help="Camera source. Default: the first camera found.")
    ] = None,
    listen_address: Annotated[
        str,
        typer.Option(
            "--listen", metavar="ADDRESS", help="Bind address of the console. 0.0.0.0 serves the network, with TLS."
        ),
    ] = "127.0.0.1",
    user_name: Annotated[
        str | None,
        typer.Option("--user", metavar="NAME", help="Account that runs the service. Default: the invoking user."),
    ] = None,
    unit_directory: Annotated[
        Path | None,
        typer.Option("--unit-folder", metavar="DIR", help="Write the systemd unit here, and do not start it."),
    ] = None,
    home: HomeOption = None,
    key_file: KeyOption = None,
) -> None:
    """Create the data directory, a login and a certificate, and install the service. Run it with sudo."""
    from fvedge.service.provisioning import initialize_home, select_service_account
    from fvedge.service.system_files import grant_gpio_access, install_unit

    account = select_service_account(user_name, is_system_install=unit_directory is None)
    home = get_data_directory(home).absolute()  # The default depends on the selected account.
    initialize_home(
        home,
        account,
        key_file=key_file,
        camera_source=camera_source,
        listen_address=listen_address,
        report_status=typer.echo,
    )
    if unit_directory is None:
        grant_gpio_access(typer.echo)
    install_unit(
        home,
        account,
        executable=Path(sys.argv[0]).absolute(),
        key_file=key_file,
        unit_directory=unit_directory,
        report_status=typer.echo,
    )


@app.command("login")
def manage_logins(
    name: Annotated[str, typer.Argument(help="Login name.")] = "admin",
    role: Annotated[
        Literal["viewer", "enroller", "administrator"] | None,
        typer.Option("--role", help="The role to set. An existing password is kept. Default: administrator."),
    ] = None,
    should_remove: Annotated[bool, typer.Option("--remove", help="Remove this login.")] = False,
    should_list: Annotated[bool, typer.Option("--list", help="List the logins, and change nothing.")] = False,
    home: HomeOption = None,
) -> None:
    """Create a console login, reset its password, or change its role. Takes effect immediately."""
    from fvedge.service.console import LoginStore, Role, record_login_change

    home = get_data_directory(home)
    logins = LoginStore(home)
    if should_list:
        for login_name, login_role in logins.list_roles().items():
            typer.echo(login_name if login_role is Role.ADMINISTRATOR else f"{login_name} ({login_role.value})")
        return
    old_credential = logins.get_credential(name)
    if should_remove:
        logins.remove_login(name)
        typer.echo(f"Removed the login {name}.")
    elif role and old_credential:
        logins.set_role(name, Role(role))
        typer.echo(f"The login {name} now has the role {role}.")
    else:
        home.mkdir(0o700, parents=True, exist_ok=True)
        typer.echo(logins.issue_password(name, Role(role) if role else None))
    record_login_change(home, name, old_credential, logins.get_credential(name), get_command_actor())


@app.command("lock")
def reset_relay(config_path: ConfigOption = None, home: HomeOption = None) -> None:
    """Set the relay to its locked state. systemd runs this whenever the service stops."""
    from fvedge.service.config import load_config
    from fvedge.service.outputs import open_relay

    for relay in open_relay(load_config(get_data_directory(home), config_path)):
        relay.close()


def _print_status(line: str) -> None:
    with suppress(OSError):  # A closed stderr must not stop the service.
        typer.echo(line, err=True)  # stdout is reserved for events.


def _configure_logging() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fvedge").setLevel(logging.INFO)
