"""Scale a trained encoder's output so that its impostor scores do not exceed the bundled model's.

A small gallery has too few impostor scores to calibrate a threshold, and uses a fixed curve that was fitted to the
bundled model. That curve is valid for another model only if its impostor scores are no higher.
"""

from functools import cache

import numpy as np
import torch

from fvedge.runtime.extraction import MIN_FEATURE_ENERGY, Template
from fvedge.runtime.matching import compute_similarities
from fvedge.runtime.utils.arrays import Array
from fvedge.training.checkpoint import load_checkpoint
from fvedge.training.losses import compute_feature_energy
from fvedge.training.models import Encoder
from fvedge.training.synthetic_data import CAPTURES_PER_FINGER, NEGATIVES_PER_GROUP, render_encoder_group

SENSOR_COUNT = 16
TAIL_FRACTION = 0.02  # the highest impostor scores, whose mean is compared
# Correcting a larger ratio would scale vein maps below MIN_FEATURE_ENERGY.
MAX_SCORE_RATIO = 1.25
# The finger detector rejects most non-finger samples before the feature energy check.
MAX_NEGATIVE_ACCEPT_RATE = 0.1
_SEED = 2**20 + 1  # distinct from the seeds of pretraining and distillation


@torch.no_grad()
def fit_whitening(encoder: Encoder) -> None:
    """Refit the encoder's whitening filter in place, on synthetic captures."""
    encoder.whitening.reset()
    encoder.whitening.fit(torch.cat([encoder(inputs)[1] for inputs in _get_capture_pairs()]))


def calibrate_output_gain(encoder: Encoder) -> str | None:
    """Set `encoder.gain` so that the impostor score tail is no higher than the bundled model's.

    Args:
        encoder: The trained encoder, on the CPU. Modified in place.

    Returns:
        None if the model is deployable. Otherwise each failed check, with the measured value and its limit.
    """
    encoder.gain = 1.0
    if encoder.is_embedding_only:  # impostor similarities are much higher for embeddings than for vein maps
        return "it has no vein map, which access control requires (--no-vein-map)"
    score_ratio = compute_impostor_tail_mean(encoder) / _get_bundled_tail_mean()
    if 1 < score_ratio <= MAX_SCORE_RATIO:
        encoder.gain = round(score_ratio**-0.5, 3)
    failures = []
    if not score_ratio <= MAX_SCORE_RATIO:  # also true for NaN
        failures.append(
            f"its highest impostor scores are {score_ratio:.3f} times the bundled model's (limit {MAX_SCORE_RATIO})"
        )
    if (accept_rate := compute_negative_accept_rate(encoder)) > MAX_NEGATIVE_ACCEPT_RATE:
        failures.append(
            f"{accept_rate:.1%} of non-finger samples pass its feature energy check "
            f"(limit {MAX_NEGATIVE_ACCEPT_RATE:.0%})"
        )
    return "; ".join(failures) or None


@torch.no_grad()
def compute_impostor_tail_mean(encoder: Encoder) -> float:
    """Return the mean of the highest TAIL_FRACTION of same-sensor impostor similarities on synthetic captures."""
    similarities: list[Array] = []
    for inputs in _get_capture_pairs():
        outputs = zip(*(output.numpy() for output in encoder(inputs)), strict=True)
        vein_maps = np.array([Template.from_outputs(*output).vein_map for output in outputs])
        for index in range(len(vein_maps) - 2):
            next_finger_start = index // 2 * 2 + 2
            similarities.append(compute_similarities(vein_maps[index], vein_maps[next_finger_start:]))
    scores = np.sort(np.concatenate(similarities))
    return float(scores[-int(TAIL_FRACTION * len(scores)) :].mean())


@torch.no_grad()
def compute_negative_accept_rate(encoder: Encoder) -> float:
    """Return the fraction of synthetic non-finger samples that pass the feature energy check."""
    negatives = (group[-NEGATIVES_PER_GROUP:].float() for group in _get_sensor_groups())
    energies = torch.cat([compute_feature_energy(encoder(inputs)[1]) for inputs in negatives])
    return float((energies >= MIN_FEATURE_ENERGY).float().mean())


@cache
def _get_bundled_tail_mean() -> float:
    return compute_impostor_tail_mean(load_checkpoint().encoder)


def _get_capture_pairs() -> list[torch.Tensor]:
    """Return one input batch per sensor, with two consecutive captures of each finger."""
    return [
        group[:-NEGATIVES_PER_GROUP].unflatten(0, (-1, CAPTURES_PER_FINGER))[:, :2].flatten(0, 1).float()
        for group in _get_sensor_groups()
    ]


@cache
def _get_sensor_groups() -> list[torch.Tensor]:
    return [torch.from_numpy(render_encoder_group(_SEED, index)[0]) for index in range(SENSOR_COUNT)]
