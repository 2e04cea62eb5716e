"""`fvedge export`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from fvedge.runtime.errors import InvalidInputError

app = typer.Typer()


@app.command("export")
def run_export(
    source: Annotated[
        Path | None, typer.Argument(help="A checkpoint or an ONNX model. By default, the bundled model.")
    ] = None,
    output_directory: Annotated[
        Path,
        typer.Option("--out", metavar="DIR", help="The output directory."),
    ] = Path("exported"),
    precision: Annotated[
        str | None,
        typer.Option("--precision", metavar="fp32|fp16|int8", help="Precision of the GPU graph. By default, fp32."),
    ] = None,
    frames_directory: Annotated[
        Path | None,
        typer.Option("--frames", metavar="DIR", help="Frames for calibration and validation. By default, synthetic."),
    ] = None,
    frame_size: Annotated[
        str, typer.Option("--frame-size", metavar="WIDTHxHEIGHT", help="The size of the frames that the bundle takes.")
    ] = "640x480",
    force: Annotated[bool, typer.Option("--force", help="Replace a different model in the output directory.")] = False,
) -> None:
    """Write a validated model.onnx, the bundle for other languages, and a TensorRT engine if TensorRT is installed."""
    if not (size_match := re.fullmatch(r"(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})", frame_size.strip())):
        raise InvalidInputError(f"--frame-size must be WIDTHxHEIGHT, such as 640x480, got {frame_size!r}.")
    size = int(size_match[1]), int(size_match[2])
    from fvedge.export import export_model
    from fvedge.runtime.utils.progress import show_elapsed_time

    with show_elapsed_time("Exporting"):
        result = export_model(source, output_directory, precision, frames_directory, force=force, frame_size=size)
    print(*result.report, sep="\n")
    for path in filter(None, [result.model, result.engine]):
        print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB).")
    if result.bundle:
        print(f"Wrote the bundle for {size[0]}x{size[1]} frames: see {result.bundle[-1]}.")
