"""A synthetic finger: its outline, and its absorption layers on the unrolled surface."""

import copy
import math

import cv2
import numpy as np

from fvedge.simulator.noise import (
    Image,
    Random,
    blur_image,
    compute_gaussian,
    generate_smooth_noise,
    render_spots,
    sample_log_uniform,
)

# Lengths are in finger widths from the tip. A layer's rows follow the circumference, and its columns the axis.
PIXELS_PER_WIDTH = 64
FINGER_LENGTH = 6
LAYER_SHAPE = (144, FINGER_LENGTH * PIXELS_PER_WIDTH)
AXIAL_POSITIONS = np.arange(LAYER_SHAPE[1], dtype=np.float32) / PIXELS_PER_WIDTH


class Finger:
    """A synthetic finger, determined by its seeds.

    Args:
        seed: Seed of the vein pattern and the skin.
        hand: Seed of the outline and the joints, by default `seed`. Fingers with equal `hand` also have the same deep
            veins 40% of the time, which makes them hard negatives.
    """

    def __init__(self, seed: int, hand: int | None = None) -> None:
        finger_rng, hand_rng = (
            np.random.default_rng([1, seed]),
            np.random.default_rng([2, seed if hand is None else hand]),
        )
        first_joint = hand_rng.normal(1.4, 0.13)
        joints = first_joint, first_joint + hand_rng.normal(1.3, 0.13), first_joint + hand_rng.normal(3.3, 0.2)
        self.radius = _generate_radius(hand_rng, joints)  # at each of AXIAL_POSITIONS
        self.bend = 0.012 * generate_smooth_noise(hand_rng, (1, LAYER_SHAPE[1]), 1, 90)[0]
        self.bone = _render_bone(hand_rng, joints)
        self.deep_veins = _render_deep_veins(hand_rng if hand_rng.random() < 0.4 else finger_rng)
        self.veins = _render_shallow_veins(finger_rng)
        self.skin = _render_skin(finger_rng, joints)
        self._joints = joints

    def make_session(self, seed: int) -> "Finger":
        """Return this finger as it appears in another session, weeks later.

        Its veins have narrowed or dilated, its thin veins have faded in places, and part of its skin texture is new.

        Args:
            seed: Selects the session.
        """
        rng = np.random.default_rng([10, seed])
        finger = copy.copy(self)
        finger.veins = _vary_veins(rng, self.veins)
        finger.deep_veins = self.deep_veins * np.exp(0.25 * generate_smooth_noise(rng, LAYER_SHAPE, 40, 60))
        skin_angle = rng.uniform(0, 1.2)
        finger.skin = math.cos(skin_angle) * self.skin + math.sin(skin_angle) * _render_skin(rng, self._joints)
        finger.radius = self.radius * sample_log_uniform(rng, 0.96, 1.04)
        return finger


def _vary_veins(rng: Random, veins: Image) -> Image:
    """Change the width of all veins, and the contrast of thin veins relative to thick ones."""
    positive = np.maximum(veins, 0) + 1e-4
    reshaped = positive ** sample_log_uniform(rng, 0.65, 1.6)  # an exponent above 1 narrows a vein's profile
    veins = veins - positive + reshaped * (positive.std() / reshaped.std())
    thick_veins = blur_image(veins, sample_log_uniform(rng, 1.2, 2.5))
    thin_vein_gain = np.clip(rng.uniform(0.3, 1.2) + 0.3 * generate_smooth_noise(rng, LAYER_SHAPE, 30, 45), 0, 1.5)
    varied: Image = thick_veins + thin_vein_gain * (veins - thick_veins)
    return varied * sample_log_uniform(rng, 0.7, 1.25)


def _generate_radius(rng: Random, joints: tuple[float, ...]) -> Image:
    radius = 0.5 + rng.uniform(0.005, 0.055) * (np.minimum(AXIAL_POSITIONS, 3.5) - 2)
    for joint in joints:
        radius += rng.uniform(0, 0.03) * compute_gaussian((AXIAL_POSITIONS - joint) / 0.28)
        radius -= rng.uniform(0, 0.008) * compute_gaussian((AXIAL_POSITIONS - joint) / 0.04)
    tip = np.maximum(1 - AXIAL_POSITIONS / rng.uniform(0.4, 0.9), 0)
    rounded: Image = radius * np.sqrt(1 - tip * tip)
    return rounded


def _render_bone(rng: Random, joints: tuple[float, ...]) -> Image:
    """Render the absorption of the bone, which is lower at each joint."""
    lateral = np.linspace(-1, 1, LAYER_SHAPE[0], dtype=np.float32)[:, None]
    axial = (
        AXIAL_POSITIONS
        + 0.07 * generate_smooth_noise(rng, LAYER_SHAPE, 30, 60)
        + rng.uniform(-1, 1) * lateral * lateral
    )
    bone = rng.uniform(0.02, 0.07) * generate_smooth_noise(rng, LAYER_SHAPE, 30, 45)
    for joint in joints:
        gap = compute_gaussian((axial - joint) / rng.uniform(0.17, 0.45)) * compute_gaussian(
            lateral / rng.uniform(0.25, 0.9)
        )
        bone -= rng.uniform(0.05, 0.5) * gap
    return bone


def _render_vein_network(rng: Random, spacing: float, elongation: float, width: float) -> Image:
    """Render veins as the zero set of smooth noise, with varying width and visibility."""
    field = generate_smooth_noise(rng, LAYER_SHAPE, spacing, spacing * elongation)
    field += rng.uniform(0.05, 0.3) * generate_smooth_noise(rng, LAYER_SHAPE, spacing / 2.5, spacing / 2)
    slope = cv2.magnitude(cv2.Sobel(field, -1, 1, 0), cv2.Sobel(field, -1, 0, 1)) / 8 + 0.15 / spacing
    widths = width * np.exp(0.3 * generate_smooth_noise(rng, LAYER_SHAPE, 25, 40))
    visibility = np.clip(
        rng.uniform(-0.1, 0.8) + 0.6 * generate_smooth_noise(rng, LAYER_SHAPE, spacing, 1.5 * spacing), 0, 1.3
    )
    network: Image = compute_gaussian(field / (slope * widths)) * visibility
    return network


def _render_vein_trees(rng: Random, trunk_count: int, width: float, branch_length: float) -> Image:
    """Render veins as random walks that branch into thinner ones."""
    image = np.zeros(LAYER_SHAPE, np.uint8)
    pending_branches = [
        (rng.uniform(0, LAYER_SHAPE[1]), rng.uniform(0, LAYER_SHAPE[0]), rng.normal(0, 0.5), width, branch_length)
        for _ in range(trunk_count)
    ]
    while pending_branches:
        x, y, heading, thickness, length = pending_branches.pop()
        step_count = int(length * rng.uniform(0.4, 1.5) / 3) + 2
        headings = (
            heading + rng.uniform(0.15, 0.7) * generate_smooth_noise(rng, (1, step_count), 1, rng.uniform(2, 8))[0]
        )
        path = (
            (complex(x, y) - 3 * np.exp(-1j * headings).cumsum()).astype(np.complex64).view(np.float32).reshape(-1, 2)
        )
        intensity = (rng.uniform(90, 255),)
        cv2.polylines(image, [(path * 8).astype(np.int32)], False, intensity, max(1, round(thickness)), cv2.LINE_AA, 3)
        for _ in range(int(rng.integers(3)) if thickness > 1.4 else 0):
            x, y = path[rng.integers(step_count // 2, step_count)]
            pending_branches.append((x, y, heading + rng.normal(0, 0.8), thickness * 0.65, length * 0.6))
    return blur_image(image.astype(np.float32) / 255, 0.5 + width / 4)


def _render_deep_veins(rng: Random) -> Image:
    veins = _render_vein_network(
        rng,
        sample_log_uniform(rng, 18, 40),
        sample_log_uniform(rng, 1.5, 5),
        sample_log_uniform(rng, 1.8, 4),
    )
    layer: Image = blur_image(veins, 1.5) * sample_log_uniform(rng, 0.5, 1.5) + rng.uniform(
        0.03, 0.2
    ) * generate_smooth_noise(rng, LAYER_SHAPE, 13, 22)
    return layer


def _render_shallow_veins(rng: Random) -> Image:
    layers = (
        _render_vein_network(
            rng,
            sample_log_uniform(rng, 15, 32),
            sample_log_uniform(rng, 1.2, 4),
            sample_log_uniform(rng, 1.2, 2.6),
        ),
        _render_vein_network(
            rng,
            sample_log_uniform(rng, 9, 16),
            sample_log_uniform(rng, 1, 2.5),
            sample_log_uniform(rng, 0.7, 1.4),
        )
        * 0.5,
        _render_vein_trees(rng, int(rng.integers(6, 22)), sample_log_uniform(rng, 2, 5), 70) * 1.4,
        _render_vein_trees(rng, int(rng.integers(10, 40)), 1, 20),
    )
    veins = rng.uniform(0.02, 0.12) * generate_smooth_noise(rng, LAYER_SHAPE, 6, 9)
    for layer in layers:
        veins += (
            layer
            * sample_log_uniform(rng, 0.2, 1.2)
            * np.exp(0.4 * generate_smooth_noise(rng, (1, LAYER_SHAPE[1]), 1, 60))
        )
    return veins


def _render_skin(rng: Random, joints: tuple[float, ...]) -> Image:
    """Render creases, texture and small marks."""
    skin = rng.uniform(0.02, 0.12) * generate_smooth_noise(rng, LAYER_SHAPE, sample_log_uniform(rng, 1.5, 5), 1.5)
    skin += render_spots(rng, LAYER_SHAPE, int(rng.integers(12)), 3, -0.4, 0.8)
    for joint in joints:
        for _ in range(int(rng.integers(1, 4))):
            line = joint + rng.normal(0, 0.12) + 0.03 * generate_smooth_noise(rng, (LAYER_SHAPE[0], 1), 30, 1)
            depth = np.maximum(0.5 + 0.5 * generate_smooth_noise(rng, (LAYER_SHAPE[0], 1), 25, 1), 0) * rng.uniform(
                0.1, 0.9
            )
            columns = slice(int((joint - 0.6) * PIXELS_PER_WIDTH), math.ceil((joint + 0.6) * PIXELS_PER_WIDTH))
            skin[:, columns] -= depth * compute_gaussian((AXIAL_POSITIONS[columns] - line) / rng.uniform(0.01, 0.03))
    return skin
