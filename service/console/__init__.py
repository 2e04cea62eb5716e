"""The web console and its HTTP API.

Importing this package does not import FastAPI or uvicorn: `open_console` loads them on the server thread.
"""

from fvedge.service.console.address import build_console_url, get_host_names
from fvedge.service.console.certificate import compute_certificate_digest, ensure_certificate
from fvedge.service.console.client import enroll_through_service
from fvedge.service.console.login_events import record_login_change
from fvedge.service.console.logins import LoginStore
from fvedge.service.console.roles import Role
from fvedge.service.console.start import Console, open_console, open_demo_console, open_service_console

__all__ = [
    "Console",
    "LoginStore",
    "Role",
    "build_console_url",
    "compute_certificate_digest",
    "enroll_through_service",
    "ensure_certificate",
    "get_host_names",
    "open_console",
    "open_demo_console",
    "open_service_console",
    "record_login_change",
]
