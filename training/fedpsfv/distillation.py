"""Distillation from the bundled model on synthetic sensors, which limits catastrophic forgetting of other sensors."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from fvedge.training.checkpoint import load_checkpoint
from fvedge.training.losses import compute_feature_energy
from fvedge.training.models import Encoder
from fvedge.training.synthetic_data import (
    CAPTURES_PER_FINGER,
    FINGERS_PER_GROUP,
    NEGATIVES_PER_GROUP,
    render_encoder_group,
)

SENSOR_COUNT = 64  # each is rendered on first use
BATCH_SIZE = 24  # images of one sensor, including all of its non-finger samples
_SEED = 2**20  # distinct from the seeds of pretraining


def compute_distillation_loss(encoder: Encoder, rng: np.random.Generator) -> Tensor:
    """Compute the distance from the bundled model's outputs on one random synthetic sensor.

    Args:
        encoder: The student, with its whitening filter reset.
        rng: Selects the sensor and the images.

    Returns:
        A scalar: the mean squared distance of vein maps and embeddings, plus the mean absolute error of feature energy.
    """
    teacher_outputs = _get_teacher_outputs(int(rng.integers(SENSOR_COUNT)))
    capture_count = FINGERS_PER_GROUP * CAPTURES_PER_FINGER
    indices = [
        *rng.choice(capture_count, BATCH_SIZE - NEGATIVES_PER_GROUP, replace=False).tolist(),
        *range(-NEGATIVES_PER_GROUP, 0),
    ]
    device = next(encoder.parameters()).device
    inputs, teacher_embeddings, teacher_maps = (tensor[indices].to(device) for tensor in teacher_outputs)
    embeddings, vein_maps = encoder(inputs.float())
    map_distances = (vein_maps - teacher_maps).square().sum((1, 2, 3))
    distances = map_distances + (embeddings - teacher_embeddings).square().sum(1) / 4
    energy_errors = (compute_feature_energy(vein_maps) - compute_feature_energy(teacher_maps)).abs()
    # The clamp removes the gradient for a checkpoint whose features are unrelated to the bundled model's.
    # The energy term always applies, because the runtime rejects non-finger frames by their feature energy.
    loss: Tensor = distances.clamp(max=1).mean() + energy_errors.mean()
    return loss


@cache
@torch.no_grad()
def _get_teacher_outputs(sensor_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return one synthetic sensor's inputs, with the teacher's embeddings and vein maps."""
    inputs = torch.from_numpy(render_encoder_group(_SEED, sensor_index)[0])
    embeddings, vein_maps = _load_teacher()(inputs.float())
    return inputs, embeddings, vein_maps


@cache
def _load_teacher() -> Encoder:
    teacher = load_checkpoint().encoder
    teacher.whitening.reset()  # the student also trains without whitening
    return teacher
