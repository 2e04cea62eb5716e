import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import REPOSITORY_ROOT

PACKAGES = sorted(link.name for link in (REPOSITORY_ROOT / "src/fvedge").iterdir() if link.is_symlink())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    ignore = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in [*PACKAGES, "src"]:
        shutil.copytree(REPOSITORY_ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    paths = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    files = {"fvedge/__init__.py", "fvedge/py.typed", *(f"fvedge/{path.relative_to(source)}" for path in paths)}
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive, files


def test_wheel_contains_exactly_the_package_files(wheel):
    archive, files = wheel
    assert "fvedge/runtime/assets/model.onnx" in files
    assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_wheel_is_under_25_megabytes_installed(wheel):
    assert sum(entry.file_size for entry in wheel[0].infolist()) < 25e6
