"""Render the figures of docs/privacy.md from a synthetic fingerprint: python benchmarks/privacy_pictures.py"""

from pathlib import Path

import numpy as np
from PIL import Image

from fvedge.evaluation.privacy_audit import render_steps
from fvedge.runtime.utils.arrays import Array
from fvedge.simulator import Fingerprint

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "pictures"


def save_figure(file_name: str, bgr_image: Array) -> None:
    """Write a uint8 BGR image to OUTPUT_DIRECTORY as a 12-color PNG."""
    palette_image = Image.fromarray(bgr_image[..., ::-1]).quantize(12, Image.Quantize.MAXCOVERAGE)
    palette_image.save(OUTPUT_DIRECTORY / file_name, optimize=True)


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    images = list(render_steps(Fingerprint(1).capture(0)).values())
    save_figure("privacy-steps.png", np.vstack([np.hstack(images[:4]), np.hstack(images[4:])]))
    save_figure("privacy-modes.png", np.hstack([images[0], *images[-2:]]))
