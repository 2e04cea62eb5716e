"""Identification of the single-board computer."""

from contextlib import suppress
from pathlib import Path

MODEL_PATH = Path("/proc/device-tree/model")
TEGRA_RELEASE_PATH = Path("/etc/nv_tegra_release")


def get_board_name() -> str | None:
    """Return the model name in the device tree, or None if the machine has no device tree."""
    with suppress(OSError):
        return MODEL_PATH.read_text(errors="replace").strip("\0\n ")
    return None


def is_raspberry_pi() -> bool:
    """Return whether this machine is a Raspberry Pi."""
    return (get_board_name() or "").startswith("Raspberry Pi")


def is_jetson() -> bool:
    """Return whether this machine is an NVIDIA Jetson."""
    return TEGRA_RELEASE_PATH.exists()
