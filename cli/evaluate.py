"""`fvedge evaluate` and `fvedge inspect`."""

from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import typer

from fvedge.cli.options import BackendOption, FpirOption, ModelOption

app = typer.Typer()


@app.command("evaluate")
def evaluate_datasets(
    dataset_paths: Annotated[list[Path], typer.Argument(metavar="DATASET...", help="A directory of labeled images.")],
    model_path: ModelOption = None,
    backend: BackendOption = None,
    split: Annotated[
        Literal["test", "train", "all"],
        typer.Option("--people", help="The split to evaluate. Test subjects have a number that is a multiple of 5."),
    ] = "test",
    fpir: FpirOption = None,
    contrast: Annotated[
        float, typer.Option("--contrast", help="Scale the contrast of every image by this factor, in (0, 1].")
    ] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each dataset.")] = False,
    scores_path: Annotated[Path | None, typer.Option("--scores", help="Write all scores to this CSV file.")] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", help="Write DET curves and worst cases to this HTML file. Requires fvedge[report]."),
    ] = None,
) -> None:
    """Measure 1:1 and 1:N error rates on labeled images."""
    from fvedge.evaluation.accuracy import evaluate_dataset
    from fvedge.evaluation.accuracy_report import format_summary_text, write_html_report
    from fvedge.evaluation.datasets import Split, read_dataset
    from fvedge.evaluation.reporting import check_report_dependencies
    from fvedge.evaluation.serialization import format_summary_json, write_scores_csv
    from fvedge.runtime.errors import InvalidInputError
    from fvedge.runtime.extraction import Extractor
    from fvedge.runtime.inference import Model
    from fvedge.runtime.matching import DEFAULT_FPIR

    for option, path in (("--scores", scores_path), ("--report", report_path)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise InvalidInputError(f"{option} must be a file in an existing directory, got {path}.")
    if report_path:
        check_report_dependencies()
    fpir = DEFAULT_FPIR if fpir is None else fpir
    datasets = [read_dataset(path) for path in dataset_paths]
    with closing(Extractor(Model.load(model_path), backend)) as extractor:
        evaluations = []
        for dataset in datasets:
            evaluations.append(evaluate_dataset(extractor, dataset, Split(split), fpir, contrast, backend))
            summary = evaluations[-1].summary
            print(format_summary_json(summary) if as_json else format_summary_text(summary) + "\n", flush=True)
        if scores_path:
            write_scores_csv(evaluations, scores_path)
        if report_path:
            write_html_report(evaluations, extractor, report_path)


@app.command("inspect")
def inspect_frames(
    image_path: Annotated[
        Path | None, typer.Argument(metavar="[IMAGE]", help="An image file. Omit it to use --camera.")
    ] = None,
    camera_source: Annotated[
        str | None, typer.Option("--camera", metavar="SOURCE", help="A camera, URL, video file or image directory.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Update the output for every frame, until Ctrl-C.")] = False,
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="The PNG file to write.")] = Path(
        "stages.png"
    ),
    model_path: ModelOption = None,
    backend: BackendOption = None,
) -> None:
    """Render each processing stage, to adjust a sensor. Exits with 1 if the frame is unusable."""
    from fvedge.diagnostics.inspection import write_stage_images
    from fvedge.runtime import Camera, read_image
    from fvedge.runtime.errors import InvalidInputError
    from fvedge.runtime.extraction import Extractor
    from fvedge.runtime.inference import Model

    if (image_path is None) == (camera_source is None):
        raise InvalidInputError(
            f"Expected exactly one of IMAGE and --camera, got {'both' if image_path else 'neither'}."
        )
    overwrites_input = image_path and output_path.resolve() == image_path.resolve()
    if output_path.suffix.lower() != ".png" or not output_path.parent.is_dir() or overwrites_input:
        raise InvalidInputError(
            f"--out must be a .png file in an existing directory and differ from IMAGE, got {output_path}."
        )
    with closing(Extractor(Model.load(model_path), backend)) as extractor:
        if image_path:
            is_usable = write_stage_images(extractor, [read_image(image_path)], output_path)
        else:
            with Camera(str(camera_source)) as camera:
                is_usable = write_stage_images(extractor, chain([camera.read()], camera if follow else []), output_path)
    print(f"Wrote {output_path}.")
    raise typer.Exit(0 if is_usable else 1)
