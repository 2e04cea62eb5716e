"""The console's login names, roles and scrypt password hashes, stored in `logins.json` with mode 0600."""

import hashlib
import hmac
import secrets
import threading
import unicodedata
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fvedge.runtime.errors import CorruptDatabaseError, InvalidInputError, StorageError
from fvedge.runtime.gallery import clean_name, get_name_key
from fvedge.runtime.utils.files import write_atomically
from fvedge.service.console.roles import Role

LOGINS_FILE = "logins.json"
FORMAT_VERSION = 2  # adds roles, which a reader of format 1 would ignore
DEFAULT_LOGIN_NAME = "admin"
MIN_PASSWORD_LENGTH = 12
_PASSWORD_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # excludes the ambiguous characters i, l, o, 0 and 1


class Credential(BaseModel):
    """A salted password hash and a role. The aliases are the keys in `logins.json`.

    Attributes:
        salt: Hexadecimal text, whose UTF-8 encoding is the scrypt salt.
        password_hash: The 64-byte scrypt output, in hexadecimal.
        role: The login's role. Logins of format 1 have none, and are administrators.
    """

    salt: str = Field(alias="salt")
    password_hash: str = Field(alias="scrypt")
    role: Role = Field(default=Role.ADMINISTRATOR, alias="role")


class _LoginsFile(BaseModel):
    """The contents of `logins.json`. The aliases are the stored keys."""

    format_version: int = Field(alias="format")
    credentials: dict[str, Credential] = Field(default={}, alias="logins")


class LoginStore:
    """The logins of one data directory. Thread-safe.

    The file is read on every call, so a change by another process takes effect immediately. Every method raises
    `StorageError` if the file is inaccessible, is corrupt, or has an unsupported format version.

    Args:
        home: The data directory.
    """

    def __init__(self, home: Path) -> None:
        self._path = home / LOGINS_FILE
        self._write_lock = threading.Lock()

    def list_names(self) -> list[str]:
        """Return the normalized login names, sorted."""
        return sorted(self._read_credentials())

    def list_roles(self) -> dict[str, Role]:
        """Return each login's role, by normalized name, sorted."""
        return {name: credential.role for name, credential in sorted(self._read_credentials().items())}

    def get_credential(self, name: str) -> Credential | None:
        """Look up a login.

        Args:
            name: The login name, in any letter case.

        Returns:
            The stored credential, or None if the login does not exist.
        """
        return self._read_credentials().get(normalize_login_name(name))

    def verify_password(self, name: str, password: str) -> Credential | None:
        """Check a password. It is hashed even for an unknown login, so that timing does not reveal login names.

        Args:
            name: The login name.
            password: The password to check.

        Returns:
            The stored credential if the password matches, otherwise None.
        """
        stored = self.get_credential(name)
        candidate = _hash_password(password, stored.salt if stored else None)
        if stored and hmac.compare_digest(stored.password_hash.encode(), candidate.password_hash.encode()):
            return stored
        return None

    def reset_password(self, name: str = DEFAULT_LOGIN_NAME, role: Role | None = None) -> str:
        """Set a random password, creating the login if necessary.

        Args:
            name: The login name.
            role: As in `set_password`.

        Returns:
            The new password, which has 79 bits of entropy.

        Raises:
            InvalidInputError: `name` is invalid.
        """
        password = "-".join("".join(secrets.choice(_PASSWORD_ALPHABET) for _ in range(4)) for _ in range(4))
        self.set_password(name, password, role)
        return password

    def issue_password(self, name: str = DEFAULT_LOGIN_NAME, role: Role | None = None) -> str:
        """Call `reset_password`, and format the result for a terminal.

        Args:
            name: The login name.
            role: As in `set_password`.

        Returns:
            A message that contains the plaintext password, and must not be logged.

        Raises:
            InvalidInputError: `name` is invalid.
        """
        password = self.reset_password(name, role)
        role = self.list_roles()[normalize_login_name(clean_name(name))]
        return f"Sign in as {name} ({role.value}) with this password, which is shown only now: {password}"

    def set_password(self, name: str, password: str, role: Role | None = None) -> Credential:
        """Set a password, creating the login if necessary.

        Args:
            name: The login name.
            password: The new password, of at least `MIN_PASSWORD_LENGTH` characters.
            role: The new role. None keeps an existing login's role, and makes a new login an administrator.

        Returns:
            The stored credential.

        Raises:
            InvalidInputError: `password` is too short, or `name` is invalid.
        """
        if len(password) < MIN_PASSWORD_LENGTH:
            raise InvalidInputError(f"The password must have at least {MIN_PASSWORD_LENGTH} characters.")
        name = normalize_login_name(clean_name(name, "The login name"))
        credential = _hash_password(password)
        with self._write_lock:
            credentials = self._read_credentials()
            credential.role = role or credentials.get(name, credential).role
            self._write_credentials({**credentials, name: credential})
        return credential

    def set_role(self, name: str, role: Role) -> None:
        """Change a login's role, which applies to its sessions immediately.

        Args:
            name: The login name.
            role: The new role.

        Raises:
            InvalidInputError: The login does not exist.
        """
        with self._write_lock:
            credentials = self._read_credentials()
            credentials[_resolve_login_name(name, credentials)].role = role
            self._write_credentials(credentials)

    def remove_login(self, name: str) -> None:
        """Delete a login, which invalidates its sessions.

        Args:
            name: The login name.

        Raises:
            InvalidInputError: The login does not exist.
        """
        with self._write_lock:
            credentials = self._read_credentials()
            del credentials[_resolve_login_name(name, credentials)]
            self._write_credentials(credentials)

    def _read_credentials(self) -> dict[str, Credential]:
        # These messages omit the directory, because unauthenticated clients receive them.
        try:
            contents = _LoginsFile.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise StorageError(f"Cannot read {LOGINS_FILE} ({error.strerror}); check its permissions.") from error
        except ValidationError as error:
            raise CorruptDatabaseError(f"{LOGINS_FILE} is corrupt; delete it and run `fvedge login`.") from error
        if not 1 <= contents.format_version <= FORMAT_VERSION:
            raise StorageError(
                f"{LOGINS_FILE} has format version {contents.format_version}, expected {FORMAT_VERSION}; "
                "upgrade fvedge."
            )
        return contents.credentials

    def _write_credentials(self, credentials: dict[str, Credential]) -> None:
        contents = _LoginsFile(format=FORMAT_VERSION, logins=credentials)
        try:
            write_atomically(self._path, contents.model_dump_json(by_alias=True).encode(), 0o600)
        except OSError as error:
            raise StorageError(
                f"Cannot write {self._path} ({error.strerror}); check the permissions and the free disk space."
            ) from error


def normalize_login_name(name: str) -> str:
    """Remove differences of case and whitespace, which mobile keyboards introduce automatically.

    Args:
        name: The login name as typed.

    Returns:
        The key under which the login is stored.
    """
    return get_name_key(name).casefold()


def _resolve_login_name(name: str, credentials: dict[str, Credential]) -> str:
    if normalize_login_name(name) not in credentials:
        existing_names = ", ".join(sorted(credentials)) or "none"
        raise InvalidInputError(f"There is no login {name!r}; the logins are: {existing_names}.")
    return normalize_login_name(name)


def _hash_password(password: str, salt: str | None = None) -> Credential:
    salt = salt or secrets.token_hex(16)
    password_bytes = unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")
    return Credential(salt=salt, scrypt=hashlib.scrypt(password_bytes, salt=salt.encode(), n=2**14, r=8, p=5).hex())
