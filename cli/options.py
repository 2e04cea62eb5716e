"""Options that several commands share. Each has an explicit name, independent of the parameter's name."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

HomeOption = Annotated[
    Path | None,
    typer.Option(
        "--home",
        envvar="FVEDGE_HOME",
        metavar="DIR",
        help="Data directory. Default: the platform's user data directory.",
    ),
]
KeyOption = Annotated[
    Path | None,
    typer.Option(
        "--key-file",
        envvar="FVEDGE_KEY_FILE",
        metavar="FILE",
        help="Gallery encryption key, if it is stored outside the data directory.",
    ),
]
BackendOption = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="NAME",
        help="Inference backend: cpu, cuda, or a list such as tensorrt,pycuda. Default: the fastest available.",
    ),
]
ModelOption = Annotated[
    Path | None, typer.Option("--model", metavar="FILE", help="A model.onnx to use instead of the bundled model.")
]
FpirOption = Annotated[
    float | None,
    typer.Option("--fpir", metavar="RATE", help="Target false positive identification rate. Default: 0.001."),
]
PassphraseOption = Annotated[
    Path | None,
    typer.Option(
        "--passphrase-file",
        metavar="FILE",
        help="File that contains the passphrase. Default: FVEDGE_PASSPHRASE, then a prompt or standard input.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def get_data_directory(home: Path | None) -> Path:
    """Resolve the data directory.

    Args:
        home: The value of `--home` or FVEDGE_HOME.

    Returns:
        `home`, or the platform's user data directory if it is None.
    """
    import platformdirs

    return home or platformdirs.user_data_path("fvedge")


def get_command_actor() -> str:
    """Return the actor that the log names for a command's changes: "command:" and the user, as seen before sudo."""
    import getpass

    try:
        return f"command:{os.environ.get('SUDO_USER') or getpass.getuser()}"
    except (KeyError, OSError):  # a container's user id may have no name
        return f"command:{os.getuid()}"


def read_passphrase(path: Path | None, *, is_new: bool = False) -> str:
    """Read a backup passphrase from the first available of: `path`, FVEDGE_PASSPHRASE, a prompt, standard input.

    Args:
        path: The value of `--passphrase-file`.
        is_new: Whether the prompt asks for confirmation.

    Returns:
        The passphrase, without the line ending of a file or of standard input.

    Raises:
        InvalidInputError: No passphrase was provided.
        OSError: `path` cannot be read.
    """
    from fvedge.runtime import InvalidInputError

    if path:
        return path.read_text("utf-8-sig", "surrogateescape").rstrip("\r\n")
    if passphrase := os.environ.get("FVEDGE_PASSPHRASE"):
        return passphrase
    if sys.stdin.isatty():
        return str(typer.prompt("Passphrase", hide_input=True, confirmation_prompt=is_new, err=True))
    if passphrase := sys.stdin.readline().rstrip("\r\n"):
        return passphrase
    raise InvalidInputError("A passphrase is required; specify --passphrase-file, or set FVEDGE_PASSPHRASE.")
