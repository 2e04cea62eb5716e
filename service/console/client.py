"""Guided enrollment through the control socket of a running service, which has exclusive use of the camera."""

import json
import secrets
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fvedge.runtime import Gallery
from fvedge.runtime.errors import EnrollmentRejectedError, FvedgeError
from fvedge.runtime.gallery import Finger, get_actor
from fvedge.service.console.address import get_control_socket_path, shorten_socket_path
from fvedge.service.console.auth import ACTOR_HEADER

_SOCKET_TIMEOUT_S = 30.0


class ServiceRequestError(FvedgeError):
    """A request to the running service got no response, or an error status."""


class _ControlConnection(HTTPConnection):
    """HTTP over the service's Unix socket."""

    def __init__(self, socket_path: Path) -> None:
        super().__init__("localhost")
        self._socket_path = socket_path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_SOCKET_TIMEOUT_S)
        with shorten_socket_path(self._socket_path) as address:
            self.sock.connect(address)

    def request_json(self, method: str, path: str, body: object = None) -> Any:
        headers = {"Content-Type": "application/json", ACTOR_HEADER: quote(get_actor() or "")}
        try:
            self.request(method, path, json.dumps(body) if body else None, headers)
            response = self.getresponse()
            payload = json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            raise ServiceRequestError(
                f"The service did not respond to {method} {path}; restart it, then enroll again."
            ) from error
        if response.status == HTTPStatus.CONFLICT:
            raise EnrollmentRejectedError(payload["detail"])
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ServiceRequestError(payload["detail"])
        return payload


def enroll_through_service(
    gallery: Gallery,
    camera: int | str,
    name: str,
    finger: str | None,
    report_prompt: Callable[[str], None],
    *,
    replace: bool = False,
    allow_similar_name: bool = False,
) -> Finger | None:
    """Run a guided enrollment in the service that uses a camera, and wait until it ends.

    Args:
        gallery: A gallery on disk. The control socket is in its data directory.
        camera: The camera source.
        name: The person's name.
        finger: The finger's label, or None for a default label.
        report_prompt: Called with the progress and the prompt whenever they change.
        replace: Allow a different finger to replace the one with the label `finger`.
        allow_similar_name: Allow a new person whose name is a near-duplicate of another's.

    Returns:
        The enrolled finger, or None if no service of this gallery uses `camera`.

    Raises:
        InvalidInputError: `name` is invalid.
        ServiceRequestError: The service rejected a request or did not respond.
        EnrollmentRejectedError: The enrollment was rejected, failed or was canceled.
    """
    assert gallery.home
    with closing(_ControlConnection(get_control_socket_path(gallery.home, camera))) as connection:
        try:
            connection.connect()
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        lease = secrets.token_hex(16)
        owner = {"person_id": gallery.person(name).id} if name in gallery else {"name": name}
        body = {**owner, "finger": finger, "lease": lease, "replace": replace, "allow_similar_name": allow_similar_name}
        try:
            enrollment = _wait_for_captures(connection, body, report_prompt)
        except KeyboardInterrupt:
            connection.close()
            with suppress(ServiceRequestError):  # otherwise, the service denies access until the lease expires
                connection.request_json("DELETE", f"/api/enrolment?lease={lease}")
            raise
        if enrollment["state"] != "captured":
            raise EnrollmentRejectedError(enrollment["error"])
        enrollment = connection.request_json("POST", "/api/enrolment/confirmation", {"lease": lease})
    fingers = gallery.fingers(gallery.get_person(enrollment["person_id"]))
    return max(fingers, key=lambda record: record.label == enrollment["finger"])


def _wait_for_captures(
    connection: _ControlConnection, body: dict[str, Any], report_prompt: Callable[[str], None]
) -> Any:
    """Start an enrollment, and return it once it is no longer capturing."""
    enrollment = connection.request_json("POST", "/api/enrolment", body)
    previous_prompt = None
    while enrollment["state"] == "capturing":
        live_state = connection.request_json("GET", f"/api/live?wait=true&lease={body['lease']}")
        enrollment = live_state["enrolment"]
        prompt = f"[{enrollment['captured']}/{enrollment['needed']}] {live_state['prompt_text']}"
        if prompt != previous_prompt:
            report_prompt(prompt)
            previous_prompt = prompt
    return enrollment
