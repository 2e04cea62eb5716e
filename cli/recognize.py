"""The `identify` and `verify` commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fvedge.cli.options import (
    BackendOption,
    FpirOption,
    HomeOption,
    JsonOption,
    KeyOption,
    ModelOption,
    get_data_directory,
)
from fvedge.runtime.errors import FvedgeError

if TYPE_CHECKING:
    from fvedge.runtime import Decision, Recognizer

EXIT_ACCEPTED = 0
EXIT_REJECTED = 1
EXIT_ERROR = 2

app = typer.Typer()


@app.command("identify")
def identify_images(
    images: Annotated[list[Path], typer.Argument(help="Probe images, one attempt each.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
    model: ModelOption = None,
    backend: BackendOption = None,
    fpir: FpirOption = None,
) -> None:
    """Identify each image (1:N). Exits 0 if all are accepted, 1 if any is rejected, 2 on an error."""
    from fvedge.runtime import read_image

    home, exit_code = get_data_directory(home), EXIT_ACCEPTED
    with _open_recognizer(home, key_file, model, backend, fpir) as recognizer:
        if not len(recognizer.gallery):
            typer.echo(f"No person is enrolled in {home}.", err=True)
        for image in images:
            try:
                frame = read_image(image)
            except FvedgeError as error:
                typer.echo(error, err=True)
                exit_code = EXIT_ERROR
            else:
                exit_code = max(exit_code, _report_decision(recognizer, image, recognizer.identify(frame), as_json))
    raise typer.Exit(exit_code)


@app.command("verify")
def verify_image(
    name: str,
    image: Path,
    as_json: JsonOption = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
    model: ModelOption = None,
    backend: BackendOption = None,
    fpir: FpirOption = None,
) -> None:
    """Verify an image against one person's fingers (1:1). Exits 0 if accepted, 1 if rejected, 2 on an error."""
    from fvedge.runtime import read_image

    with _open_recognizer(get_data_directory(home), key_file, model, backend, fpir) as recognizer:
        raise typer.Exit(_report_decision(recognizer, image, recognizer.verify(name, read_image(image)), as_json))


def _open_recognizer(
    home: Path, key_file: Path | None, model: Path | None, backend: str | None, fpir: float | None
) -> "Recognizer":
    """Apply fvedge.toml. If `home` has no gallery, use one in memory, so that a mistyped path creates nothing."""
    from fvedge.runtime import Recognizer
    from fvedge.runtime.gallery import is_uninitialized
    from fvedge.service.config import load_config

    config = load_config(home).apply_overrides(backend=backend, fpir=fpir).door
    return Recognizer(
        None if is_uninitialized(home) else home,
        model=model,
        backend=config.backend,
        fpir=config.fpir,
        key=key_file,
        door_name=config.name,
        time_zone=config.time_zone,
        preload=False,
    )


def _report_decision(recognizer: "Recognizer", image: Path, decision: "Decision", as_json: bool) -> int:
    """Log and print a decision, and return its exit code."""
    from fvedge.runtime import Event

    recognizer.gallery.log.record(Event.of(decision, "from a file"))
    if as_json:
        typer.echo(json.dumps(_serialize_decision(image, decision)))
    elif decision:
        typer.echo(f"{typer.format_filename(image)}: {decision.person}, {decision.finger} (score {decision.score:.1f})")
    else:
        typer.echo(f"{typer.format_filename(image)}: rejected ({decision.reason.value}). {decision.reason.advice}")
    return EXIT_ACCEPTED if decision else EXIT_REJECTED


def _serialize_decision(image: Path, decision: "Decision") -> dict[str, Any]:
    """Return one line of `--json` output. The keys are a published format."""
    return {
        "image": str(image),
        "accepted": decision.accepted,
        "reason": decision.reason.value,
        "person": decision.person,
        "finger": decision.finger,
        "score": decision.score,
    }
