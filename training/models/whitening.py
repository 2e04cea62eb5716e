"""ZCA whitening of the encoder's outputs.

Training favors smooth maps, which give high impostor scores to fingers whose thick veins are similar. The filters are
fitted after training, because a network that is trained through one learns to invert it.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE

CHANNEL_COUNT = MAP_SHAPE[2]
PATCH_SHAPE = (7, 3)  # in cells: axial, circumferential
DAMPING = 1.0  # relative to the mean variance; much weaker components are noise and are not amplified
AXIAL_SMOOTHING = 0.14  # weight of each axial neighbor, for tolerance to a shift of half a cell
EMBEDDING_DAMPING = 0.3  # halved the candidate list's misses on the training subjects of SDUMLA-HMT and FV-USM


def _compute_zca_matrix(samples: Tensor, damping: float) -> Tensor:
    """Return the (D, D) whitening matrix of (N, D) `samples`, damped by `damping` times the mean variance."""
    variances, eigenvectors = torch.linalg.eigh(samples.T @ samples)
    matrix: Tensor = eigenvectors * (variances / variances.mean() + damping) ** -0.5 @ eigenvectors.T
    return matrix


def restore_energy(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Scale each of a batch of 3-D `outputs` to the norm of its input, which the runtime's quality check measures."""
    input_energy, output_energy = ((cells * cells).sum((1, 2, 3), keepdim=True) for cells in (inputs, outputs))
    return outputs * torch.sqrt((input_energy + 1e-8) / (output_energy + 1e-4))


class EmbeddingWhitening(nn.Module):
    """Decorrelates the components of an embedding. It is the identity until `fit` is called.

    The matrix's diagonal is stored separately, because it would take most of the int8 range in the CPU graph.
    """

    diagonal: Tensor
    kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("diagonal", torch.empty(EMBEDDING_SIZE))
        self.register_buffer("kernel", torch.empty(EMBEDDING_SIZE, EMBEDDING_SIZE, 1, 1))
        self.reset()

    def reset(self) -> None:
        """Restore the identity."""
        self.diagonal.fill_(1)
        self.kernel.zero_()

    @torch.no_grad()
    def fit(self, embeddings: Tensor) -> None:
        """Fit the kernel to several thousand unfiltered embeddings, (N, EMBEDDING_SIZE)."""
        matrix = _compute_zca_matrix(embeddings, EMBEDDING_DAMPING)
        self.diagonal.copy_(matrix.diagonal())
        self.kernel.copy_(matrix.fill_diagonal_(0)[..., None, None])

    def forward(self, embeddings: Tensor) -> Tensor:
        """Transform (N, EMBEDDING_SIZE), as a 1x1 convolution so that the CPU graph quantizes it."""
        mixed = functional.conv2d(embeddings.reshape(-1, EMBEDDING_SIZE, 1, 1), self.kernel)
        return self.diagonal * embeddings + mixed.flatten(1)


class Whitening(nn.Module):
    """A norm-preserving filter for vein maps. It is the identity until `fit` is called."""

    kernel: Tensor
    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kernel", torch.empty(CHANNEL_COUNT, CHANNEL_COUNT, *PATCH_SHAPE))
        self.register_buffer("mean", torch.empty(CHANNEL_COUNT))
        self.reset()

    def reset(self) -> None:
        """Restore the identity filter."""
        nn.init.dirac_(self.kernel)
        self.mean.zero_()

    @torch.no_grad()
    def fit(self, maps: Tensor) -> None:
        """Fit the kernel to a few hundred unfiltered maps, (N, *MAP_SHAPE): the center rows of their patches' ZCA."""
        self.mean.copy_(maps.mean((0, 1, 2)))
        patches = functional.unfold((maps - self.mean).permute(0, 3, 1, 2), PATCH_SHAPE).transpose(1, 2).flatten(0, 1)
        transform = _compute_zca_matrix(patches, DAMPING)
        rows = transform.reshape(CHANNEL_COUNT, *PATCH_SHAPE, CHANNEL_COUNT, *PATCH_SHAPE)[:, :, PATCH_SHAPE[1] // 2]
        before, middle, after = rows[:, PATCH_SHAPE[0] // 2 - 1 : PATCH_SHAPE[0] // 2 + 2].unbind(1)
        self.kernel.copy_(middle + AXIAL_SMOOTHING * (before + after))

    def forward(self, maps: Tensor) -> Tensor:
        """Filter maps of shape (N, *MAP_SHAPE)."""
        centered = (maps - self.mean).permute(0, 3, 1, 2)
        whitened = functional.conv2d(centered, self.kernel, padding=(PATCH_SHAPE[0] // 2, PATCH_SHAPE[1] // 2)).float()
        return restore_energy(whitened, maps).permute(0, 2, 3, 1)
