"""Limit what prototypes reveal: one finger's prototype is a usable template, and a plain mean reveals its members."""

import math
import random
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import NormalDist

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional

from fvedge.runtime.errors import StorageError
from fvedge.runtime.utils.files import write_atomically
from fvedge.training.fedpsfv.dataset import FingerImages
from fvedge.training.fedpsfv.equations import compute_class_means
from fvedge.training.fedpsfv.messages import create_empty_prototypes

MAX_MEMBERSHIP_AUC = 0.55
# One subject changes the group sums by a vector of norm 1. With Gaussian noise of this standard deviation, the optimal
# membership test has an AUC of Phi(1 / (NOISE_STD * sqrt(2))), which is MAX_MEMBERSHIP_AUC.
NOISE_STD = 1 / (math.sqrt(2) * NormalDist().inv_cdf(MAX_MEMBERSHIP_AUC))


class PrototypeAggregator:
    """Selects the prototypes that a client sends. The server cannot change any of its arguments.

    Args:
        group_size: None sends shared fingers only. 1 sends every prototype, as in the paper. A larger value sends one
            noisy mean per `group_size` other fingers.
        release_path: Stores the noisy means, which are computed once and sent unchanged in every round and after a
            restart, because the average of several releases has less noise. Used only if `group_size` exceeds 1.
        rng: The source of the noise. None selects the operating system's generator. A seeded generator makes a
            simulation reproducible, and gives no privacy against anyone who knows the seed.
    """

    def __init__(self, group_size: int | None, release_path: Path, rng: random.Random | None = None) -> None:
        self._group_size, self._release_path, self._rng = group_size, release_path, rng or random.SystemRandom()

    def aggregate_prototypes(
        self, compute_prototypes: Callable[[], Tensor], fingers: Sequence[FingerImages]
    ) -> tuple[Tensor, dict[str, tuple[int, int]]]:
        """Compute the rows to send: one per shared finger, then those of the other fingers.

        Args:
            compute_prototypes: Returns one row per finger, shape (N, EMBEDDING_SIZE). Called only if necessary.
            fingers: The N training fingers.

        Returns:
            The rows, shape (M, EMBEDDING_SIZE), and the value of `Reply.shared_fingers`.

        Raises:
            StorageError: The file at `release_path` is corrupt.
        """
        shared_indices = {finger.shared_id: index for index, finger in enumerate(fingers) if finger.shared_id}
        shared_fingers = {
            shared_id: (row_index, len(fingers[index].rois))
            for row_index, (shared_id, index) in enumerate(shared_indices.items())
        }
        private_indices = sorted(
            set(range(len(fingers))) - set(shared_indices.values()), key=lambda index: (fingers[index].subject, index)
        )
        if self._group_size == 1:
            return compute_prototypes()[[*shared_indices.values(), *private_indices]], shared_fingers
        rows = [compute_prototypes()[list(shared_indices.values())] if shared_indices else create_empty_prototypes()]
        if self._group_size and (group_count := len(private_indices) // self._group_size):
            if not self._release_path.exists():
                subjects = [fingers[index].subject for index in private_indices]
                sums = compute_group_sums(compute_prototypes()[private_indices], subjects, group_count)
                write_atomically(self._release_path, save({"means": compute_noisy_means(sums, self._rng)}), 0o600)
            rows.append(self._read_release())
        return torch.cat(rows), shared_fingers

    def _read_release(self) -> Tensor:
        try:
            return load(self._release_path.read_bytes())["means"]
        except (SafetensorError, KeyError) as error:
            raise StorageError(
                f"{self._release_path} is corrupt; restore it, or delete it to send the means again with new noise."
            ) from error


def compute_group_index(subject: str, group_count: int) -> int:
    """Return a subject's group. It is independent of the other subjects, so removing one changes only one group."""
    return zlib.crc32(subject.encode(errors="replace")) % group_count


def compute_group_sums(prototypes: Tensor, subjects: Sequence[str], group_count: int) -> Tensor:
    """Sum one unit vector per subject in each group, so that the L2 sensitivity to a subject is 1.

    Args:
        prototypes: One row per finger, shape (N, D).
        subjects: The subject of each row.
        group_count: Number of groups.

    Returns:
        Shape (group_count, D).
    """
    subject_indices = {subject: index for index, subject in enumerate(dict.fromkeys(subjects))}
    subject_means = compute_class_means(prototypes, torch.tensor([subject_indices[subject] for subject in subjects]))
    group_indices = torch.tensor([compute_group_index(subject, group_count) for subject in subject_indices])
    sums = prototypes.new_zeros(group_count, prototypes.shape[1])
    return sums.index_add_(0, group_indices, functional.normalize(subject_means).nan_to_num())


def compute_noisy_means(group_sums: Tensor, rng: random.Random) -> Tensor:
    """Add Gaussian noise of NOISE_STD to the output of `compute_group_sums`, and scale each row to unit norm."""
    noise = torch.tensor([rng.normalvariate(0, NOISE_STD) for _ in range(group_sums.numel())])
    return functional.normalize(group_sums + noise.view_as(group_sums))
