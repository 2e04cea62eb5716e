"""Loss functions of the encoder and the finger detector."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fvedge.training.map_similarity import compute_map_similarities


def compute_map_loss(maps: Tensor, labels: Tensor, scale: float = 24.0, margin: float = 0.1) -> Tensor:
    """Compute a contrastive loss on vein maps.

    Each mated pair is ranked against its probe's non-mated pairs, and also against those of the entire batch,
    because a deployment uses one threshold for all subjects.

    Args:
        maps: Shape (groups, N, *MAP_SHAPE). Each group is from one sensor.
        labels: Finger indices, shape (groups, N).
        scale: Inverse softmax temperature.
        margin: Subtracted from each mated similarity.

    Returns:
        A scalar.
    """
    is_mated = labels[:, ::2, None] == labels[:, None]  # similarity is symmetric, so half the probes suffice
    logits = scale * compute_map_similarities(maps[:, ::2], maps, is_mated)
    probe_impostors = logits.masked_fill(is_mated, -1e4).logsumexp(2, keepdim=True)
    batch_impostors = probe_impostors.flatten().logsumexp(0) - math.log(probe_impostors.numel())
    genuine = logits - scale * margin
    pair_losses = _compute_pair_loss(genuine, probe_impostors) + _compute_pair_loss(genuine, batch_impostors + 1)
    return _compute_masked_mean(pair_losses, is_mated & _make_off_diagonal_mask(maps[0])[::2]) / 2


def compute_feature_energy(maps: Tensor) -> Tensor:
    """Return the squared norm of each of (N, *MAP_SHAPE), which the runtime's quality check thresholds."""
    return maps.square().sum((1, 2, 3))


def compute_embedding_loss(embeddings: Tensor, labels: Tensor, scale: float = 24.0, margin: float = 0.1) -> Tensor:
    """Compute a contrastive loss on embeddings.

    Args:
        embeddings: Unit vectors, shape (N, EMBEDDING_SIZE).
        labels: Finger indices, shape (N,).
        scale: Inverse softmax temperature.
        margin: Subtracted from each mated cosine.

    Returns:
        A scalar.
    """
    logits = scale * (embeddings @ embeddings.T).float()
    is_mated = labels[:, None] == labels
    impostors = logits.masked_fill(is_mated, -1e4).logsumexp(1, keepdim=True)
    pair_losses = _compute_pair_loss(logits - scale * margin, impostors)
    return _compute_masked_mean(pair_losses, is_mated & _make_off_diagonal_mask(embeddings))


def compute_detector_loss(
    logits: Tensor, keypoints: Tensor, has_finger: Tensor, is_vertical: Tensor, true_keypoints: Tensor
) -> Tensor:
    """Compute the finger detector's loss.

    Args:
        logits: The detector's first output, shape (N, 2).
        keypoints: Its second output, shape (N, 2, 3, KEYPOINT_COUNT).
        has_finger: Boolean ground truth, shape (N,).
        is_vertical: Boolean ground truth, shape (N,).
        true_keypoints: Shape (N, 3, KEYPOINT_COUNT).

    Returns:
        A scalar.
    """
    cross_entropy = functional.binary_cross_entropy_with_logits
    keypoints = torch.where(is_vertical[:, None, None], keypoints[:, 1], keypoints[:, 0])
    usable = true_keypoints[:, 2]
    width = (true_keypoints[:, 1] - true_keypoints[:, 0]).amax(1).clamp(min=0.15)[:, None]
    edge_loss = ((keypoints[:, :2] - true_keypoints[:, :2]).abs().mean(1) / width * usable).mean(1)
    extent_loss = cross_entropy(keypoints[:, 2].logit(1e-6), usable, reduction="none").mean(1)
    orientation_loss = cross_entropy(logits[:, 1], is_vertical.float(), reduction="none")
    geometry_loss = ((15 * edge_loss + 2 * extent_loss + orientation_loss) * has_finger).mean()
    return cross_entropy(logits[:, 0], has_finger.float()) + geometry_loss


def _compute_pair_loss(genuine: Tensor, impostors: Tensor) -> Tensor:
    """Return a softmax loss that grows only logarithmically, because some synthetic mated pairs do not overlap."""
    return 4 * torch.log1p(functional.softplus(impostors - genuine) / 4)


def _make_off_diagonal_mask(batch: Tensor) -> Tensor:
    return ~torch.eye(len(batch), dtype=torch.bool, device=batch.device)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
