import subprocess
import sys
import zipfile

import pytest
from helpers import run_fvedge

from fvedge.diagnostics import gpu_setup
from fvedge.diagnostics.gpu_setup import InstallPlan, create_install_plan
from fvedge.runtime.errors import ConfigurationError, MissingDependencyError
from fvedge.runtime.inference import Gpu, find_gpu


def write_fake_faiss_wheel(directory, distribution_name):
    stem = f"{distribution_name.replace('-', '_')}-1"
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("faiss/__init__.py", f"print({distribution_name!r})")
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {distribution_name}\nVersion: 1\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.skipif(bool(find_gpu()), reason="a GPU is present")
def test_setup_gpu_fails_without_gpu():
    process = run_fvedge("setup-gpu")
    assert process.returncode == 2
    assert "no NVIDIA GPU" in process.stderr


@pytest.mark.parametrize(
    ("gpu", "architecture", "expected_cuda_version", "expected_replacements"),
    [
        (Gpu("RTX 2060", "7.5", 12, 2), "x86_64", 12, {"faiss"}),
        (Gpu("H100", "9.0", 14, 0), "x86_64", 13, {"faiss", "onnxruntime"}),
        (Gpu("RTX 5090", "12.0", 13, 0), "x86_64", 13, {"onnxruntime"}),
        (Gpu("GH200", "9.0", 13, 0), "aarch64", 13, set()),
    ],
)
def test_desktop_plan_has_only_usable_wheels(gpu, architecture, expected_cuda_version, expected_replacements):
    plan = create_install_plan(gpu, False, architecture)
    assert plan.requirements == (f"cuda-bindings=={expected_cuda_version}.*", f"tensorrt-cu{expected_cuda_version}")
    assert plan.replacements.keys() == expected_replacements


@pytest.mark.parametrize("cuda_version", [12, 13])
def test_jetson_plan_keeps_jetpack_tensorrt(cuda_version):
    plan = create_install_plan(Gpu("Orin", "8.7", cuda_version, 6), True, "aarch64")
    assert f"cuda-bindings=={cuda_version}.*" in plan.requirements
    assert not plan.replacements
    assert "tensorrt" not in " ".join(plan.requirements)


@pytest.mark.parametrize(
    ("gpu", "on_jetson", "expected_message"),
    [
        (Gpu("GTX 1080", "6.1", 12, 8), False, "compute capability 6.1"),
        (Gpu("RTX 3060", "8.6", 12, 0), False, "driver 535"),
        (Gpu("Orin", "8.7", 12, 2), True, "JetPack 6.1"),
    ],
)
def test_install_plan_rejects_unsupported_platform(gpu, on_jetson, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        create_install_plan(gpu, on_jetson, "x86_64")


def test_install_plan_bootstraps_missing_pip(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    commands = InstallPlan(("cuda-bindings",), {}).generate_commands("wheels")
    assert [command[2] for command in commands] == ["ensurepip", "pip"]


def test_install_plan_downloads_before_uninstalling(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = str(tmp_path / "venv" / "bin" / "python")
    monkeypatch.setattr(gpu_setup, "_PIP_COMMAND", [sys.executable, "-m", "pip", "--python", python])
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    def get_faiss_distribution():
        return subprocess.check_output([python, "-c", "import faiss"], text=True).strip()

    write_fake_faiss_wheel(tmp_path, "faiss-cpu")
    InstallPlan(("faiss-cpu",), {}).run_commands()
    replacement_plan = InstallPlan((), {"faiss": "faiss-gpu"})
    with pytest.raises(MissingDependencyError, match=r"download .* failed"):
        replacement_plan.run_commands()
    assert get_faiss_distribution() == "faiss-cpu"
    write_fake_faiss_wheel(tmp_path, "faiss-gpu")
    replacement_plan.run_commands()
    assert get_faiss_distribution() == "faiss-gpu"
    assert not list((tmp_path / "venv").rglob("faiss_cpu-*"))
