"""import-linter checks the static imports (pyproject.toml). These tests check what is loaded at run time."""

import subprocess
import sys

import pytest

SLOW_IMPORTS = {"cv2", "faiss", "fastapi", "flwr", "numpy", "onnxruntime", "scipy", "tensorrt", "tensorrt_rtx", "torch"}


@pytest.mark.parametrize("module", ["fvedge.cli.main", "fvedge.runtime"])
def test_import_loads_no_slow_library(module):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-I", "-c", program], text=True).split()
    assert not SLOW_IMPORTS.intersection(loaded_modules)
