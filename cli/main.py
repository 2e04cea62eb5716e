"""The `fvedge` entry point. Each command imports its dependencies when it runs, so that startup is fast."""

import os
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from fvedge.cli import access, diagnostics, enroll, evaluate, export, gallery, privacy, recognize, service, sync, train

app = typer.Typer(
    help="Finger-vein recognition for access-control devices.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (service, enroll, recognize, gallery, access, sync, evaluate, train, export, diagnostics, privacy):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fvedge {version('fvedge')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Declare the options that precede the command name."""


def main() -> None:
    """Run the command in `sys.argv`. Every error exits with status 2, because status 1 means a rejected finger."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # read when cv2 is imported; its log duplicates the errors
    try:
        _run_command()
    except BrokenPipeError:
        _exit_with_error("")  # as after `| head`, which needs no message
    except OSError as error:
        path_suffix = f" ({error.filename})" if error.filename else ""
        _exit_with_error(f"{error.strerror or error}{path_suffix}; check the path, its permissions and the disk.\n")
    except Exception as error:
        import traceback

        from fvedge.runtime.errors import FvedgeError

        _exit_with_error(f"{error}\n" if isinstance(error, FvedgeError) else traceback.format_exc())


def _run_command() -> None:
    try:
        app()
    except SystemExit as exit_request:
        # Typer exits with status 1 after a closed pipe or an aborted prompt.
        if isinstance(exit_request.__context__, BrokenPipeError | typer.Abort):
            _exit_with_error("")
        if sys.stdout:
            sys.stdout.flush()
        raise


def _exit_with_error(message: str) -> NoReturn:
    """Write `message` to stderr and exit with status 2, even if an output stream is not writable."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, message)):
        try:
            if stream:
                stream.write(text)
                stream.flush()
        except OSError:
            with suppress(OSError):  # discard the buffer, which the interpreter would try to flush again
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(2)
