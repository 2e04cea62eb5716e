"""The mapping from exceptions to HTTP responses."""

import asyncio
import errno
import os

import pytest

from fvedge.runtime import Reason, errors
from fvedge.service.console import logins
from fvedge.service.console.error_handlers import handle_fvedge_error


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (errors.FvedgeError("message"), 400),
        (errors.InvalidInputError("message"), 400),
        (errors.UnusableFrameError(Reason.NO_FINGER), 400),
        (errors.UnknownPersonError("message"), 404),
        (errors.ConflictError("message"), 409),
        (errors.EnrollmentRejectedError("message"), 409),
        (errors.StorageError("message"), 503),
        (errors.DatabaseBusyError("message"), 503),
        (errors.CorruptDatabaseError("message"), 503),
        (errors.DecryptionError("message"), 503),
        (errors.ModelError("message"), 503),
        (errors.BackendError("message"), 503),
        (errors.CameraError("message"), 503),
    ],
    ids=repr,
)
def test_error_type_determines_status(error, expected_status):
    assert asyncio.run(handle_fvedge_error(None, error)).status_code == expected_status


def test_closed_database_responds_with_503(demo, client):
    demo.door.gallery.close()
    response = client.patch("person?name=Ada", json={"suspended": True})
    assert response.status_code == 503
    assert "closed" in response.json()["detail"]


def test_full_disk_responds_with_503(client, password, monkeypatch):
    def raise_disk_full(*_arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(logins, "write_atomically", raise_disk_full)
    response = client.put("password", json={"password": password, "new_password": "a new long password"})
    assert response.status_code == 503
    assert os.strerror(errno.ENOSPC) in response.json()["detail"]


def test_validation_error_omits_input(anonymous_client):
    response = anonymous_client.post("session", json={"password": "a secret"})
    assert response.status_code == 422
    assert "a secret" not in response.text
