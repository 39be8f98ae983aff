"""The network that enlarges a painted canvas to print size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.blocks import PlainBlock, conv3x3, to_channels_last
from sfumato.models.layers import build_subpixel_conv, zero_init


class SuperResolutionConfig(Config, frozen=True):
    widths: tuple[PositiveInt, PositiveInt] = (48, 24)  # at the input size and at twice that
    depth: PositiveInt = 3


class SuperResolution(nn.Module):
    """Predicts the difference from bilinear enlargement. It is local, so tiles agree."""

    factor = 4

    def __init__(self, config: SuperResolutionConfig) -> None:
        super().__init__()
        self.config, (input_width, output_width) = config, config.widths
        self.receptive_field_radius = 2 * config.depth + 4  # in input pixels
        self.conv_in = conv3x3(4, input_width)
        self.blocks = nn.Sequential(*(PlainBlock(input_width) for _ in range(config.depth)))
        self.upsample = build_subpixel_conv(input_width, output_width, 3)
        self.block_out, self.conv_out = PlainBlock(output_width), zero_init(conv3x3(output_width, 12))

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        """Enlarge `images` [batch, 3, height, width]. `noise` [batch, 1, height, width] seeds the texture."""
        x = self.conv_in(to_channels_last(torch.cat([4 * images, 0.3 * noise], 1)))
        x = to_channels_last(F.pixel_shuffle(self.upsample(self.blocks(x)), 2))
        residual = F.pixel_shuffle(self.conv_out(self.block_out(x)), 2).float() / 4
        enlarged: Tensor = F.interpolate(images, scale_factor=float(self.factor), mode="bilinear")
        return residual + enlarged
