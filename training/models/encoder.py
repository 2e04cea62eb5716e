"""The encoder network: a backbone with an embedding head and a vein map head."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from fvedge.runtime.extraction import ROI_SHAPE
from fvedge.runtime.inference import EMBEDDING_SIZE
from fvedge.training.models.compact import CompactBackbone
from fvedge.training.models.contrast import LocalContrast
from fvedge.training.models.heads import EmbeddingAsMap, LocalSpectrum, VeinMapHead
from fvedge.training.models.sensor_filter import SensorFilter
from fvedge.training.models.whitening import EmbeddingWhitening, Whitening

PAPER_BACKBONE = "mobilenetv3"
# The three backbones of the FedPSFV paper, with their timm model names.
TIMM_MODELS = {
    PAPER_BACKBONE: "mobilenetv3_large_100.ra_in1k",
    "efficientnetv2-s": "efficientnetv2_rw_s.ra2_in1k",
    "convnext-tiny": "convnext_tiny.fb_in1k",
}
COMPACT_BACKBONE = "compact"
BACKBONES = (COMPACT_BACKBONE, *TIMM_MODELS)
# On SDUMLA-HMT's training subjects, the spectrum missed the candidate list a quarter as often as the deep features.
DEEP_FEATURE_WEIGHT = 0.4
SENSOR_FILTER_KEY = "sensor_filter.basis"  # in the `state_dict` of a personalized encoder


def _create_backbone(kind: str, imagenet: bool) -> tuple[nn.Module, list[int]]:
    """Return a backbone, and the channel counts of its outputs at strides 4, 8, 16 and 32."""
    if kind == COMPACT_BACKBONE:
        compact = CompactBackbone()
        return compact, compact.channels
    backbone = timm.create_model(
        TIMM_MODELS[kind], pretrained=imagenet, in_chans=2, features_only=True, out_indices=(-4, -3, -2, -1)
    )
    return backbone, backbone.feature_info.channels()  # type: ignore[union-attr, operator]


class Encoder(nn.Module):
    """Maps an enhanced ROI to an embedding for the candidate search and a vein map for the comparison.

    Args:
        imagenet: Whether to download ImageNet weights for the backbone.
        kind: One of BACKBONES.
        vein_map: If False, build the paper's network, whose map is derived from its embedding.

    Attributes:
        gain: Scale of the vein map. Training lowers it if the model's impostor scores are too high.
        sensor_filter: The last layer of a personalized encoder, or None.
    """

    def __init__(self, imagenet: bool = False, kind: str = PAPER_BACKBONE, vein_map: bool = True) -> None:
        super().__init__()
        self.kind, self.is_embedding_only = kind, not vein_map
        self.gain = 1.0
        self.contrast = LocalContrast()
        self.backbone, (*channels, deep_channels) = _create_backbone(kind, imagenet)
        self.vein_map = VeinMapHead(channels) if vein_map else EmbeddingAsMap()
        self.spectrum = LocalSpectrum() if vein_map else nn.Identity()
        self.whitening = Whitening()
        self.sensor_filter: SensorFilter | None = None
        # Format 1 checkpoints of the other backbones have no such layer.
        self.embedding_whitening = EmbeddingWhitening() if kind == COMPACT_BACKBONE and vein_map else None
        deep_shape = (ROI_SHAPE[0] // 32, ROI_SHAPE[1] // 32)
        self.embedding = nn.Sequential(
            # A global depthwise convolution, unlike global pooling, preserves position.
            nn.Conv2d(deep_channels, deep_channels, deep_shape, groups=deep_channels, bias=False),
            nn.BatchNorm2d(deep_channels),
            nn.Conv2d(deep_channels, EMBEDDING_SIZE, 1, bias=False),
            nn.BatchNorm2d(EMBEDDING_SIZE),
            nn.Flatten(),
        )

    def reset_whitening(self) -> None:
        """Make the whitening of both outputs the identity, and remove the sensor filter that follows it."""
        self.whitening.reset()
        self.sensor_filter = None
        if self.embedding_whitening:
            self.embedding_whitening.reset()

    def forward(self, input_tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Encode a batch.

        Args:
            input_tensor: float32 (N, 2, *ROI_SHAPE), from `sobel.enhance`.

        Returns:
            Unit embeddings (N, EMBEDDING_SIZE) and vein maps (N, *MAP_SHAPE), both float32.
        """
        normalized = self.contrast(input_tensor).contiguous(memory_format=torch.channels_last)
        *features, deep_features = self.backbone(normalized)
        deep_embedding = self.embedding(deep_features).float()
        if self.is_embedding_only:
            embedding = functional.normalize(deep_embedding)
            return embedding, self.vein_map(embedding)
        vein_map = self.vein_map(*features)
        # Detached, so that the embedding loss cannot trade away detail of the map, which determines the decision.
        embedding = DEEP_FEATURE_WEIGHT * deep_embedding + self.spectrum(vein_map.detach())
        embedding = functional.normalize(self.embedding_whitening(embedding) if self.embedding_whitening else embedding)
        vein_map = self.whitening(vein_map)
        vein_map = self.sensor_filter(vein_map) if self.sensor_filter else vein_map
        return embedding, vein_map if self.gain == 1 else self.gain * vein_map
