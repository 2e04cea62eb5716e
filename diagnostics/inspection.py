"""`fvedge inspect`: visualize the intermediate results of feature extraction."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from fvedge.runtime.decision import Reason
from fvedge.runtime.errors import UnusableFrameError
from fvedge.runtime.extraction import (
    SATURATION_LEVEL,
    Extractor,
    Outline,
    Stage,
    Template,
    estimate_pose,
    extract_roi,
    trace_stages,
)
from fvedge.runtime.sobel import enhance
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.files import write_atomically

_GREEN, _RED, _BLUE, _WHITE = (80, 220, 80), (60, 60, 240), (240, 150, 50), (255, 255, 255)  # BGR
_PANEL_WIDTH, _PANEL_HEIGHT = 448, 224
_BLACK_LEVEL = 5


@dataclass(frozen=True, eq=False)
class FrameInspection:
    """The intermediate results for one frame. A result that is unavailable is None.

    Attributes:
        gray: The downscaled uint8 frame.
        outline: The detected outline, even if the frame was rejected.
        roi: The uint8 ROI. Present whenever `outline` is.
        channels: The encoder's float32 input channels. Present whenever `outline` is.
        template: The template of a usable frame.
        rejection_reason: The reason for an unusable frame.
    """

    gray: Array
    outline: Outline | None
    roi: Array | None
    channels: Array | None
    template: Template | None
    rejection_reason: Reason | None

    @property
    def status_message(self) -> str:
        """Whether the frame is usable and, if not, what to correct."""
        return self.rejection_reason.advice if self.rejection_reason else "The finger is usable."

    def format_measurements(self) -> str:
        """Return the finger's length, tilt, mean gray level and saturated fraction as one line."""
        if self.outline is None:
            return f"mean level {self.gray.mean():.0f} of 255"
        length, width, tilt = estimate_pose(self.outline, self.gray.shape)
        finger_mask = self.outline.to_mask(self.gray.shape)
        mean_level = cv2.mean(self.gray, finger_mask)[0]
        saturated_fraction = cv2.mean((self.gray >= SATURATION_LEVEL).astype(np.uint8), finger_mask)[0]
        return (
            f"length {length / max(width, 1):.1f} widths, tilt {math.degrees(tilt):+.0f} degrees, "
            f"level {mean_level:.0f} of 255, saturated {saturated_fraction:.0%}"
        )

    def render_thumbnail(self) -> Array:
        """Return a 160x200 BGR image of the outlined frame above its contrast-enhanced ROI, for reports."""
        roi = None if self.roi is None else cv2.createCLAHE(4, (8, 4)).apply(self.roi)
        return np.vstack([_render_tile(self._render_outline(), 160, 120), _render_tile(roi, 160, 80)])

    def render_stages(self) -> Array:
        """Return a BGR image with a labeled panel for each stage, below the status message and the measurements."""
        channels, template = self.channels, self.template
        vein_map = None if template is None else template.vein_map[..., :3].swapaxes(0, 1)
        panels = {
            "1 frame (red: saturated, blue: black)": self._render_exposure(),
            "2 finger outline": self._render_outline(),
            "3 normalized ROI": self.roi,
            "4 Sobel gradient": None if channels is None else _normalize_range(channels[1] - channels[0]),
            "5 enhanced ROI": None if channels is None else _normalize_range(channels[1]),
            "6 vein map (first three channels)": None if vein_map is None else _normalize_range(vein_map),
        }
        tiles = [
            np.vstack([_render_text(label, _PANEL_WIDTH), _render_tile(image, _PANEL_WIDTH, _PANEL_HEIGHT)])
            for label, image in panels.items()
        ]
        rows = [np.hstack(tiles[start : start + 2]) for start in range(0, len(tiles), 2)]
        status = _render_text(self.status_message, 2 * _PANEL_WIDTH, self._status_color)
        return np.vstack([status, _render_text(self.format_measurements(), 2 * _PANEL_WIDTH), *rows])

    @property
    def _status_color(self) -> tuple[int, int, int]:
        return _RED if self.rejection_reason else _GREEN

    def _render_exposure(self) -> Array:
        image = cv2.cvtColor(self.gray, cv2.COLOR_GRAY2BGR)
        image[self.gray >= SATURATION_LEVEL] = _RED
        image[self.gray <= _BLACK_LEVEL] = _BLUE
        return image

    def _render_outline(self) -> Array:
        image = cv2.cvtColor(self.gray, cv2.COLOR_GRAY2BGR)
        if self.outline:
            cv2.polylines(image, [self.outline.to_polygon(image.shape)], True, self._status_color, 1, cv2.LINE_AA)
        return image


def inspect_frame(extractor: Extractor, frame: Array) -> FrameInspection:
    """Run `extractor` on `frame` once, and return the intermediate results, whether or not the frame is usable."""
    template = rejection_reason = None
    with trace_stages() as trace:
        try:
            template = extractor.extract(frame)
        except UnusableFrameError as error:
            rejection_reason = error.reason
    gray, outline = trace.results[Stage.DOWNSCALING], trace.results[Stage.DETECTION]
    roi, channels = trace.results.get(Stage.ROI_EXTRACTION), trace.results.get(Stage.ENHANCEMENT)
    if outline and channels is None:  # extraction stopped early, but the ROI helps to correct the placement
        roi = extract_roi(gray, outline)
        channels = enhance(roi)
    return FrameInspection(gray, outline, roi, channels, template, rejection_reason)


def write_stage_images(extractor: Extractor, frames: Iterable[Array], output_path: Path) -> bool:
    """Inspect each frame, print its status, and write its stage image.

    Args:
        extractor: The extractor to run.
        frames: The frames to inspect.
        output_path: A PNG file, which is replaced for each frame and is readable only by its owner.

    Returns:
        Whether the last frame was usable.
    """
    is_usable = False
    for frame in frames:
        inspection = inspect_frame(extractor, frame)
        write_atomically(output_path, cv2.imencode(".png", inspection.render_stages())[1].tobytes(), 0o600)
        print(f"{inspection.status_message} ({inspection.format_measurements()})", flush=True)
        is_usable = inspection.rejection_reason is None
    return is_usable


def _normalize_range(values: Array) -> Array:
    """Scale `values` linearly to the full uint8 range."""
    values = values.astype(np.float32)
    normalized: Array = ((values - values.min()) * (255 / max(float(np.ptp(values)), 1e-6))).astype(np.uint8)
    return normalized


def _render_tile(image: Array | None, tile_width: int, tile_height: int) -> Array:
    """Return a BGR tile with `image` centered and scaled to fit inside a 1-pixel border."""
    tile = np.full((tile_height, tile_width, 3), 32, np.uint8)
    if image is not None:
        scale = min((tile_width - 2) / image.shape[1], (tile_height - 2) / image.shape[0])
        width, height = (max(int(size * scale), 1) for size in image.shape[1::-1])
        scaled = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
        left, top = (tile_width - width) // 2, (tile_height - height) // 2
        tile[top : top + height, left : left + width] = np.atleast_3d(scaled)
    return tile


def _render_text(text: str, width: int, color: tuple[int, int, int] = _WHITE) -> Array:
    tile = _render_tile(None, width, 28)
    cv2.putText(tile, text, (6, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)
    return tile
