"""`fvedge doctor`: check the libraries, the cameras, the GPU, the model and the backends.

The runtime's libraries are imported inside the functions, after the library checks have passed.
"""

import platform
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING

from fvedge.diagnostics import packages
from fvedge.runtime.utils.board import get_board_name, is_jetson, is_raspberry_pi

if TYPE_CHECKING:
    from fvedge.runtime.inference import InferencePipeline, Model


class Status(Enum):
    """The outcome of a check. The values appear in the output. Only ERROR prevents correct operation."""

    OK = "ok"
    ABSENT = "absent"
    ERROR = "fault"


@dataclass(frozen=True)
class CheckResult:
    """One line of the report.

    Attributes:
        component: What was checked.
        status: The outcome.
        message: What was found.
        fix: The corrective action, if there is one.
    """

    component: str
    status: Status
    message: str
    fix: str | None = None

    def to_json(self) -> dict[str, str | None]:
        """Return the object that `fvedge doctor --json` prints. The keys are a published interface."""
        return {"topic": self.component, "state": self.status.value, "text": self.message, "fix": self.fix}

    def __str__(self) -> str:
        fix_line = f"\n{'':<20}fix: {self.fix}" if self.fix else ""
        return f"{self.status.value:<7}{self.component:<13}{self.message}{fix_line}"


def run_checks(model_path: Path | None = None, backend: str | None = None) -> Iterator[CheckResult]:
    """Check this machine. If a required library fails to import, only the libraries are checked.

    Args:
        model_path: The model to load. Defaults to the bundled model.
        backend: The backend option, as `Extractor` accepts it.

    Yields:
        The result of each check.
    """
    board_name = get_board_name()
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    yield CheckResult("machine", Status.OK, f"{board_name}, {system}" if board_name else system)
    yield from _check_libraries()
    if not any(map(packages.find_import_error, packages.CONFLICTING_PACKAGES)):
        yield from _check_cameras()
        yield _check_gpu()
        yield from _check_runtime(model_path, backend)


def _check_libraries() -> Iterator[CheckResult]:
    for module, distributions in packages.CONFLICTING_PACKAGES.items():
        versions = packages.get_installed_versions(distributions)
        installed = " and ".join(map(" ".join, versions.items()))
        if error := packages.find_import_error(module):
            yield CheckResult(module, Status.ERROR, f"import failed: {error}", packages.get_repair_command(module))
        elif len(versions) > 1:
            message = f"{installed} overwrite each other's files"
            yield CheckResult(module, Status.ERROR, message, packages.get_repair_command(module))
        else:
            yield CheckResult(module, Status.OK, installed or "installed without pip")
    for name, version in packages.get_installed_versions(packages.GPU_PACKAGES).items():
        yield CheckResult("GPU library", Status.OK, f"{name} {version}")


def _check_cameras() -> Iterator[CheckResult]:
    from fvedge.runtime.video import GSTREAMER_PROGRAM, RPICAM_PROGRAM, find_cameras

    cameras = find_cameras()
    for camera in cameras:
        if camera.description is None:
            fix = "add this user to the group video"
            yield CheckResult("camera", Status.ABSENT, f"{camera.source} cannot be opened", fix)
        else:
            yield CheckResult("camera", Status.OK, f"{camera.source} ({camera.description})")
    if not cameras:
        fix = "connect a camera, or pass a URL or a video file to --camera"
        yield CheckResult("camera", Status.ABSENT, "no video capture device was found", fix)
    for is_board, program, package in (
        (is_raspberry_pi(), RPICAM_PROGRAM, "rpicam-apps"),
        (is_jetson(), GSTREAMER_PROGRAM, "gstreamer1.0-tools gstreamer1.0-plugins-base nvidia-l4t-gstreamer"),
    ):
        if is_board and not shutil.which(program):
            yield CheckResult("camera", Status.ABSENT, f"CSI cameras require {program}", f"sudo apt install {package}")


def _check_gpu() -> CheckResult:
    from fvedge.runtime.inference import NO_GPU_REASON, find_gpu

    if gpu := find_gpu():
        message = f"{gpu.name}, compute capability {gpu.compute_capability}, driver for CUDA {gpu.cuda_version}"
        return CheckResult("GPU", Status.OK, message)
    fix = "if a GPU is present, install its driver and run `fvedge setup-gpu`"
    return CheckResult("GPU", Status.ABSENT, NO_GPU_REASON, fix)


def _check_runtime(model_path: Path | None, backend: str | None) -> Iterator[CheckResult]:
    from fvedge.runtime.accelerator import create_extractor
    from fvedge.runtime.errors import FvedgeError
    from fvedge.runtime.inference import Model

    try:
        model = Model.load(model_path)
        yield CheckResult("model", Status.OK, f"{model.digest[:12]}, {model.precision}; matches its test vector")
        yield _check_cpu_graph(model)
        pipeline = create_extractor(model, backend).pipeline
    except FvedgeError as error:
        yield CheckResult("runtime", Status.ERROR, str(error))
        return
    with closing(pipeline):
        for stage in pipeline.stages:
            yield from _describe_stage(pipeline, stage)


def _check_cpu_graph(model: "Model") -> CheckResult:
    from fvedge.runtime.inference import CPU_GRAPH_KEY

    if model.uses_cpu_graph:
        return CheckResult("CPU graph", Status.OK, "the model's optimized graph is in use")
    cause = "failed validation on this ONNX Runtime" if CPU_GRAPH_KEY in model.metadata else "is not in the model"
    message = f"the optimized graph {cause}, so the CPU runs the slower standard graph"
    return CheckResult("CPU graph", Status.ABSENT, message, "create the model again with `fvedge export`")


def _describe_stage(pipeline: "InferencePipeline", stage: str) -> Iterator[CheckResult]:
    from fvedge.runtime.inference import find_gpu, registry, tensorrt_backend

    selector = pipeline.stages[stage]
    if find_gpu() is None:
        yield CheckResult(stage, Status.OK, f"{selector.name}, on the CPU")
        return
    messages = selector.status_messages
    memory_suffix = f" on {pipeline.memory_name}" if selector.name == tensorrt_backend.Engine.name else ""
    default_reason = "no GPU backend is both usable and faster" if messages else "no separate GPU backend is requested"
    reason = messages.get(selector.name, default_reason)
    yield CheckResult(stage, Status.OK, f"{selector.name}{memory_suffix}: {reason}")
    for name, message in messages.items():
        if name != selector.name:
            spec = registry.BACKENDS[name]
            is_fixable = name not in selector.validated_names and (spec.supports_jetson or not is_jetson())
            fix = spec.install_hint if is_fixable else None
            yield CheckResult(stage, Status.ABSENT, f"{name} is not used: {message}", fix)
