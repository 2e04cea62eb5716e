"""Starts and stops the console's server thread.

The web framework is imported on that thread, so that it does not delay the service's first frame.
"""

import gc
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fvedge.runtime import Camera, FvedgeError
from fvedge.service.config import Config, ConsoleConfig
from fvedge.service.console.address import (
    build_console_url,
    get_control_socket_path,
    get_host_names,
    open_control_listener,
    open_tcp_listener,
)
from fvedge.service.console.auth import SessionStore
from fvedge.service.console.certificate import resolve_tls_files
from fvedge.service.console.logins import DEFAULT_LOGIN_NAME, LoginStore
from fvedge.service.door import DoorController

if TYPE_CHECKING:
    from fvedge.service.demo import Demo

# Identification releases the GIL in each of its many native calls, and then waits up to one switch interval to
# reacquire it from a busy server thread. At the default of 5 ms, those waits exceed the decision latency budget.
_GIL_SWITCH_INTERVAL_S = 0.0002
_SHUTDOWN_TIMEOUT_S = 3.0
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Console:
    """A running console.

    Attributes:
        url: The base URL, or None if the TCP listener is disabled or could not be opened.
        sessions: The authenticated sessions.
    """

    url: str | None
    sessions: SessionStore


@contextmanager
def open_console(
    service: DoorController,
    home: Path,
    config: ConsoleConfig,
    *,
    camera: int | str | None = None,
    demo: "Demo | None" = None,
    is_required: bool = True,
) -> Iterator[Console]:
    """Serve the console on a background thread until the block exits.

    Args:
        service: The service to manage.
        home: The data directory.
        config: The console settings.
        camera: The service's camera source. If given, a control socket is opened for `fvedge enroll --camera`.
        demo: The simulated device, which enables the demo route.
        is_required: If False, a startup error is logged as a warning instead of raised.

    Yields:
        The console. Its sockets already accept connections.

    Raises:
        ConfigurationError: The address, a host name or the configured certificate is unusable.
        StorageError: The self-signed certificate's file is corrupt.
        OSError: The control socket or the certificate file cannot be created.
    """
    sessions = SessionStore(LoginStore(home))
    stop_event = threading.Event()
    with ExitStack() as stack:
        url = tcp_listener = control_listener = tls_files = None
        allowed_hosts: set[str] = set()
        try:
            if camera is not None:
                control_listener = stack.enter_context(open_control_listener(get_control_socket_path(home, camera)))
            if config.enabled:
                allowed_hosts = get_host_names(config)
                tls_files = resolve_tls_files(home, config)
                tcp_listener = stack.enter_context(open_tcp_listener(config.host, config.port))
                url = build_console_url(config, tcp_listener.getsockname()[1])
        except (FvedgeError, OSError) as error:
            if is_required:
                raise
            _logger.warning("The service is running without its console. %s", error)

        def serve_requests() -> None:
            from fvedge.service.console.app import create_app
            from fvedge.service.console.metrics import create_metrics_registry
            from fvedge.service.console.server import run_server
            from fvedge.service.console.state import AppState

            app = create_app(AppState(service, sessions, create_metrics_registry(service), demo), allowed_hosts)
            gc.freeze()  # a full collection would traverse the gallery and the framework, and delay a decision
            try:
                run_server(app, tcp_listener, tls_files, control_listener, stop_event)
            finally:
                gc.unfreeze()

        if tcp_listener or control_listener:
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
            thread = threading.Thread(target=serve_requests, name="console", daemon=True)
            thread.start()
            stack.callback(thread.join, _SHUTDOWN_TIMEOUT_S)
            stack.callback(stop_event.set)
        yield Console(url, sessions)


@contextmanager
def open_service_console(service: DoorController, home: Path, config: Config, *, is_requested: bool) -> Iterator[None]:
    """Serve the console of `fvedge serve` until the block exits, and log its URL.

    Args:
        service: The service to manage.
        home: The data directory.
        config: The service settings.
        is_requested: Whether `--port` was given. If False, a recorded source gets no console, and a startup error is
            logged instead of raised.

    Raises:
        FvedgeError: The console was requested but cannot start; see `open_console`.
    """
    if isinstance(service.camera, Camera) and not (service.camera.is_live or is_requested):
        yield
        return
    with open_console(service, home, config.console, camera=config.camera.source, is_required=is_requested) as console:
        if console.url:
            _logger.info("The console is at %s", console.url)
            _create_initial_login(console.sessions.logins)
        yield


@contextmanager
def open_demo_console(demo: "Demo", port: int | None) -> Iterator[str]:
    """Serve the console of `fvedge demo` until the block exits.

    Args:
        demo: The simulated device.
        port: The TCP port on loopback, or None for any free port.

    Yields:
        Two lines for the terminal: a URL that contains a session token, and the password of the default login.

    Raises:
        ConfigurationError: The port cannot be bound.
    """
    config = ConsoleConfig().model_copy(update={"port": port or 0})
    with open_console(demo.door, demo.home, config, demo=demo) as console:
        password_message = console.sessions.logins.issue_password()
        credential = console.sessions.logins.get_credential(DEFAULT_LOGIN_NAME)
        assert credential
        token = console.sessions.create_session(DEFAULT_LOGIN_NAME, credential).token
        # The token is in the URL fragment, which browsers do not send to the server.
        yield f"Open the console, already signed in: {console.url}#token={token}\n{password_message}"


def _create_initial_login(logins: LoginStore) -> None:
    """Create the default login if none exists and stderr is a terminal. A password must never reach a log."""
    try:
        if logins.list_names():
            return
        if sys.stderr.isatty():
            print(logins.issue_password(), file=sys.stderr)
        else:
            _logger.warning("The console has no login yet; create one with `fvedge login`.")
    except FvedgeError as error:
        _logger.warning("%s", error)
