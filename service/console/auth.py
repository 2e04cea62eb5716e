"""Bearer-token sessions, and rate limiting of failed sign-ins."""

import secrets
import threading
import time
from dataclasses import dataclass, replace

from fvedge.runtime.errors import FvedgeError
from fvedge.service.console.logins import Credential, LoginStore, normalize_login_name

SESSION_LIFETIME_S = 12 * 3600
ACTOR_HEADER = "Fvedge-Actor"  # percent-encoded, and trusted only on the control socket
MAX_FAILED_ATTEMPTS = 5
FAILURE_WINDOW_S = 60.0
_MAX_SESSIONS = 1000


class InvalidSessionError(FvedgeError):
    """A token is missing, unknown or no longer valid. The message states which."""


@dataclass(frozen=True)
class Session:
    """An authenticated session.

    Attributes:
        token: The bearer token.
        login_name: The normalized login name.
        credential: The login's password hash and role.
        expiry_time: Seconds on the `time.monotonic` clock.
    """

    token: str
    login_name: str
    credential: Credential
    expiry_time: float

    @property
    def actor(self) -> str:
        """The actor of the events that this session causes."""
        return f"login:{self.login_name}"


class SessionStore:
    """In-memory sessions. A session is invalid after it expires or its login's password changes. Thread-safe.

    Args:
        logins: The store against which sessions are validated. Also available as the `logins` attribute.
    """

    def __init__(self, logins: LoginStore) -> None:
        self.logins = logins
        self._sessions_by_token: dict[str, Session] = {}
        self._lock = threading.Lock()

    def create_session(self, login_name: str, credential: Credential) -> Session:
        """Create a session, evicting the oldest one if the store is full.

        Args:
            login_name: A login that the caller has authenticated.
            credential: The login's current credential.

        Returns:
            The new session.
        """
        expiry_time = time.monotonic() + SESSION_LIFETIME_S
        session = Session(secrets.token_urlsafe(32), normalize_login_name(login_name), credential, expiry_time)
        with self._lock:
            self._sessions_by_token[session.token] = session
            if len(self._sessions_by_token) > _MAX_SESSIONS:
                del self._sessions_by_token[next(iter(self._sessions_by_token))]
        return session

    def get_session(self, token: str) -> Session:
        """Look up a token.

        Args:
            token: The bearer token of a request, or an empty string.

        Returns:
            The session, with the login's current role.

        Raises:
            InvalidSessionError: The token is empty, unknown or no longer valid.
            StorageError: The logins file cannot be read.
        """
        if not token:
            raise InvalidSessionError("You are not signed in; sign in first.")
        session = self._sessions_by_token.get(token)
        if session is None:
            raise InvalidSessionError("The session was signed out, or the service has restarted; sign in again.")
        if time.monotonic() >= session.expiry_time:
            raise InvalidSessionError(f"The session expired after {SESSION_LIFETIME_S // 3600} hours; sign in again.")
        credential = self.logins.get_credential(session.login_name)
        if credential is None:
            raise InvalidSessionError("This login was removed; ask an administrator for a new one.")
        if credential.password_hash != session.credential.password_hash:
            raise InvalidSessionError("This login's password was changed; sign in with the new one.")
        return replace(session, credential=credential)

    def revoke_session(self, session: Session) -> None:
        """Invalidate a session's token.

        Args:
            session: The session, which may already be revoked.
        """
        with self._lock:
            self._sessions_by_token.pop(session.token, None)


class LoginRateLimiter:
    """Counts failed password attempts per client address in a sliding window. Not thread-safe."""

    def __init__(self) -> None:
        self._failures: list[tuple[float, str]] = []  # (monotonic time, client address)

    def count_remaining_attempts(self, client_address: str) -> int:
        """Count the failures that a client is still allowed in the current window.

        Args:
            client_address: The client's IP address.

        Returns:
            `MAX_FAILED_ATTEMPTS` minus the client's failures in the last `FAILURE_WINDOW_S` seconds.
        """
        window_start = time.monotonic() - FAILURE_WINDOW_S
        self._failures = [(timestamp, address) for timestamp, address in self._failures if timestamp > window_start]
        return MAX_FAILED_ATTEMPTS - sum(address == client_address for _, address in self._failures)

    def record_failure(self, client_address: str) -> None:
        """Record a failed attempt at the current time.

        Args:
            client_address: The client's IP address.
        """
        self._failures.append((time.monotonic(), client_address))
