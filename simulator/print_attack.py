"""Print attacks: a captured frame that is enhanced, printed, and presented to the sensor in place of the finger."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import cv2
import numpy as np

from fvedge.simulator.noise import Image, Random, blur_image, generate_smooth_noise

Enhancement: TypeAlias = Literal["none", "stretch", "equalize", "clahe", "marker"]
ENHANCEMENTS: tuple[Enhancement, ...] = get_args(Enhancement)

_FINGER_WIDTHS_PER_FRAME = 2.6  # converts lengths in finger widths to pixels, given the frame's longer side
_MARKER_AREA_FRACTION = 0.06


@dataclass(frozen=True)
class Printer:
    """A printer. Lengths are in finger widths.

    Attributes:
        gamma: Exponent from the gray level to the transmittance. Dot gain and an sRGB driver make it exceed 1.
        min_transmittance: Near-infrared transmittance of solid black. Toner absorbs more than ink.
        grain: Standard deviation of the halftone's residue, in log intensity at mid-gray.
        banding: Standard deviation of the stripes that the paper feed leaves, in log intensity.
    """

    gamma: float
    min_transmittance: float
    grain: float
    banding: float


@dataclass(frozen=True)
class Paper:
    """A backlit sheet.

    Attributes:
        scatter_sigma: Standard deviation of the blur from light scattering, in finger widths.
        mottle: Standard deviation of the fiber density, in log intensity.
    """

    scatter_sigma: float
    mottle: float


PRINTERS = {
    "laser": Printer(gamma=1.8, min_transmittance=0.04, grain=0.02, banding=0.01),
    "inkjet": Printer(gamma=1.4, min_transmittance=0.2, grain=0.01, banding=0.005),
    "linearized": Printer(gamma=1.0, min_transmittance=0.02, grain=0.005, banding=0.0),
}
PAPERS = {
    "office": Paper(scatter_sigma=0.008, mottle=0.04),
    "coated": Paper(scatter_sigma=0.015, mottle=0.008),
    "film": Paper(scatter_sigma=0.003, mottle=0.0),
}


@dataclass(frozen=True)
class PrintAttack:
    """One way to print a stolen frame. The parameters are plausible values, not measurements of real prints.

    >>> PrintAttack("clahe", PRINTERS["inkjet"]).capture(Sensor().capture(Finger(1), seed=0), seed=0).shape
    (480, 640)

    Attributes:
        enhancement: The processing before printing: none, a linear contrast stretch, histogram equalization, its
            adaptive form (CLAHE), or equalization followed by tracing the veins with a marker.
        printer: The printer.
        paper: The sheet.
        smoothing_sigma: Standard deviation of the noise filter before printing, in finger widths.
    """

    enhancement: Enhancement = "equalize"
    printer: Printer = PRINTERS["laser"]
    paper: Paper = PAPERS["coated"]
    smoothing_sigma: float = 0.015

    def capture(self, stolen_frame: Image, seed: int, backing_frame: Image | None = None) -> Image:
        """Render the frame that the sensor captures of the print.

        Args:
            stolen_frame: A uint8 grayscale frame of the victim's finger, from the same sensor.
            seed: Selects the sheet, the illumination and the noise.
            backing_frame: A frame of the attacker's finger, of the same shape, if the print is held on that finger
                and lit through it. With None, the print is lit directly.

        Returns:
            A uint8 frame with the shape of `stolen_frame`, exposed to the same mean level.
        """
        rng = np.random.default_rng([11, seed])
        scale = max(stolen_frame.shape) / _FINGER_WIDTHS_PER_FRAME
        transmittance = self._print_image(rng, self._enhance_image(stolen_frame, scale), scale)
        if backing_frame is None:
            illumination = np.exp(0.1 * generate_smooth_noise(rng, stolen_frame.shape, 1.5 * scale, 1.5 * scale))
        else:
            illumination = blur_image(backing_frame.astype(np.float32), 0.03 * scale)  # the sheet diffuses it
        scene = blur_image(transmittance * illumination, max(0.4, self.paper.scatter_sigma * scale))
        gray = scene * (stolen_frame.mean() / max(scene.mean(), 1e-6)) + rng.standard_normal(scene.shape, np.float32)
        frame: Image = np.clip(gray + 0.5, 0, 255).astype(np.uint8)
        return frame

    def _enhance_image(self, frame: Image, scale: float) -> Image:
        """Return the image that is sent to the printer, as float32 in [0, 1]."""
        if self.enhancement in ("equalize", "marker"):
            frame = cv2.equalizeHist(frame)
        elif self.enhancement == "clahe":
            frame = cv2.createCLAHE(3.0, (4, 4)).apply(frame)
        image = frame.astype(np.float32) / 255
        if self.enhancement == "stretch":
            low, high = np.percentile(image, [2, 98]).tolist()
            image = np.clip((image - low) / max(high - low, 1e-3), 0, 1)
        image = blur_image(image, max(0.3, self.smoothing_sigma * scale))
        if self.enhancement == "marker":
            valley_depth = blur_image(image, 0.06 * scale) - blur_image(image, 0.02 * scale)
            image[valley_depth > np.quantile(valley_depth, 1 - _MARKER_AREA_FRACTION)] *= 0.6
        return image

    def _print_image(self, rng: Random, image: Image, scale: float) -> Image:
        """Return the transmittance of the printed sheet."""
        printer, shape = self.printer, image.shape
        log_texture = printer.grain * 4 * image * (1 - image) * rng.standard_normal(shape, np.float32)
        log_texture += printer.banding * generate_smooth_noise(rng, shape, max(scale / 30, 1), 10 * scale)
        log_texture += self.paper.mottle * generate_smooth_noise(rng, shape, max(scale / 15, 1), max(scale / 15, 1))
        tone = printer.min_transmittance + (1 - printer.min_transmittance) * image**printer.gamma
        transmittance: Image = tone * np.exp(log_texture)
        return transmittance
