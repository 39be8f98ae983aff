"""A small autoencoder for the latent space of a full one. It has no normalisation layers, so tiles agree."""

import itertools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, NonNegativeInt, PositiveInt
from sfumato.models.blocks import LATENT_CHANNELS, PlainBlock, conv3x3, to_channels_last


class DecoderConfig(Config, frozen=True):
    """Each tuple is for 1/8, 1/4 and 1/2 of the image size."""

    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (192, 96, 48)
    depths: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (4, 3, 2)

    @property
    def receptive_field_radius(self) -> int:
        """In pixels, rounded up to whole latent positions."""
        eighth, quarter, half = self.depths
        return 8 * (2 * eighth + 3) + 4 * (2 * quarter + 1) + 2 * (2 * half + 1)


class DistilledAutoencoderConfig(Config, tag="distilled", tag_field="kind", frozen=True):
    teacher: str = "stabilityai/sd-vae-ft-mse"  # the hub id of the full autoencoder whose latents are matched
    encoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (32, 64, 128)  # at 1/2, 1/4 and 1/8
    encoder_depths: tuple[NonNegativeInt, NonNegativeInt] = (1, 4)  # at 1/4 and 1/8
    decoder: DecoderConfig = DecoderConfig()


class Encoder(nn.Module):
    """Images [batch, 3, height, width] in [-1, 1] to latents [batch, 4, height / 8, width / 8]."""

    def __init__(self, config: DistilledAutoencoderConfig) -> None:
        super().__init__()
        self.conv_in = conv3x3(12, config.encoder_widths[0])
        self.layers = nn.Sequential(nn.SiLU())
        for widths, depth in zip(itertools.pairwise(config.encoder_widths), config.encoder_depths, strict=True):
            self.layers.extend([nn.Conv2d(*widths, 4, 2, 1), *(PlainBlock(widths[1]) for _ in range(depth))])
        self.conv_out = conv3x3(config.encoder_widths[2], LATENT_CHANNELS)

    def forward(self, images: Tensor) -> Tensor:
        x = to_channels_last(F.pixel_unshuffle(2 * images, 2))
        latents: Tensor = self.conv_out(self.layers(self.conv_in(x)))
        return latents.float()


class Decoder(nn.Module):
    """Latents to images. `residuals[i]` is added to the input of stage i."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.conv_in = conv3x3(LATENT_CHANNELS, config.widths[0])
        self.stages = nn.ModuleList(
            nn.Sequential(*(PlainBlock(width) for _ in range(depth)))
            for width, depth in zip(config.widths, config.depths, strict=True)
        )
        self.projections = nn.ModuleList(conv3x3(*widths) for widths in itertools.pairwise(config.widths))
        self.conv_out = conv3x3(config.widths[2], 12)
        for parameter in self.conv_out.parameters():  # ICNR initialisation avoids a checkerboard
            parameter.data.copy_(parameter.data[:3].repeat_interleave(4, 0))

    def forward(self, latents: Tensor, residuals: Sequence[Tensor] = ()) -> Tensor:
        x = self.conv_in(to_channels_last(latents))
        for index, stage in enumerate(self.stages):
            if index:
                x = F.interpolate(self.projections[index - 1](x), scale_factor=2.0)
            x = stage(x + residuals[index] if index < len(residuals) else x)
        return F.pixel_shuffle(self.conv_out(x), 2).float() / 2


class DistilledAutoencoder(nn.Module):
    channels = LATENT_CHANNELS
    factor = 8

    def __init__(self, config: DistilledAutoencoderConfig) -> None:
        super().__init__()
        self.config, self.encoder, self.decoder = config, Encoder(config), Decoder(config.decoder)
        encoder_radius = 8 * config.encoder_depths[0] + 16 * config.encoder_depths[1] + 24
        self.receptive_field_radius = max(encoder_radius, config.decoder.receptive_field_radius)

    def encode(self, images: Tensor) -> Tensor:
        latents: Tensor = self.encoder(images)
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        images: Tensor = self.decoder(latents)
        return images
