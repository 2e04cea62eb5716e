"""The encoder's output heads."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fvedge.runtime.inference import EMBEDDING_SIZE, MAP_SHAPE
from fvedge.training.models.layers import StoredNameModule, make_conv_bn_relu

# Added to a map's energy, in cells, before normalization: a map with few active cells keeps a norm well below 1.
ENERGY_EPSILON = 32.0


class VeinMapHead(StoredNameModule):
    """A feature pyramid that produces the vein map, whose norm measures how much vein pattern is visible.

    Args:
        channels: Channel counts of the backbone's features at strides 4, 8 and 16.
    """

    STORED_NAMES: ClassVar[dict[str, str]] = {
        "stride16_lateral": "wide",
        "stride8_lateral": "middle",
        "stride8_fusion": "mix",
        "stride4_lateral": "fine",
        "output": "out",
    }

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.stride16_lateral = nn.Conv2d(channels[2], 48, 1)
        self.stride8_lateral = nn.Conv2d(channels[1], 48, 1)
        self.stride8_fusion = make_conv_bn_relu(48, 32)
        self.stride4_lateral = nn.Conv2d(channels[0], 32, 1)
        self.output = nn.Sequential(
            make_conv_bn_relu(32, 32, groups=32),
            make_conv_bn_relu(32, 32, 1),
            nn.Conv2d(32, MAP_SHAPE[2], 3, padding=1),
        )

    def forward(self, stride4: Tensor, stride8: Tensor, stride16: Tensor) -> Tensor:
        """Return float32 maps of shape (N, *MAP_SHAPE), each with a norm below 1."""
        fused = self.stride8_lateral(stride8) + functional.interpolate(
            self.stride16_lateral(stride16), scale_factor=2.0
        )
        fused = self.stride8_fusion(fused)
        cells = self.output(self.stride4_lateral(stride4) + functional.interpolate(fused, scale_factor=2.0)).float()
        # Bound each cell's norm, so that a single speck common to two images cannot produce a match.
        cells = cells / torch.sqrt(1 + (cells * cells).sum(1, keepdim=True))
        cells = cells / torch.sqrt(ENERGY_EPSILON + (cells * cells).sum((1, 2, 3), keepdim=True))
        vein_map: Tensor = cells.permute(0, 3, 2, 1)
        return vein_map


class EmbeddingAsMap(StoredNameModule):
    """Replaces the vein map in the paper's embedding-only network, so that the runtime needs only one code path.

    The map holds permuted copies of the embedding with random signs. At zero offset the correlation of two such maps
    equals the cosine of their embeddings; at any other offset it is near zero.
    """

    STORED_NAMES: ClassVar[dict[str, str]] = {"indices": "places"}
    indices: Tensor
    signs: Tensor

    def __init__(self) -> None:
        super().__init__()
        value_count = math.prod(MAP_SHAPE)
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("indices", torch.randperm(value_count, generator=generator) % EMBEDDING_SIZE)
        signs = torch.randint(2, (value_count,), generator=generator) * 2 - 1
        self.register_buffer("signs", signs * math.sqrt(EMBEDDING_SIZE / value_count))

    def forward(self, embedding: Tensor) -> Tensor:
        """Convert (N, EMBEDDING_SIZE) to (N, *MAP_SHAPE)."""
        return (embedding[:, self.indices] * self.signs).view(-1, *MAP_SHAPE)


class LocalSpectrum(StoredNameModule):
    """Windowed Fourier magnitudes of a vein map, which are nearly invariant to the finger's shift and roll."""

    STORED_NAMES: ClassVar[dict[str, str]] = {"normalization": "standardise"}
    fourier_basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        axial, lateral = torch.meshgrid(torch.arange(MAP_SHAPE[0]), torch.arange(MAP_SHAPE[1]), indexing="ij")
        frequencies = [(u, v) for u in (-1, 0, 1) for v in range(1, 6)] + [(1, 0)]
        phases = torch.stack([2 * torch.pi * (u * axial / 12 + v * lateral / 16) for u, v in frequencies])
        distances = torch.stack(
            [((axial - center) / 4) ** 2 + ((lateral - 7.5) / 8) ** 2 for center in (5, 12, 19, 26)]
        )
        windows = torch.exp(-distances / 2).where(distances < 16, 0)[:, None]
        basis = torch.stack([windows * phases.cos(), windows * phases.sin()])
        self.register_buffer("fourier_basis", basis.flatten(0, 2).flatten(1).T.contiguous(), persistent=False)
        self.normalization = nn.BatchNorm2d(EMBEDDING_SIZE)

    def forward(self, vein_map: Tensor) -> Tensor:
        """Convert (N, *MAP_SHAPE) to standardized features of shape (N, EMBEDDING_SIZE)."""
        with torch.autocast(vein_map.device.type, enabled=False):
            coefficients = vein_map.flatten(1, 2).transpose(1, 2) @ self.fourier_basis
            real, imaginary = (coefficients * coefficients).split(self.fourier_basis.shape[1] // 2, 2)
            root_magnitude = torch.sqrt(torch.sqrt(real + imaginary + 1e-4))
            spectrum: Tensor = self.normalization(root_magnitude.reshape(-1, EMBEDDING_SIZE, 1, 1)).flatten(1)
            return spectrum
