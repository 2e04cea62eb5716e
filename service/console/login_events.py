"""Logs the changes that `fvedge login` makes."""

import logging
from pathlib import Path

from fvedge.runtime import Event, FvedgeError, Gallery
from fvedge.runtime.gallery import is_uninitialized
from fvedge.service.console.logins import Credential

_logger = logging.getLogger(__name__)


def record_login_change(
    home: Path, name: str, old_credential: Credential | None, new_credential: Credential | None, actor: str
) -> None:
    """Log a change to a login, if a gallery exists. A failure is a warning, so that a password can always be reset.

    Args:
        home: The data directory.
        name: The login name.
        old_credential: The credential before the change, or None for a new login.
        new_credential: The credential after it, or None for a removed login.
        actor: Who made the change.
    """
    if old_credential == new_credential or is_uninitialized(home):
        return
    if old_credential and new_credential and old_credential.role is new_credential.role:
        event = Event("password_reset", detail=name, actor=actor)
    else:
        old_role, new_role = (
            credential.role.value if credential else None for credential in (old_credential, new_credential)
        )
        event = Event("login_changed", detail=name, actor=actor, old_value=old_role, new_value=new_role)
    try:
        with Gallery(home) as gallery:
            gallery.log.record(event)
    except FvedgeError as error:
        _logger.warning("Failed to write the event for modified login %r: %s", name, error)
