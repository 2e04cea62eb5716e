"""`fvedge bench`, `fvedge doctor` and `fvedge setup-gpu`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fvedge.cli.options import BackendOption, JsonOption, ModelOption

app = typer.Typer()


@app.command("bench")
def measure_latency(
    finger_count: Annotated[
        int, typer.Option("--fingers", min=8, max=200_000, help="Number of enrolled fingers.")
    ] = 4000,
    attempt_count: Annotated[
        int, typer.Option("--tries", min=1, max=1_000_000, help="Number of timed attempts for each row.")
    ] = 1000,
    frames_directory: Annotated[
        Path | None,
        typer.Option(
            "--frames", metavar="DIRECTORY", help="A dataset to use instead of synthetic fingers, as for evaluate."
        ),
    ] = None,
    model: ModelOption = None,
    backend: BackendOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure 1:N identification latency on one core, by stage, against ONNX Runtime and PyTorch baselines."""
    from fvedge.diagnostics.cpu_affinity import pin_to_one_core

    pin_to_one_core()  # must precede the import of the numerical libraries
    from fvedge.evaluation.benchmark import run_benchmark

    report = run_benchmark(finger_count, attempt_count, model, backend, frames_directory)
    print(json.dumps(report.to_json(), indent=2) if as_json else report)


@app.command("doctor")
def check_system(model: ModelOption = None, backend: BackendOption = None, as_json: JsonOption = False) -> None:
    """Check the libraries, cameras and GPU, and show the backend of each stage. Exits 2 if a check fails."""
    from fvedge.diagnostics.doctor import Status, run_checks

    results = list(run_checks(model, backend))
    print(json.dumps([result.to_json() for result in results], indent=2) if as_json else "\n".join(map(str, results)))
    if any(result.status is Status.ERROR for result in results):
        raise typer.Exit(2)


@app.command("setup-gpu")
def install_gpu_packages(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the commands without running them.")] = False,
) -> None:
    """Install the GPU packages for this desktop or Jetson, replacing the conflicting CPU packages."""
    from fvedge.diagnostics.gpu_setup import detect_install_plan

    plan = detect_install_plan()
    if dry_run:
        print(*map(shlex.join, plan.generate_commands("wheels")), sep="\n")
    else:
        plan.run_commands()
        print("The GPU packages are installed; run `fvedge doctor` to see the backend of each stage.")
