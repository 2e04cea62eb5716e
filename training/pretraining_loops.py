"""The optimization loops of pretraining: the detector, distillation, and contrastive training of the encoder."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fvedge.runtime.utils.progress import create_progress_bar
from fvedge.training import losses
from fvedge.training.models import Encoder
from fvedge.training.synthetic_data import CAPTURES_PER_FINGER, FINGERS_PER_GROUP, NEGATIVES_PER_GROUP

NEGATIVE_LOSS_WEIGHT = 1.5
DISTILLATION_IMAGES_PER_GROUP = 16
MAP_WHITENING_SAMPLE_COUNT = 960
WARMUP_FRACTION = 0.03


def train_detector(detector: nn.Module, dataset: list[Tensor], step_count: int, group_count: int, rate: float) -> None:
    """Train the finger detector, with each thumbnail flipped and transposed at random.

    Args:
        detector: The network to train.
        dataset: The stacked results of `render_detector_group`.
        step_count: The number of optimizer steps.
        group_count: Groups in each batch.
        rate: The peak learning rate.
    """

    def compute_loss() -> Tensor:
        indices = torch.randint(len(dataset[0]), (group_count,))
        thumbnails, log_aspects, has_finger, keypoints = (tensor[indices].flatten(0, 1) for tensor in dataset)
        flip_columns, flip_rows, is_vertical = (_sample_mask(thumbnails, 3) for _ in range(3))
        thumbnails = torch.where(flip_columns[..., None], thumbnails.flip(3), thumbnails)
        keypoints = torch.where(flip_columns, keypoints.flip(2), keypoints)
        thumbnails = torch.where(flip_rows[..., None], thumbnails.flip(2), thumbnails)
        keypoints = torch.where(flip_rows, torch.cat([1 - keypoints[:, :2].flip(1), keypoints[:, 2:]], 1), keypoints)
        thumbnails = torch.where(is_vertical[..., None], thumbnails.transpose(2, 3), thumbnails)
        logits, predicted = detector(thumbnails.float(), torch.where(is_vertical[:, 0], -log_aspects, log_aspects))
        return losses.compute_detector_loss(logits, predicted, has_finger, is_vertical.flatten(), keypoints)

    _optimize_network(detector, compute_loss, "Detector", step_count, rate)


def distill_encoder(
    encoder: Encoder, groups: Tensor, teacher_maps: Tensor, step_count: int, group_count: int, rate: float
) -> None:
    """Regress the encoder's vein maps onto a teacher's. This converges far faster than the contrastive loss.

    Args:
        encoder: The network to train.
        groups: The stacked results of `render_encoder_group`, shape (groups, N, 2, *ROI_SHAPE).
        teacher_maps: The teacher's vein maps before whitening, shape (groups, N, *MAP_SHAPE).
        step_count: The number of optimizer steps.
        group_count: A batch has DISTILLATION_IMAGES_PER_GROUP times this many images, from any groups.
        rate: The peak learning rate.
    """
    images, targets = groups.flatten(0, 1), teacher_maps.flatten(0, 1)

    def compute_loss() -> Tensor:
        indices = torch.randint(len(images), (group_count * DISTILLATION_IMAGES_PER_GROUP,))
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            maps = encoder(images[indices].float())[1]
        return losses.compute_feature_energy(maps - targets[indices]).mean()

    _optimize_network(encoder, compute_loss, "Distillation", step_count, rate)


def train_encoder(encoder: Encoder, groups: Tensor, step_count: int, group_count: int, rate: float) -> None:
    """Train the encoder with `compute_encoder_loss`. The arguments are those of `distill_encoder`."""

    def compute_loss() -> Tensor:
        return compute_encoder_loss(encoder, groups[torch.randint(len(groups), (group_count,))])

    _optimize_network(encoder, compute_loss, "Encoder", step_count, rate)


def compute_encoder_loss(encoder: nn.Module, groups: Tensor) -> Tensor:
    """Compute the encoder's pretraining loss, with each group flipped at random.

    Args:
        encoder: The network to train.
        groups: A stack of results of `render_encoder_group`, shape (groups, N, 2, *ROI_SHAPE).

    Returns:
        A scalar.
    """
    for axis in (3, 4):
        groups = torch.where(_sample_mask(groups, 5), groups.flip(axis), groups)
    group_count, capture_count = len(groups), FINGERS_PER_GROUP * CAPTURES_PER_FINGER
    labels = (
        torch.arange(group_count * capture_count, device=groups.device).view(group_count, -1) // CAPTURES_PER_FINGER
    )
    with torch.autocast(groups.device.type, torch.bfloat16, enabled=groups.is_cuda):
        embeddings, maps = (output.unflatten(0, (group_count, -1)) for output in encoder(groups.flatten(0, 1).float()))
        loss: Tensor = (
            losses.compute_map_loss(maps[:, :capture_count], labels)
            + losses.compute_embedding_loss(embeddings[:, :capture_count].flatten(0, 1), labels.flatten()) / 2
            + NEGATIVE_LOSS_WEIGHT * losses.compute_feature_energy(maps[:, capture_count:].flatten(0, 1)).mean()
        )
    return loss


@torch.no_grad()
def compute_teacher_maps(teacher: Encoder, groups: Tensor) -> Tensor:
    """Reset the teacher's whitening filter, and return its float16 vein maps of shape (groups, N, *MAP_SHAPE)."""
    teacher.eval().reset_whitening()
    progress_bar = create_progress_bar("Teacher", "group", len(groups), groups)
    return torch.stack([teacher(group.float())[1].half() for group in progress_bar])


@torch.no_grad()
def fit_whitening(encoder: Encoder, groups: Tensor) -> None:
    """Fit the whitening filters to one capture of each finger in `groups`, of shape (groups, N, 2, *ROI_SHAPE)."""
    encoder.eval().reset_whitening()
    first_captures = groups[:, :-NEGATIVES_PER_GROUP:CAPTURES_PER_FINGER]
    embeddings, maps = map(torch.cat, zip(*(encoder(group.float()) for group in first_captures), strict=True))
    encoder.whitening.fit(maps[:MAP_WHITENING_SAMPLE_COUNT])
    if encoder.embedding_whitening:
        encoder.embedding_whitening.fit(embeddings)


def _optimize_network(
    network: nn.Module, compute_loss: Callable[[], Tensor], description: str, step_count: int, rate: float
) -> None:
    """Minimize `compute_loss` with AdamW, a linear warm-up and a cosine decay."""
    parameters = list(network.train().parameters())
    parameter_groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": 0.05},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, rate, fused=True)
    progress_bar = create_progress_bar(description, "step", step_count, range(step_count))
    recent_losses = []
    for step in progress_bar:
        warmup = min(1, (step + 1) / (WARMUP_FRACTION * step_count))
        for parameter_group in optimizer.param_groups:
            parameter_group["lr"] = rate * warmup * (1 + math.cos(math.pi * step / step_count)) / 2
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 5.0)
        optimizer.step()
        recent_losses.append(loss.detach())
        if len(recent_losses) == 100:
            progress_bar.set_postfix(loss=torch.stack(recent_losses).mean().item(), refresh=False)
            recent_losses.clear()


def _sample_mask(batch: Tensor, dimension_count: int) -> Tensor:
    """Return one random boolean for each item of `batch`, shaped to broadcast over `dimension_count` dimensions."""
    return torch.rand(len(batch), *[1] * (dimension_count - 1), device=batch.device) < 0.5
