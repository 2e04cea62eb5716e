"""The equations of "FedPSFV: Personalized Federated Learning via Prototype Sharing for Finger Vein Recognition"."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fvedge.runtime.sobel import compute_gradient
from fvedge.runtime.utils.arrays import Array

SIGMOID_STEEPNESS = 10  # u in the paper
CONCENTRATION = 0.33  # h
MARGIN = 0.4  # m
LOGIT_SCALE = 32.0  # s; the paper gives no value


def compute_edge_intensity(roi: Array) -> float:
    """FedPSFV Eq. 5: return the sum of the thresholded Sobel gradient of a 2-D uint8 image."""
    return float(compute_gradient(roi).sum(dtype=np.int64))


def compute_class_means(values: Tensor, labels: Tensor) -> Tensor:
    """Average the rows of each class. For embeddings, these are the prototypes of FedPSFV Eq. 6.

    Args:
        values: Shape (N, D).
        labels: int64 class indices in [0, C), shape (N,).

    Returns:
        Shape (C, D).
    """
    counts = torch.bincount(labels)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add_(0, labels, values)
    return sums / counts[:, None]


def compute_quality(intensities: Tensor) -> Tensor:
    """FedPSFV Eq. 10-11: map edge intensities to quality scores.

    Args:
        intensities: Mean edge intensity of each finger, shape (C,).

    Returns:
        Scores in (0, 100), shape (C,). All are 50 if the intensities are equal.
    """
    value_range = intensities.max() - intensities.min()
    scaled = (intensities - intensities.min()) / value_range if value_range > 0 else torch.full_like(intensities, 0.5)
    return 100 * torch.sigmoid(SIGMOID_STEEPNESS * (scaled - 0.5))


def compute_finger_qualities(rois: Sequence[Array], labels: Tensor) -> Tensor:
    """FedPSFV Algorithm 1: return the quality score of each class, from N uint8 `rois` and their class `labels`."""
    intensities = torch.tensor([[compute_edge_intensity(roi)] for roi in rois])
    return compute_quality(compute_class_means(intensities, labels)[:, 0])


def compute_quality_indicator(qualities: Tensor) -> Tensor:
    """FedPSFV Eq. 12: standardize quality scores over a batch.

    Args:
        qualities: Shape (N,).

    Returns:
        Values in [-1, 1], shape (N,). All are 0 if the scores are equal.
    """
    deviation = qualities.std(correction=0)
    if not deviation > 1e-5 * qualities.abs().max():  # rounding gives equal values a small nonzero deviation
        return torch.zeros_like(qualities)
    return ((qualities - qualities.mean()) / deviation * CONCENTRATION).clamp(-1, 1)


def apply_margin(cosines: Tensor, indicator: Tensor) -> Tensor:
    """FedPSFV Eq. 13-15: apply the angular and additive margins.

    Args:
        cosines: Cosine similarity of each sample to its target class.
        indicator: The output of `compute_quality_indicator`, with the same shape.

    Returns:
        The target logits before multiplication by LOGIT_SCALE.
    """
    angle = torch.acos(cosines.clamp(-1 + 1e-6, 1 - 1e-6)) - MARGIN * indicator
    # The cosine is monotonic on [0, pi] only. Outside that interval, the gradient would have the wrong sign.
    return torch.cos(angle.clamp(0, math.pi)) - (MARGIN * indicator + MARGIN)


def compute_edge_adavein_loss(
    embeddings: Tensor,
    labels: Tensor,
    indicator: Tensor,
    classifier: Tensor,
    remote_prototypes: Tensor,
    duplicate_class_indices: Tensor,
) -> Tensor:
    """FedPSFV Eq. 9 and 16: margin softmax over the local classes and the other clients' prototypes.

    Args:
        embeddings: Shape (N, D).
        labels: int64 local class indices, shape (N,).
        indicator: The output of `compute_quality_indicator`, shape (N,).
        classifier: Local class weights, shape (C, D).
        remote_prototypes: Shape (M, D). They receive no gradient.
        duplicate_class_indices: For each remote prototype, the local class of the same finger, or -1. Shape (M,).
            A prototype is not used as a negative for that class.

    Returns:
        The mean cross-entropy, a scalar.
    """
    class_weights = functional.normalize(torch.cat([classifier, remote_prototypes.detach()]))
    cosines = functional.normalize(embeddings) @ class_weights.T
    targets = labels[:, None]
    cosines = cosines.scatter(1, targets, apply_margin(cosines.gather(1, targets), indicator[:, None]))
    is_duplicate = functional.pad(targets == duplicate_class_indices, (len(classifier), 0))
    return functional.cross_entropy((LOGIT_SCALE * cosines).masked_fill(is_duplicate, -math.inf), labels)


def average_weights(client_weights: Sequence[Mapping[str, Tensor]], image_counts: Sequence[int]) -> dict[str, Tensor]:
    """FedPSFV Eq. 17: average the clients' weights in proportion to their image counts.

    Args:
        client_weights: Each client's tensors, with identical keys and shapes.
        image_counts: Each client's number of training images.

    Returns:
        The averages, in the input dtypes. Summation in float64 preserves a weight that is equal on all clients.
    """
    fractions = torch.tensor(image_counts, dtype=torch.float64) / sum(image_counts)
    averages = {}
    for name, tensor in client_weights[0].items():
        stacked = torch.stack([weights[name] for weights in client_weights])
        averages[name] = torch.tensordot(fractions, stacked.double(), 1).to(tensor.dtype)
    return averages


def merge_prototypes(prototypes: Tensor, image_counts: Tensor) -> Tensor:
    """FedPSFV Eq. 18: merge several clients' prototypes of one finger.

    Args:
        prototypes: Shape (K, D).
        image_counts: Number of images in each prototype, shape (K,).

    Returns:
        Shape (D,). It includes the paper's factor 1/K, which the normalization in the loss cancels.
    """
    return (image_counts / image_counts.sum()) @ prototypes / len(prototypes)
