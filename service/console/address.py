"""The console's host names, URL and listening sockets."""

import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.video import is_url
from fvedge.service.config import ConsoleConfig, is_loopback

_WILDCARD_ADDRESSES = ("0.0.0.0", "::")
_MAX_SOCKET_PATH_BYTES = 100  # sockaddr_un.sun_path has 108 bytes on Linux and 104 on macOS


def get_host_names(config: ConsoleConfig) -> set[str]:
    """List the host names that the console accepts in a `Host` header, besides the connection's local address.

    Args:
        config: The console settings.

    Returns:
        Lowercase, IDNA-encoded host names and IP addresses.

    Raises:
        ConfigurationError: `config.host` or an entry of `config.names` is not a valid host name.
    """
    names = {"localhost", "127.0.0.1", "::1", config.host, *config.names}
    if not is_loopback(config.host):
        names |= {socket.gethostname(), f"{socket.gethostname().partition('.')[0]}.local"}
    try:
        return {name.lower().encode("idna").decode() for name in names.difference(_WILDCARD_ADDRESSES)}
    except UnicodeError as error:
        raise ConfigurationError(
            f"console.host and console.names must be valid host names, got {[config.host, *config.names]}."
        ) from error


def build_console_url(config: ConsoleConfig, port: int) -> str:
    """Build the console's URL.

    Args:
        config: The console settings.
        port: The bound TCP port, which differs from `config.port` if that is 0.

    Returns:
        The base URL, with a trailing slash.
    """
    scheme = "http" if is_loopback(config.host) and not config.certificate else "https"
    host = next(iter(config.names), socket.gethostname()) if config.host in _WILDCARD_ADDRESSES else config.host
    return f"{scheme}://[{host}]:{port}/" if ":" in host else f"{scheme}://{host}:{port}/"


def open_tcp_listener(host: str, port: int) -> socket.socket:
    """Bind a TCP socket and listen on it.

    Args:
        host: A host name, or an IPv4 or IPv6 address. `::` listens on both address families.
        port: The port, or 0 for any free port.

    Returns:
        The listening socket, which the caller must close.

    Raises:
        ConfigurationError: The address cannot be bound.
    """
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise ConfigurationError(
            f"The console cannot listen on {host}, port {port} ({cause.lower()}); change --port or console.host."
        ) from error
    # Accepted connections inherit both options. SO_KEEPALIVE closes the connections of unreachable clients.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_control_socket_path(home: Path, camera: int | str) -> Path:
    """Locate the Unix socket of the service that uses a camera.

    Args:
        home: The data directory.
        camera: The camera source. An index, its device file and a symlink to that file give the same path.

    Returns:
        A path in `home`, which exists only if a service has created it.
    """
    source = f"/dev/video{camera}" if str(camera).isdigit() else str(camera)
    canonical_source = source if is_url(source) else os.path.realpath(source)
    return home / f"camera-{hashlib.sha256(os.fsencode(canonical_source)).hexdigest()[:8]}.sock"


@contextmanager
def shorten_socket_path(path: Path) -> Iterator[str]:
    """Provide a Unix socket address that is within the kernel's length limit.

    Args:
        path: The socket's path, of any length. Its directory must exist.

    Yields:
        `path`, or an equivalent path under `/proc/self/fd` that is valid inside the block.
    """
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        yield str(path) if len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES else f"/proc/self/fd/{directory_fd}/{path.name}"
    finally:
        os.close(directory_fd)


@contextmanager
def open_control_listener(path: Path) -> Iterator[socket.socket]:
    """Listen on a Unix socket with mode 0600, and delete its file on exit.

    Args:
        path: The socket's path. A stale file from a killed process is replaced.

    Yields:
        The listening socket.

    Raises:
        OSError: The socket cannot be created.
    """
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with shorten_socket_path(path) as address:
            listener.bind(address)
        try:
            path.chmod(0o600)  # no race condition: connections fail until listen() is called
            listener.listen()
            yield listener
        finally:
            path.unlink(missing_ok=True)
