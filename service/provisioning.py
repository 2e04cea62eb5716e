"""Device provisioning for `fvedge setup`: data directory, gallery key, first login and TLS certificate."""

import grp
import json
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fvedge.runtime import ConfigurationError, DecryptionError, Gallery
from fvedge.runtime.gallery import home_key, is_uninitialized, tpm
from fvedge.runtime.utils.files import write_atomically
from fvedge.runtime.video import list_cameras
from fvedge.service.config import CONFIG_FILE_NAME, ConsoleConfig, is_loopback, load_config, parse_config
from fvedge.service.console import (
    LoginStore,
    build_console_url,
    compute_certificate_digest,
    ensure_certificate,
    get_host_names,
)
from fvedge.service.system_files import TPM_GROUP, StatusCallback, render_template, run_system_command

_SEALED_KEY_STATUS = (
    "The gallery key is sealed to this device's TPM. If the TPM is cleared or the board is replaced, only a backup "
    "survives; write one regularly with `fvedge gallery backup`."
)
_UNSEALED_KEY_STATUS = (
    "The gallery key is in the data directory, because no TPM is accessible or the gallery already existed. "
    "Anyone with a copy of the directory can decrypt it."
)


def select_service_account(user_name: str | None, *, is_system_install: bool) -> pwd.struct_passwd:
    """Select the account that runs the service.

    If it is not the current account, `HOME` is set to its home directory, so that the default data directory is the
    one that this account's own commands use.

    Args:
        user_name: Name of the account. None selects the user who ran sudo, or else the current user.
        is_system_install: Whether the unit will be installed in the system's unit directory.

    Returns:
        The account's entry in the password database.

    Raises:
        ConfigurationError: The account does not exist, or the operation requires root.
    """
    effective_uid = os.geteuid()
    is_root = effective_uid == 0
    if is_system_install and not is_root:
        raise ConfigurationError("Installing the service requires root; run this with sudo, or pass --unit-folder.")
    user_name = user_name or (os.environ.get("SUDO_USER") if is_root else None)
    try:
        account = pwd.getpwnam(user_name) if user_name else pwd.getpwuid(effective_uid)
    except KeyError as error:
        raise ConfigurationError(f"User {user_name} does not exist; pass an existing user with --user.") from error
    if account.pw_uid != effective_uid:
        if not is_root:
            raise ConfigurationError(f"Setting up the service for user {user_name} requires root; run this with sudo.")
        os.environ["HOME"] = account.pw_dir
    return account


def initialize_home(
    home: Path,
    account: pwd.struct_passwd,
    *,
    key_file: Path | None,
    camera_source: str | None,
    listen_address: str,
    report_status: StatusCallback,
) -> None:
    """Create the gallery, `fvedge.toml`, the certificate and the first login. Existing files are kept.

    Without `key_file`, the key of a new gallery is sealed to the TPM if there is one.

    Args:
        home: Data directory.
        account: Owner of the new files.
        key_file: Gallery key, if it is stored outside `home`.
        camera_source: Value of `camera.source`. None selects the first camera found.
        listen_address: Value of `console.host`.
        report_status: Called with each line for the user, including the first password.

    Raises:
        ConfigurationError: `account` cannot read this installation, a setting is invalid, or the TPM
            fails.
        StorageError: The gallery cannot be created or opened.
    """
    config_path = home / CONFIG_FILE_NAME
    values = {"camera": camera_source or next(map(str, list_cameras()), "0"), "listen": listen_address}
    toml_values = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
    config_content = render_template(CONFIG_FILE_NAME, toml_values)
    parse_config(config_content, config_path)  # A later run would keep an invalid file.
    secret, sealed_secret = (None, None) if key_file else _prepare_sealed_key(home)  # `account` may lack TPM access.
    with _switch_effective_user(account):
        if not all(os.access(path, os.R_OK, effective_ids=True) for path in (os.__file__, __file__)):
            raise ConfigurationError(
                f"User {account.pw_name} cannot read this Python or fvedge installation, so the service cannot start; "
                "install both in a readable location, or pass another --user."
            )
        if sealed_secret:
            home_key.write_sealed_key(home, sealed_secret)
        Gallery(home, key=key_file or secret).close()
        if not key_file:
            report_status(_SEALED_KEY_STATUS if secret else _UNSEALED_KEY_STATUS)
        if config_path.exists():
            report_status(f"Kept the existing {config_path}; edit it to change the camera or the console address.")
        else:
            write_atomically(config_path, config_content, 0o600)
            report_status(f"Wrote the configuration to {config_path}.")
        _initialize_console(home, load_config(home).console, report_status)
    if secret:
        _grant_tpm_access(account, report_status)


def _prepare_sealed_key(home: Path) -> tuple[bytes | None, bytes | None]:
    """Return the secret if the gallery uses the TPM, and the sealed secret if it is new."""
    if (home / home_key.SEALED_KEY_FILE).exists():
        return home_key.read_sealed_key(home), None
    if not (is_uninitialized(home) and tpm.is_tpm_available()) or (home / home_key.KEY_FILE).exists():
        return None, None
    secret = home_key.generate_key()
    try:
        return secret, tpm.seal_secret(secret)
    except DecryptionError as error:
        raise ConfigurationError(
            f"Cannot seal the gallery key to the TPM ({error}); correct that, or pass a key with --key-file."
        ) from None


def _grant_tpm_access(account: pwd.struct_passwd, report_status: StatusCallback) -> None:
    """Add the account to the group of the TPM device, so that its commands can unseal the key."""
    if os.geteuid() != 0 or account.pw_uid == 0 or os.environ.get(tpm.TCTI_VARIABLE):
        return
    if tpm.DEVICE_PATH.group() != TPM_GROUP:
        raise ConfigurationError(
            f"{tpm.DEVICE_PATH} does not belong to the group {TPM_GROUP}; run `udevadm trigger`, then setup again."
        )
    if account.pw_name not in grp.getgrnam(TPM_GROUP).gr_mem:
        run_system_command("usermod", "--append", "--groups", TPM_GROUP, account.pw_name)
        report_status(f"Added {account.pw_name} to the group {TPM_GROUP}. Log in again before using the gallery.")


def _initialize_console(home: Path, config: ConsoleConfig, report_status: StatusCallback) -> None:
    """Create the console's certificate and first login, unless they exist."""
    logins = LoginStore(home)
    report_status(f"The console is at {build_console_url(config, config.port)}")
    if config.certificate is None:
        certificate_path = ensure_certificate(home, get_host_names(config))
        if not is_loopback(config.host):
            digest = compute_certificate_digest(certificate_path)
            report_status(f"Browsers warn once about the self-signed certificate. Its SHA-256 is {digest}")
    if logins.list_names():
        report_status("Kept the existing console logins; `fvedge login` generates a new password.")
    else:
        report_status(logins.issue_password())


@contextmanager
def _switch_effective_user(account: pwd.struct_passwd) -> Iterator[None]:
    original_uid, original_gid = os.geteuid(), os.getegid()
    if original_uid != account.pw_uid:
        os.setegid(account.pw_gid)
        os.seteuid(account.pw_uid)
    try:
        yield
    finally:
        os.seteuid(original_uid)
        os.setegid(original_gid)
