"""`fvedge enroll`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fvedge.cli.gallery import parse_person
from fvedge.cli.options import BackendOption, HomeOption, KeyOption, ModelOption, get_command_actor, get_data_directory
from fvedge.cli.sync import synchronize_around_command
from fvedge.runtime.errors import EnrollmentRejectedError, InvalidInputError

if TYPE_CHECKING:
    from fvedge.runtime import Finger, Recognizer
    from fvedge.runtime.enrollment import EnrollmentOptions

app = typer.Typer()


@app.command("enroll")
def run_enrollment(
    name: Annotated[str | None, typer.Argument(help="The person's name, or id:NUMBER.")] = None,
    images: Annotated[list[Path] | None, typer.Argument(help="Captures of one finger; three are recommended.")] = None,
    finger: Annotated[
        str | None, typer.Option("--finger", metavar="LABEL", help="The finger's label, such as 'right index'.")
    ] = None,
    camera_source: Annotated[
        str | None, typer.Option("--camera", metavar="SOURCE", help="Capture three placements from a camera.")
    ] = None,
    dataset_directory: Annotated[
        Path | None, typer.Option("--from", metavar="DATASET", help="Enroll every finger in a labeled directory.")
    ] = None,
    capture_count: Annotated[
        int, typer.Option("--captures", min=1, max=10, help="With --from, the number of images per finger.")
    ] = 3,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the finger that has the label, even with a different finger.")
    ] = False,
    allow_similar_name: Annotated[
        bool, typer.Option("--allow-similar-name", help="Create a person whose name nearly equals another person's.")
    ] = False,
    add_fingers: Annotated[
        bool, typer.Option("--add-fingers", help="With --from, add fingers to people who are already enrolled.")
    ] = False,
    allow_removed: Annotated[
        bool, typer.Option("--allow-removed", help="With --from, enroll the names of removed people again.")
    ] = False,
    home: HomeOption = None,
    key_file: KeyOption = None,
    model: ModelOption = None,
    backend: BackendOption = None,
) -> None:
    """Enroll a finger from images or a camera, or every finger of a dataset."""
    from fvedge.runtime import Recognizer
    from fvedge.runtime.enrollment import EnrollmentOptions

    source_count = bool(images) + (camera_source is not None) + bool(dataset_directory)
    if source_count != 1 or (name is None) != bool(dataset_directory):
        raise InvalidInputError("Expected exactly one input; pass NAME IMAGES, NAME --camera SOURCE or --from DATASET.")
    if dataset_directory and finger:
        raise InvalidInputError("--finger cannot be combined with --from, which reads the labels; omit --finger.")
    home, options = get_data_directory(home), EnrollmentOptions(replace, allow_similar_name, add_fingers, allow_removed)
    with (
        synchronize_around_command(home, key_file),
        Recognizer(home, model=model, backend=backend, key=key_file, preload=False) as recognizer,
        recognizer.gallery.acting_as(get_command_actor()),
    ):
        if dataset_directory:
            _enroll_dataset(recognizer, dataset_directory, capture_count, options)
        elif name is not None:
            if camera_source is None:
                enrolled_finger = _enroll_from_images(recognizer, images or [], name, finger, options)
            else:
                enrolled_finger = _enroll_from_camera(recognizer, home, camera_source, name, finger, options)
            typer.echo(f"Enrolled {enrolled_finger.person}: {enrolled_finger.label}.")


def _enroll_from_images(
    recognizer: "Recognizer", paths: list[Path], name: str, label: str | None, options: "EnrollmentOptions"
) -> "Finger":
    from fvedge.runtime import read_image

    report = recognizer.enroll_with_report(
        parse_person(recognizer.gallery, name),
        map(read_image, paths),
        label,
        replace=options.replace,
        allow_similar_name=options.allow_similar_name,
    )
    _print_unused_files({paths[index]: reason for index, reason in report.discarded_captures.items()})
    return report.finger


def _enroll_from_camera(
    recognizer: "Recognizer", home: Path, source: str, name: str, label: str | None, options: "EnrollmentOptions"
) -> "Finger":
    """Run a guided enrollment, through the service if that has the camera open."""
    from fvedge.runtime import Watch
    from fvedge.service.config import load_config
    from fvedge.service.console import enroll_through_service
    from fvedge.service.serve import open_camera

    def print_prompt(prompt: str) -> None:
        typer.echo(prompt, err=True)

    overrides = {"replace": options.replace, "allow_similar_name": options.allow_similar_name}
    if finger := enroll_through_service(recognizer.gallery, source, name, label, print_prompt, **overrides):
        return finger
    watch, previous_prompt = Watch(recognizer), None
    enrollment = watch.enroll(parse_person(recognizer.gallery, name), label, None, **overrides)
    with open_camera(load_config(home).apply_overrides(source=source).camera) as camera:
        for observation in watch.follow(camera):
            if not enrollment.is_active:
                break
            prompt = f"[{enrollment.capture_count}/{enrollment.required_capture_count}] {observation.prompt.text}"
            if prompt != previous_prompt:
                print_prompt(prompt)
                previous_prompt = prompt
    if enrollment.enrolled_finger is None:
        raise EnrollmentRejectedError(enrollment.error)
    return enrollment.enrolled_finger


def _enroll_dataset(
    recognizer: "Recognizer", directory: Path, capture_count: int, options: "EnrollmentOptions"
) -> None:
    from fvedge.evaluation.datasets import read_dataset

    dataset = read_dataset(directory)
    first_names = ", ".join(dataset.subjects[:3]) + (", …" if len(dataset.subjects) > 3 else "")
    typer.echo(f"The layout is {dataset.layout}, and its {len(dataset.subjects)} people are {first_names}")
    image_paths = {key: [sample.path for sample in samples] for key, samples in dataset.group_by_finger().items()}
    report = recognizer.enroll_files(image_paths, options, capture_count)
    unused_files = report.unused_files | dataset.unused_paths
    _print_unused_files(unused_files)
    for (name, label), error in report.rejected_fingers.items():
        typer.echo(f"Skipped {name}, {label}: {error}")
    for finger in report.unchanged_fingers:
        typer.echo(f"Unchanged {finger.person}, {finger.label}: The finger is already enrolled.")
    typer.echo(
        f"Enrolled {len(report.enrolled_fingers)} of {len(image_paths)} fingers; {len(report.unchanged_fingers)} "
        f"unchanged. Skipped fingers: {len(report.rejected_fingers)}. Skipped files: {len(unused_files)}."
    )
    if not (report.enrolled_fingers or report.unchanged_fingers):
        raise EnrollmentRejectedError(f"No finger in {directory} could be enrolled; see the causes above.")


def _print_unused_files(reasons: Mapping[Path, str]) -> None:
    """Print one line for the files of a directory that have the same reason."""
    groups = defaultdict(list)
    for path, reason in reasons.items():
        groups[path.parent, reason].append(path)
    for (_, reason), (first_path, *other_paths) in groups.items():
        file_names = ", ".join([str(first_path), *(path.name for path in other_paths)])
        typer.echo(f"Skipped {typer.format_filename(file_names)}: {typer.format_filename(reason)}")
