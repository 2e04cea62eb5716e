"""Batch sampling and image augmentation."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from fvedge.runtime.extraction import ROI_SHAPE
from fvedge.runtime.sobel import enhance
from fvedge.runtime.utils.arrays import Array

# Vein map comparison is expensive, so the contrastive loss compares images within a group only.
GROUPS_PER_BATCH = 2
MAX_TRIPLETS_PER_GROUP = 8
TRIPLET_SIZE = 3
# Pairs with a large shift or roll are rare in real datasets, but cause most of their errors.
LARGE_DISPLACEMENT_PROBABILITY = 0.5


def sample_batches(rng: np.random.Generator, capture_counts: Sequence[int]) -> Array:
    """Shuffle all images into the batches of one epoch.

    Each finger's captures are split into triplets. Captures and triplets are repeated to fill incomplete ones.

    Args:
        rng: The random number generator.
        capture_counts: Number of captures of each finger.

    Returns:
        int64 of shape (batch, group, image, 2). The last axis is (finger index, capture index).
    """
    capture_orders = [
        np.resize(rng.permutation(count), (math.ceil(count / TRIPLET_SIZE), TRIPLET_SIZE)) for count in capture_counts
    ]
    triplets = np.array(
        [
            [(finger_index, capture_index) for capture_index in triplet]
            for finger_index, capture_order in enumerate(capture_orders)
            for triplet in capture_order
        ]
    )
    triplets_per_group = min(MAX_TRIPLETS_PER_GROUP, math.ceil(len(triplets) / GROUPS_PER_BATCH))
    padding_count = -len(triplets) % (GROUPS_PER_BATCH * triplets_per_group)
    padding = triplets[rng.choice(len(triplets), padding_count, replace=False)]
    shuffled = rng.permutation(np.concatenate([triplets, padding]))
    return shuffled.reshape(-1, GROUPS_PER_BATCH, triplets_per_group * TRIPLET_SIZE, 2)


def create_input_batch(rng: np.random.Generator, rois: Sequence[Array]) -> Array:
    """Augment and enhance N uint8 ROIs, and return the encoder input: float32 of shape (N, 2, *ROI_SHAPE)."""
    return np.array([enhance(augment_image(rng, roi)) for roi in rois])


def augment_image(rng: np.random.Generator, roi: Array) -> Array:
    """Apply a random affine transform, blur, gamma and noise.

    Args:
        rng: The random number generator.
        roi: uint8 of shape ROI_SHAPE.

    Returns:
        uint8 of shape ROI_SHAPE, scaled to a maximum of about 255.
    """
    height, width = ROI_SHAPE
    linear = np.eye(2) + rng.normal(0, 1, (2, 2)) * [[0.03, 0.03], [0.015, 0.04]]
    center = np.array([width - 1, height - 1]) / 2
    shift = rng.normal(0, (4, 2.5))
    if rng.random() < LARGE_DISPLACEMENT_PROBABILITY:
        shift += rng.normal(0, (10, 7))
        linear[1, 0] += rng.normal(0, 0.04)
    matrix = np.c_[linear, center - linear @ center + shift]
    image = cv2.warpAffine(roi.astype(np.float32) / 255, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
    if rng.random() < 0.3:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.2))
    image = cv2.pow(image, math.exp(rng.normal(0, 0.25)))
    noise = rng.standard_normal(ROI_SHAPE, np.float32) * rng.uniform(0, 0.008)
    return cv2.convertScaleAbs(image + noise, alpha=255 / max(float(image.max()), 1e-3))
