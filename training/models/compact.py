"""The compact backbone: plain 3x3 convolutions, which edge CPUs execute far more efficiently than depthwise ones."""

from torch import Tensor, nn

from fvedge.training.models.layers import make_conv_bn_relu

STEM_CHANNELS = 16
# (channels, residual blocks) at strides 4, 8, 16 and 32. Multiples of 16 fill ONNX Runtime's blocked layout.
STAGES = ((32, 1), (48, 2), (64, 1), (96, 0))


class ResidualConv(nn.Module):
    """One 3x3 convolution with batch normalization and an identity shortcut, followed by ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = make_conv_bn_relu(channels, channels)[:-1]

    def forward(self, features: Tensor) -> Tensor:
        """Transform (N, channels, rows, columns) to the same shape."""
        output: Tensor = features + self.convolution(features)
        return output.relu()


class CompactBackbone(nn.Module):
    """A small residual network.

    Attributes:
        channels: Channel counts of the outputs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.channels = [channels for channels, _ in STAGES]
        self.stem = make_conv_bn_relu(2, STEM_CHANNELS, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                make_conv_bn_relu(in_channels, channels, stride=2),
                *(ResidualConv(channels) for _ in range(block_count)),
            )
            for in_channels, (channels, block_count) in zip([STEM_CHANNELS, *self.channels], STAGES, strict=False)
        )

    def forward(self, input_tensor: Tensor) -> list[Tensor]:
        """Return the features of (N, 2, rows, columns) at strides 4, 8, 16 and 32."""
        features = [self.stem(input_tensor)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]
