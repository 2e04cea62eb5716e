"""One epoch of training on a client's images."""

import ctypes
import math
import platform
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fvedge.runtime.utils.progress import track_progress
from fvedge.training.fedpsfv import equations
from fvedge.training.fedpsfv.batches import create_input_batch, sample_batches
from fvedge.training.fedpsfv.dataset import ClientDataset
from fvedge.training.fedpsfv.distillation import compute_distillation_loss
from fvedge.training.fedpsfv.errors import TrainingError
from fvedge.training.fedpsfv.messages import (
    Message,
    Task,
)
from fvedge.training.fedpsfv.settings import Settings
from fvedge.training.fedpsfv.validation import encode_rois
from fvedge.training.losses import compute_feature_energy, compute_map_loss
from fvedge.training.models import Encoder, Whitening

EMBEDDING_LOSS_WEIGHT = 0.05  # of the paper's loss, relative to the vein map loss
# At 2, training on FV-USM doubled the FNMR of other, synthetic sensors.
DISTILLATION_LOSS_WEIGHT = 6.0
DISTILLATION_INTERVAL_STEPS = 2
# Every training image contains a finger, so feature energy below this is penalized even at low contrast.
TARGET_FEATURE_ENERGY = 0.8
WARMUP_STEPS = 10  # in every round, because the optimizer state is reset
MAX_GRADIENT_NORM = 5.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt parameters, from <malloc.h>


class LocalTrainer:
    """Trains an encoder on one dataset.

    Args:
        dataset: The client's images.
        device: The device of the encoder.
    """

    def __init__(self, dataset: ClientDataset, device: torch.device) -> None:
        self._dataset, self._device = dataset, device
        self._capture_counts = [len(finger.rois) for finger in dataset.training_fingers]
        self._rois = [roi for finger in dataset.training_fingers for roi in finger.rois]
        self._labels = torch.repeat_interleave(torch.tensor(self._capture_counts, dtype=torch.int64))
        configure_allocator()

    @property
    def image_count(self) -> int:
        """The number of training images."""
        return len(self._rois)

    def train_round(self, encoder: Encoder, task: Message[Task]) -> float:
        """Train the encoder in place for one epoch, and return the mean loss.

        Raises:
            TrainingError: The loss is NaN or infinite.
        """
        # Train with an identity filter, or the network would learn to invert the whitening.
        whitening, encoder.whitening = encoder.whitening, Whitening().to(self._device)
        loss = self._train_epoch(encoder, task)
        encoder.whitening = whitening
        return loss

    def compute_prototypes(self, encoder: Encoder) -> Tensor:
        """FedPSFV Eq. 6."""
        return equations.compute_class_means(encode_rois(encoder, self._rois, self._dataset.name)[0], self._labels)

    @cached_property
    def _finger_qualities(self) -> Tensor:
        return equations.compute_finger_qualities(self._rois, self._labels).to(self._device)

    def _train_epoch(self, encoder: Encoder, task: Message[Task]) -> float:
        """Train the encoder in place, and return the mean loss."""
        settings, round_index, name = task.header.settings, task.header.round_index, self._dataset.name
        rng = np.random.default_rng([settings.seed, round_index, int(self._dataset.compute_digest(), 16)])
        # The paper keeps a randomly initialized classifier. Starting from the prototypes needs no stored state.
        classifier = nn.Parameter(self.compute_prototypes(encoder).to(self._device))
        remote_prototypes = task.prototypes.to(self._device)
        duplicate_class_indices = self._find_duplicate_classes(task).to(self._device)
        parameters = _prepare_for_training(encoder, settings)
        optimizer = torch.optim.AdamW([*parameters, classifier], weight_decay=0.0, fused=True)
        features: list[Tensor] = []  # before normalization, for the feature norm margin
        hook = encoder.embedding.register_forward_hook(
            lambda _module, _inputs, output: features.append(output.detach())
        )

        batches, total_loss = sample_batches(rng, self._capture_counts), 0.0
        for step, batch in enumerate(track_progress(list(batches), f"{name}, round {round_index}", "step")):
            rois = [self._dataset.training_fingers[label].rois[index] for label, index in batch.reshape(-1, 2)]
            labels = torch.tensor(batch[..., 0].ravel(), device=self._device)
            embeddings, vein_maps = encoder(torch.from_numpy(create_input_batch(rng, rois)).to(self._device))
            feature_norms = features.pop().norm(dim=1)
            qualities = self._finger_qualities[labels] if settings.use_edge_margin else feature_norms
            indicator = equations.compute_quality_indicator(qualities)
            loss = equations.compute_edge_adavein_loss(
                embeddings, labels, indicator, classifier, remote_prototypes, duplicate_class_indices
            )
            if settings.use_vein_map:
                group_shape = batch.shape[:2]
                loss = EMBEDDING_LOSS_WEIGHT * loss
                loss = loss + compute_map_loss(vein_maps.unflatten(0, group_shape), labels.view(group_shape))
                loss += (TARGET_FEATURE_ENERGY - compute_feature_energy(vein_maps)).relu().mean()
            optimizer.zero_grad()
            loss.backward()
            total_loss += loss.item()
            if settings.use_vein_map and not settings.from_imagenet and step % DISTILLATION_INTERVAL_STEPS == 0:
                (DISTILLATION_LOSS_WEIGHT * compute_distillation_loss(encoder, rng)).backward()
                features.clear()
            optimizer.param_groups[0]["lr"] = _compute_learning_rate(settings, round_index, step, len(batches))
            nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
            optimizer.step()
        hook.remove()
        if not math.isfinite(total_loss):
            raise TrainingError(
                f"Training diverged on {name} (loss {total_loss}); "
                f"start a new run with a --learning-rate below {settings.learning_rate:g}."
            )
        return total_loss / len(batches)

    def _find_duplicate_classes(self, task: Message[Task]) -> Tensor:
        """Return, for each remote prototype, the local class of the same shared finger, or -1."""
        class_indices = torch.full((len(task.prototypes),), -1)
        for class_index, finger in enumerate(self._dataset.training_fingers):
            if finger.shared_id in task.header.shared_fingers:
                class_indices[task.header.shared_fingers[finger.shared_id]] = class_index
        return class_indices


def _compute_learning_rate(settings: Settings, round_index: int, step: int, step_count: int) -> float:
    """Combine a cosine decay over the run with a linear warmup in each round."""
    progress = (round_index - 1 + step / step_count) / settings.round_count
    warmup_factor = min(1, (step + 1) / min(WARMUP_STEPS, step_count))
    return settings.learning_rate * warmup_factor * (1 + math.cos(math.pi * progress)) / 2


def _prepare_for_training(encoder: Encoder, settings: Settings) -> list[nn.Parameter]:
    """Set the encoder's mode, freeze layers when fine-tuning, and return the trainable parameters."""
    # Fine-tuning freezes batch-norm statistics: those of a few sensors would reduce accuracy on all others.
    encoder.train(settings.from_imagenet)
    if not settings.from_imagenet:
        # Depthwise kernels have few weights, and their gradients take an eighth of the step time.
        for layer in encoder.backbone.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                layer.requires_grad_(False)
    return [parameter for parameter in encoder.parameters() if parameter.requires_grad]


def configure_allocator() -> None:
    """Stop glibc from releasing large blocks after each step. The page faults take a fifth of the step time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
