"""The finger detector network."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fvedge.runtime.extraction import KEYPOINT_COUNT, KEYPOINT_POSITIONS
from fvedge.training.models.layers import StoredNameModule, make_conv_bn_relu


class FingerDetector(StoredNameModule):
    """A small encoder-decoder that classifies a thumbnail and regresses the finger's edges."""

    STORED_NAMES: ClassVar[dict[str, str]] = {
        "stride4_stage": "fine",
        "stride8_stage": "middle",
        "stride16_stage": "wide",
        "bottleneck": "whole",
        "classifier": "verdict",
        "context_expansion": "spread",
        "context_projection": "widen",
        "decoder": "rise",
        "keypoint_head": "trace",
    }
    positions: Tensor

    def __init__(self) -> None:
        super().__init__()
        block = make_conv_bn_relu
        self.stride4_stage = nn.Sequential(block(2, 16, stride=2), block(16, 32, stride=2))
        self.stride8_stage = nn.Sequential(block(32, 48, stride=2), block(48, 48))
        self.stride16_stage = nn.Sequential(block(48, 64, stride=2), block(64, 64), block(64, 16, 1), nn.Flatten())
        self.bottleneck = nn.Sequential(nn.Linear(16 * 16 + 1, 128), nn.ReLU())
        self.classifier = nn.Linear(128, 2)
        self.context_expansion = nn.Linear(128, 16 * 16)
        self.context_projection = nn.Conv2d(16, 48, 1)
        self.decoder = block(48, 32)
        self.keypoint_head = nn.Sequential(block(32, 32, 5, groups=32), block(32, 32, 1), nn.Conv2d(32, 2 * 5, 1))
        positions = torch.tensor(KEYPOINT_POSITIONS, dtype=torch.float32)[:, None]
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, thumbnail: Tensor, aspect: Tensor) -> tuple[Tensor, Tensor]:
        """Detect the finger.

        Args:
            thumbnail: float32 (N, 1, 64, 64), in gray levels.
            aspect: float32 (N, 1), the log of the frame's width over its height.

        Returns:
            Logits of (finger present, finger vertical), shape (N, 2); and keypoints, shape (N, 2, 3, KEYPOINT_COUNT):
            for a horizontal and for a vertical finger, the upper edge, the lower edge and the usable fraction.
        """
        log_input = torch.log(thumbnail + 4)
        linear_input = thumbnail / (thumbnail.mean((2, 3), keepdim=True) + 4) - 1
        stride4 = self.stride4_stage(torch.cat([log_input - log_input.mean((2, 3), keepdim=True), linear_input], 1))
        stride8 = self.stride8_stage(stride4)
        global_features = self.bottleneck(torch.cat([self.stride16_stage(stride8), aspect], 1))
        context = self.context_projection(self.context_expansion(global_features).view(-1, 16, 4, 4))
        decoded = self.decoder(stride8 + functional.interpolate(context, scale_factor=2.0))
        cells = self.keypoint_head(stride4 + functional.interpolate(decoded, scale_factor=2.0)).float()

        cells = torch.stack([cells[:, :5], cells[:, 5:].transpose(2, 3)], 1)
        edge_probabilities = cells[:, :, :2].softmax(3)
        edges = (edge_probabilities * (self.positions + cells[:, :, 2:4] / KEYPOINT_COUNT)).sum(3)
        usable = cells[:, :, 4:].mean(3).sigmoid()
        return self.classifier(global_features).float(), torch.cat([edges, usable], 2)
