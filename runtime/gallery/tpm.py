"""Sealing the gallery key to a TPM 2.0, with tpm2-tools."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fvedge.runtime.errors import DecryptionError
from fvedge.runtime.gallery.format1 import pack_blobs, unpack_blobs

TCTI_VARIABLE = "TPM2TOOLS_TCTI"
DEVICE_PATH = Path("/dev/tpmrm0")
_TIMEOUT_S = 60
# The TPM derives the same primary key from the same template, so these arguments must never change. Without `noda`,
# each power cut would count towards the TPM's dictionary attack lockout.
_PRIMARY_ATTRIBUTES = "restricted|decrypt|fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda"
_PRIMARY_TEMPLATE = ("-C", "o", "-g", "sha256", "-G", "ecc256:null:aes128cfb", "-a", _PRIMARY_ATTRIBUTES)
_SEALED_ATTRIBUTES = "fixedtpm|fixedparent|userwithauth|noda"
_OBJECT_ARGUMENTS = ("-C", "primary", "-u", "public", "-r", "private")


def is_tpm_available() -> bool:
    """Return whether this process can access a TPM, or the environment names one."""
    return bool(os.environ.get(TCTI_VARIABLE)) or os.access(DEVICE_PATH, os.R_OK | os.W_OK)


def seal_secret(secret: bytes) -> bytes:
    """Encrypt a secret so that only this device's TPM can decrypt it. Nothing is stored in the TPM.

    Args:
        secret: At most 128 bytes.

    Returns:
        The input of `unseal_secret`.

    Raises:
        DecryptionError: tpm2-tools is not installed, or the TPM failed.
    """
    with _create_primary_key() as directory:
        _run_tool(directory, "create", *_OBJECT_ARGUMENTS, "-a", _SEALED_ATTRIBUTES, "-i", "-", input_data=secret)
        sealed_secret = pack_blobs((directory / name).read_bytes() for name in ("public", "private"))
    if unseal_secret(sealed_secret) != secret:
        raise DecryptionError("the TPM returned a different secret")
    return sealed_secret


def unseal_secret(sealed_secret: bytes) -> bytes:
    """Decrypt the output of `seal_secret`.

    Args:
        sealed_secret: The public and private parts of the sealed object.

    Returns:
        The secret.

    Raises:
        DecryptionError: tpm2-tools is not installed, the TPM is inaccessible or another one, or the input is corrupt.
    """
    with _create_primary_key() as directory:
        for name, data in zip(("public", "private"), unpack_blobs(sealed_secret), strict=False):
            (directory / name).write_bytes(data)
        _run_tool(directory, "load", *_OBJECT_ARGUMENTS, "-c", "sealed")
        return _run_tool(directory, "unseal", "-c", "sealed")


@contextmanager
def _create_primary_key() -> Iterator[Path]:
    """Yield a directory for the tools' context files, in memory if possible so that a full disk has no effect."""
    shared_memory = "/dev/shm"
    with tempfile.TemporaryDirectory(dir=shared_memory if os.access(shared_memory, os.W_OK) else None) as name:
        _run_tool(Path(name), "createprimary", *_PRIMARY_TEMPLATE, "-c", "primary")
        yield Path(name)


def _run_tool(directory: Path, tool: str, *arguments: str, input_data: bytes = b"") -> bytes:
    environment = os.environ | {TCTI_VARIABLE: os.environ.get(TCTI_VARIABLE) or f"device:{DEVICE_PATH}"}

    def run_command(*command: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            command, input=input_data, capture_output=True, cwd=directory, env=environment, timeout=_TIMEOUT_S
        )

    try:
        result = run_command(f"tpm2_{tool}", *arguments)
        if os.environ.get(TCTI_VARIABLE, "").startswith(("swtpm", "mssim")):  # A simulator has no resource manager.
            run_command("tpm2_flushcontext", "--transient-object")
    except FileNotFoundError:
        raise DecryptionError("tpm2-tools is not installed") from None
    except subprocess.TimeoutExpired:
        raise DecryptionError(f"tpm2_{tool} timed out after {_TIMEOUT_S} s") from None
    if result.returncode:
        first_line = result.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise DecryptionError(f"tpm2_{tool} failed: {first_line}")
    return result.stdout
