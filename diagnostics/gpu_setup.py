"""`fvedge setup-gpu`: install the GPU packages for this machine, and remove the CPU packages that conflict."""

import importlib.util
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fvedge.diagnostics.packages import CONFLICTING_PACKAGES, get_installed_versions
from fvedge.runtime.errors import ConfigurationError, MissingDependencyError
from fvedge.runtime.inference import NO_GPU_REASON, Gpu, find_gpu
from fvedge.runtime.utils.board import is_jetson

MIN_COMPUTE_CAPABILITY = 7.5  # TensorRT 11 needs Turing
MAX_FAISS_COMPUTE_CAPABILITY = 9.0  # the wheel has no code for later GPUs
MIN_DESKTOP_CUDA_VERSION = (12, 2)  # driver 535
MIN_JETSON_CUDA_VERSION = (12, 6)  # JetPack 6.1; JetPack 6.0 has TensorRT 8.6

_PIP_COMMAND = [sys.executable, "-m", "pip"]
_JETPACK_TENSORRT = Path(f"/usr/lib/python{sysconfig.get_python_version()}/dist-packages/tensorrt")


@dataclass(frozen=True)
class InstallPlan:
    """Changes to the current Python environment.

    Attributes:
        requirements: pip requirements to install.
        replacements: For a key of CONFLICTING_PACKAGES, the requirement that replaces its current distribution.
        system_package: A package directory of the system Python, to link into this environment.
    """

    requirements: tuple[str, ...]
    replacements: dict[str, str]
    system_package: Path | None = None

    def generate_commands(self, download_directory: str) -> Iterator[list[str]]:
        """Yield the argument list of each command.

        Replacements are downloaded to `download_directory` before anything is uninstalled, so that a network failure
        leaves a working environment.
        """
        if not importlib.util.find_spec("pip"):  # uv and pipx create environments without it
            yield [sys.executable, "-m", "ensurepip"]
        if self.system_package:
            link_path = Path(sysconfig.get_path("purelib"), self.system_package.name)
            yield ["ln", "-sfn", str(self.system_package), str(link_path)]
        if self.requirements:
            yield [*_PIP_COMMAND, "install", *self.requirements]
        if replacements := list(self.replacements.values()):
            yield [*_PIP_COMMAND, "download", "--only-binary=:all:", "--dest", download_directory, *replacements]
            conflicts = (name for module in self.replacements for name in CONFLICTING_PACKAGES[module])
            if installed_conflicts := get_installed_versions(conflicts):
                yield [*_PIP_COMMAND, "uninstall", "--yes", *installed_conflicts]
            yield [*_PIP_COMMAND, "install", "--no-index", "--find-links", download_directory, *replacements]

    def run_commands(self) -> None:
        """Run the commands, with their output redirected to stderr.

        Raises:
            MissingDependencyError: A command failed.
        """
        with tempfile.TemporaryDirectory() as download_directory:
            for command in self.generate_commands(download_directory):
                if exit_code := subprocess.run(command, stdout=2, check=False).returncode:
                    raise MissingDependencyError(
                        f"`{shlex.join(command)}` failed with exit code {exit_code}; fix the error above, and retry."
                    )


def create_install_plan(gpu: Gpu, on_jetson: bool, architecture: str) -> InstallPlan:
    """Select the GPU packages for a platform.

    Args:
        gpu: The GPU and its driver.
        on_jetson: Whether the platform is a Jetson rather than a desktop.
        architecture: The CPU architecture, as `platform.machine` returns it.

    Raises:
        ConfigurationError: The GPU or its driver is too old.
    """
    if (compute_capability := float(gpu.compute_capability)) < MIN_COMPUTE_CAPABILITY:
        raise ConfigurationError(
            f"{gpu.name} has compute capability {gpu.compute_capability}, expected at least {MIN_COMPUTE_CAPABILITY} "
            "(Turing); nothing was installed, and fvedge runs on the CPU."
        )
    min_major, min_minor = MIN_JETSON_CUDA_VERSION if on_jetson else MIN_DESKTOP_CUDA_VERSION
    if (gpu.cuda_version, gpu.cuda_minor_version) < (min_major, min_minor):
        raise ConfigurationError(
            f"The driver supports CUDA {gpu.cuda_version}.{gpu.cuda_minor_version}, expected at least "
            f"{min_major}.{min_minor}; install {'JetPack 6.1' if on_jetson else 'driver 535'} or later."
        )
    cuda_version = min(gpu.cuda_version, 13)
    bindings = f"cuda-bindings=={cuda_version}.*"
    if on_jetson:  # JetPack provides TensorRT, and there is no FAISS-GPU wheel
        requirements = (bindings, "onnxruntime<1.24") if cuda_version == 12 else (bindings,)
        return InstallPlan(requirements, {}, None if importlib.util.find_spec("tensorrt") else _JETPACK_TENSORRT)
    replacements = {}
    if architecture == "x86_64" and compute_capability <= MAX_FAISS_COMPUTE_CAPABILITY:
        replacements["faiss"] = "faiss-gpu"
    if architecture == "x86_64" and cuda_version == 13:  # the current onnxruntime-gpu wheel requires CUDA 13
        replacements["onnxruntime"] = "onnxruntime-gpu[cuda,cudnn]"
    return InstallPlan((bindings, f"tensorrt-cu{cuda_version}"), replacements)


def detect_install_plan() -> InstallPlan:
    """Select the GPU packages for this machine.

    Raises:
        ConfigurationError: There is no GPU, it or its driver is too old, or JetPack's TensorRT is missing.
    """
    gpu = find_gpu()
    if gpu is None:
        raise ConfigurationError(f"Nothing was installed, because {NO_GPU_REASON}; install the driver first.")
    plan = create_install_plan(gpu, is_jetson(), platform.machine())
    if plan.system_package and not plan.system_package.is_dir():
        raise MissingDependencyError(
            f"{plan.system_package} does not exist; run `sudo apt install nvidia-jetpack`, and use JetPack's Python."
        )
    return plan
