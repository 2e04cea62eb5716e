"""A synthetic sensor: its geometry, illumination, dirt and camera."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from fvedge.simulator.finger import AXIAL_POSITIONS, LAYER_SHAPE, PIXELS_PER_WIDTH, Finger
from fvedge.simulator.housing import render_housing, render_lamps, render_scratches
from fvedge.simulator.noise import (
    Image,
    Random,
    blur_image,
    compute_gaussian,
    generate_smooth_noise,
    render_spots,
    sample_log_uniform,
)


@dataclass(frozen=True, eq=False)
class Capture:
    """A synthetic frame with its ground truth, which is given for a horizontal finger.

    Attributes:
        frame: uint8 grayscale image.
        edges: Shape (2, columns). The upper and the lower edge, as fractions of the frame height.
        usable: Boolean, shape (columns,). True where the finger is visible at nearly its full width.
    """

    frame: Image
    edges: Image
    usable: Image


@dataclass(frozen=True)
class Sensor:
    """A synthetic near-infrared sensor. The defaults describe a good 640x480 one. Lengths are in finger widths.

    >>> Sensor().capture(Finger(1), seed=0).shape
    (480, 640)

    Attributes:
        seed: Seed of the housing, the illumination pattern and the dirt.
        size: (rows, columns) of the frame before it is transposed. None keeps the rendering resolution.
        length: Field of view along the finger.
        height: Field of view across the finger. Below 1, the frames are pre-cropped.
        start: Distance from the fingertip to the start of the field of view. Below 0, the tip is visible.
        vertical: Whether frames are transposed.
        mirrored: Whether the fingertip is on the right.
        bright_field: Whether the background is brighter than the finger.
        occlusion: Fraction of the frame length that the housing hides at the proximal end.
        pose_variation: Scale of the differences between placements. 1 is a sensor with no finger guide.
        vein_contrast: Absorption of the veins, in log intensity.
        skin_contrast: Absorption of the skin texture, in log intensity.
        blur_sigma: Standard deviation of the blur from tissue and lens.
        rim_gain: Log intensity of the finger's sides relative to its center.
        leak_gain: Log intensity of the light that leaks around the finger's edges.
        side_gain: Log intensity of the finger's lower side relative to its center, from lateral illumination.
        joint_contrast: Scale of the brightening at the joints.
        illumination_variation: Non-uniformity of the illumination, in log intensity.
        dirt: Opacity of the dirt on the cover glass, in log intensity.
        scratches: Opacity of the scratches and smears on the cover glass, in log intensity.
        exposure: Mean level of a finger, as a fraction of 255.
        gamma: Exponent of the camera response.
        saturation_level: Gray level at which the camera clips.
        noise: Standard deviation of the read noise, in gray levels.
        jpeg_quality: Quality of the JPEG compression applied to each frame, or None for none.
    """

    seed: int = 0
    size: tuple[int, int] | None = (480, 640)
    length: float = 2.6
    height: float = 1.95
    start: float = 0.6
    vertical: bool = False
    mirrored: bool = False
    bright_field: bool = False
    occlusion: float = 0.0
    pose_variation: float = 0.35
    vein_contrast: float = 0.16
    skin_contrast: float = 0.04
    blur_sigma: float = 0.012
    rim_gain: float = 0.0
    leak_gain: float = 0.0
    joint_contrast: float = 1.0
    illumination_variation: float = 0.12
    dirt: float = 0.0
    exposure: float = 0.42
    gamma: float = 1.0
    saturation_level: int = 255
    noise: float = 1.0
    jpeg_quality: int | None = None
    scratches: float = 0.0
    side_gain: float = 0.0

    @classmethod
    def random(cls, seed: int) -> "Sensor":
        """Sample a sensor from the training distribution, which includes very poor ones."""
        rng = np.random.default_rng([3, seed])
        is_cropped = rng.random() < 0.2
        length = (
            sample_log_uniform(rng, 1.5, 3.4) if is_cropped or rng.random() < 0.8 else sample_log_uniform(rng, 3, 5.2)
        )
        height = sample_log_uniform(rng, 1.0, 2.3) if rng.random() < 0.75 else sample_log_uniform(rng, 2, 5.5)
        is_tip_visible = rng.random() < (0.9 if length > 3.4 else 0.2) and not is_cropped and length > 2
        start = -rng.uniform(0, 0.3 * length - 0.4) if is_tip_visible else rng.uniform(0.15, max(0.5, 3.7 - length))
        exposure = sample_log_uniform(rng, 0.13, 0.7)
        return cls(
            seed=seed,
            size=None,
            length=length,
            height=rng.uniform(0.55, 0.95) if is_cropped else height,
            start=start,
            vertical=rng.random() < 0.5,
            mirrored=rng.random() < 0.5,
            bright_field=rng.random() < 0.22,
            occlusion=rng.uniform(0.02, 0.15) * (rng.random() < 0.2 and not is_cropped),
            pose_variation=rng.uniform(0.3, 1) * (0.7 if is_cropped else 1),
            vein_contrast=sample_log_uniform(rng, 0.08, 0.36),
            skin_contrast=sample_log_uniform(rng, 0.01, 0.2),
            blur_sigma=sample_log_uniform(rng, 0.008, 0.04),
            rim_gain=rng.normal(-0.15, 0.4),
            leak_gain=rng.uniform(-0.5, 0.4) if rng.random() < 0.75 else rng.uniform(0.5, 1.8),
            joint_contrast=sample_log_uniform(rng, 0.5, 2.5),
            illumination_variation=sample_log_uniform(rng, 0.04, 0.3),
            dirt=sample_log_uniform(rng, 0.02, 0.3) * (rng.random() < 0.7),
            exposure=exposure,
            gamma=sample_log_uniform(rng, 0.6, 1.2),
            saturation_level=255 if rng.random() < 0.7 else int(min(255, 255 * exposure * rng.uniform(1.5, 2.5))),
            noise=sample_log_uniform(rng, 0.3, 2.5) * math.sqrt(exposure / 0.4),
            jpeg_quality=int(rng.integers(55, 96)) if rng.random() < 0.35 else None,
        )

    def capture(self, finger: Finger, seed: int) -> Image:
        """Render one placement of `finger`, selected by `seed`, as a uint8 grayscale frame."""
        return self.render_capture(finger, seed).frame

    def empty(self, seed: int) -> Image:
        """Render a uint8 frame with no finger. `seed` selects the noise and the exposure."""
        rng = np.random.default_rng([4, self.seed, seed])
        housing, lamps, log_illumination, glare = self._fixed_pattern
        return self._apply_camera(rng, housing + lamps * np.exp(log_illumination) + glare)

    def render_capture(self, finger: Finger, seed: int) -> Capture:
        """Render the same frame as `capture`, with its ground truth."""
        rng = np.random.default_rng([5, self.seed, seed])
        housing, _, log_illumination, glare = self._fixed_pattern
        rows, columns = housing.shape
        axial, center, radius, tilt = self._sample_pose(rng, finger, columns)
        lateral_offset = np.linspace(-self.height / 2, self.height / 2, rows, dtype=np.float32)[:, None] - center
        lateral = lateral_offset / np.maximum(radius, 1e-3)
        clipped_lateral = np.clip(lateral, -1, 1)

        log_intensity = log_illumination - self._render_absorption(
            rng, finger, axial + lateral_offset * tilt, clipped_lateral
        )
        log_intensity += self._render_lighting(rng, clipped_lateral)
        tissue = blur_image(
            np.exp(log_intensity), max(0.4, self.blur_sigma * sample_log_uniform(rng, 0.8, 1.3) * columns / self.length)
        )

        depth = (1 - np.abs(lateral)) * radius - np.maximum(0.02 - axial, 0) * 50
        coverage = np.clip(0.5 + depth / sample_log_uniform(rng, 0.012, 0.07), 0, 1)
        halo = rng.uniform(0, 0.5) ** 2 * compute_gaussian(depth / sample_log_uniform(rng, 0.03, 0.3))
        background = housing * sample_log_uniform(rng, 0.4, 1.6) + halo
        scene = (
            background
            + coverage * (tissue * ((coverage.sum() + 1) / (np.vdot(tissue, coverage) + 1)) - background)
            + glare * sample_log_uniform(rng, 0.3, 1.5)
        )

        usable = np.interp(axial, AXIAL_POSITIONS, finger.radius) > 0.75 * finger.radius[PIXELS_PER_WIDTH]
        if occluded_count := int(self.occlusion * columns):
            occlusion = slice(occluded_count) if self.mirrored else slice(-occluded_count, None)
            scene[:, occlusion], usable[occlusion] = housing[:, occlusion] * 0.5, False
        edges = np.clip(0.5 + np.array([center - radius, center + radius]) / self.height, 0, 1)
        return Capture(self._apply_camera(rng, scene), edges, usable)

    def make_defocused(self) -> "Sensor":
        """Return a copy of this sensor that is too far out of focus to resolve veins."""
        return replace(self, blur_sigma=0.16)

    def make_session(self, seed: int) -> "Sensor":
        """Return this sensor with the illumination, focus and exposure of another session, selected by `seed`."""
        rng = np.random.default_rng([11, self.seed, seed])
        return replace(
            self,
            blur_sigma=self.blur_sigma * sample_log_uniform(rng, 0.8, 1.4),
            rim_gain=self.rim_gain + rng.normal(0, 0.25),
            side_gain=self.side_gain + rng.normal(0, 0.25),
            leak_gain=self.leak_gain + rng.normal(0, 0.3),
            joint_contrast=self.joint_contrast * sample_log_uniform(rng, 0.6, 1.4),
            illumination_variation=self.illumination_variation * sample_log_uniform(rng, 0.5, 1.6),
            skin_contrast=self.skin_contrast * sample_log_uniform(rng, 0.6, 1.6),
            exposure=min(self.exposure * sample_log_uniform(rng, 0.65, 1.4), 0.75),
            gamma=self.gamma * sample_log_uniform(rng, 0.85, 1.15),
        )

    @cached_property
    def _fixed_pattern(self) -> tuple[Image, Image, Image, Image]:
        """The layers common to all frames: housing, lamps, log illumination including dirt, and glare."""
        rng = np.random.default_rng([6, self.seed])
        scale = min(76.0, math.sqrt(42_000 / (self.length * self.height)))
        shape = round(self.height * scale), round(self.length * scale)
        axial = np.linspace(-1, 1, shape[1], dtype=np.float32)
        log_illumination = self.illumination_variation * (
            generate_smooth_noise(rng, shape, 1.2 * scale, scale) + rng.normal(0, 1) * axial
        )
        log_illumination -= (
            self.illumination_variation
            * sample_log_uniform(rng, 0.3, 10)
            * np.abs(axial - rng.normal(0, 0.15)) ** 4
            / 1.5
        )
        texture_scale = sample_log_uniform(rng, 1.5, 12)
        log_illumination += self.dirt * render_spots(rng, shape, int(rng.integers(25)), scale / 14, -1, 0.5)
        log_illumination += (
            self.dirt
            * rng.uniform(0, 0.08)
            * generate_smooth_noise(rng, shape, texture_scale, texture_scale * sample_log_uniform(rng, 0.3, 8))
        )
        glare = self.dirt * render_spots(
            rng, shape, int(rng.integers(5)), scale / sample_log_uniform(rng, 5, 20), 0.3, 3
        )
        if rng.random() < 0.3:  # reflection of the housing in the cover glass
            glare += self.dirt * 0.2 * np.minimum(render_housing(rng, shape, False), 1.5)
        lamps = render_lamps(rng, shape) * (rng.random() < 0.6)
        housing = render_housing(rng, shape, self.bright_field)
        if self.scratches:
            log_illumination -= self.scratches * render_scratches(rng, shape)
        return housing, lamps, log_illumination, glare

    def _sample_pose(self, rng: Random, finger: Finger, columns: int) -> tuple[Image, Image, Image, float]:
        """Return each column's distance from the tip, finger center and finger radius, and the tilt."""
        x = np.linspace(-self.length / 2, self.length / 2, columns, dtype=np.float32)
        x = -x if self.mirrored else x
        zoom = math.exp(min(rng.standard_t(5), 4) * 0.028 * self.pose_variation)
        pitch = rng.normal(0, 0.05 * self.pose_variation) / self.length
        shift = np.clip(rng.standard_t(4) * 0.04 * self.pose_variation, -0.17, 0.17).item() * min(self.length, 3.5)
        axial = self.start + self.length / 2 + shift + (x - pitch * x * x) / zoom
        radius = (
            np.interp(axial, AXIAL_POSITIONS, finger.radius)
            * zoom
            * (1 + 2 * pitch * x)
            * sample_log_uniform(rng, 0.95, 1.05)
        )
        clearance = min(max(self.height - 0.9, 0.25), 1.5)
        clearance *= 4 if self.height < 1 and rng.random() < 0.04 else 1  # a pre-cropped frame may be cropped badly
        tilt = rng.normal(0, 0.22 * self.pose_variation * clearance / self.length)
        center = (
            np.clip(rng.normal(0, 0.13 * self.pose_variation * clearance), -0.35 * self.height, 0.35 * self.height)
            + tilt * x
            + rng.normal(0, 0.01) * x * x
        )
        center = center + np.interp(axial, AXIAL_POSITIONS, finger.bend)
        return axial, center.astype(np.float32), radius.astype(np.float32), tilt

    def _render_absorption(self, rng: Random, finger: Finger, axial: Image, lateral: Image) -> Image:
        """Project the finger's layers into the frame. A deeper layer moves less with the roll."""
        shape, scale = axial.shape, axial.shape[1] / self.length
        roll = np.clip(rng.standard_t(4) * 0.27 * self.pose_variation, -0.7, 0.7).item()
        twist = rng.normal(0, 0.04 * self.pose_variation) * (axial - float(axial.mean()))
        angle = np.arcsin(lateral * rng.uniform(0.85, 0.98))
        deformation = rng.uniform(0.3, 1.2)
        x = axial * PIXELS_PER_WIDTH + deformation * generate_smooth_noise(rng, shape, scale / 2, scale / 2)
        y = (
            (angle + twist) * (PIXELS_PER_WIDTH / 2)
            + LAYER_SHAPE[0] / 2
            + deformation * generate_smooth_noise(rng, shape, scale / 2, scale / 2)
        )

        def sample_layer(image: Image, roll_factor: float) -> Image:
            rolled_y = y + roll_factor * roll * PIXELS_PER_WIDTH / 2
            return cv2.remap(image, x, rolled_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)

        # Contact pressure drains some veins, and veins at the sides have less contrast.
        perfusion = np.exp(rng.uniform(0.1, 0.45) * generate_smooth_noise(rng, shape, scale / 2, scale / 1.5))
        perfusion *= (
            (1 - rng.uniform(0.2, 0.8) * lateral * lateral) * self.vein_contrast * sample_log_uniform(rng, 0.7, 1.3)
        )
        veins = sample_layer(finger.veins, 1) + sample_layer(
            finger.deep_veins, rng.uniform(0.65, 1)
        ) * sample_log_uniform(rng, 0.7, 1.4)
        skin = sample_layer(finger.skin, 1.1) * (self.skin_contrast * sample_log_uniform(rng, 0.5, 1.6))
        absorption: Image = (
            veins * perfusion
            + skin
            + sample_layer(finger.bone, 0.25) * self.joint_contrast * sample_log_uniform(rng, 0.7, 1.3)
        )
        return absorption

    def _render_lighting(self, rng: Random, lateral: Image) -> Image:
        """Render the log intensity that varies between placements: shading, edge leakage and blotches."""
        shape, scale = lateral.shape, lateral.shape[1] / self.length
        square = lateral * lateral
        log_intensity = (self.rim_gain + rng.normal(0, 0.12)) * square + rng.normal(self.side_gain, 0.12) * lateral
        leak_gain = np.maximum(
            rng.normal(self.leak_gain, 0.4) + 0.5 * generate_smooth_noise(rng, shape, scale, scale), 0
        )
        log_intensity += leak_gain * np.abs(lateral) ** sample_log_uniform(rng, 4, 20)
        log_intensity += rng.uniform(0.02, 0.15) * generate_smooth_noise(rng, shape, scale * 0.7, scale * 0.7)
        log_intensity += (
            self.vein_contrast * rng.uniform(0, 0.12) * generate_smooth_noise(rng, shape, scale / 6, scale / 5)
        )
        if rng.random() < 0.25:
            log_intensity += render_spots(rng, shape, int(rng.integers(1, 6)), scale / 10, -0.15, 0.25)
        lighting: Image = log_intensity
        return lighting

    def _apply_camera(self, rng: Random, scene: Image) -> Image:
        gray: Image = 255 * self.exposure * sample_log_uniform(rng, 0.75, 1.3) * np.maximum(scene, 1e-4) ** self.gamma
        if self.size:
            gray = cv2.resize(gray, self.size[::-1], interpolation=cv2.INTER_CUBIC)
        gray += self.noise * rng.standard_normal(gray.shape, np.float32)
        frame: Image = np.clip(gray + 0.5, 0, self.saturation_level).astype(np.uint8)
        frame = cv2.transpose(frame) if self.vertical else frame
        if self.jpeg_quality:
            jpeg = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality])[1]
            frame = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
        return frame
