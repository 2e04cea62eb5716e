"""Inspection of the installed packages. Does not import the runtime, so it works when a dependency is broken."""

import importlib
import os
from collections.abc import Iterable
from importlib import metadata

# The distributions that provide each module. They overwrite each other's files. fvedge depends on the first.
CONFLICTING_PACKAGES = {
    "cv2": ("opencv-python-headless", "opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "faiss": ("faiss-cpu", "faiss-gpu", "faiss-gpu-cu11", "faiss-gpu-cu12"),
}
GPU_PACKAGES = ("tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx-cu12", "tensorrt-rtx-cu13", "cuda-bindings", "pycuda")
# Uninstalling one of two conflicting distributions leaves an empty package that still imports.
_REQUIRED_ATTRIBUTES = {"cv2": "resize", "onnxruntime": "InferenceSession", "faiss": "IndexFlatIP"}


def get_installed_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the version of each of the distributions `names` that is installed."""
    return {name: distribution.version for name in names for distribution in metadata.distributions(name=name)}


def find_import_error(module: str) -> str | None:
    """Import `module`, a key of CONFLICTING_PACKAGES. Return the error message, or None if the module is usable."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        getattr(importlib.import_module(module), _REQUIRED_ATTRIBUTES[module])
    except Exception as error:  # FAISS raises RuntimeError if its CUDA libraries are missing
        return " ".join(str(error).split())[:200]
    return None


def get_repair_command(module: str) -> str:
    """Return a shell command that reinstalls one distribution of `module`: the default one if the import fails."""
    distributions = CONFLICTING_PACKAGES[module]
    installed = list(get_installed_versions(distributions))
    target = installed[-1] if installed and not find_import_error(module) else distributions[0]
    return (f"pip uninstall -y {' '.join(installed)} && " if installed else "") + f"pip install {target}"
