"""A tiny autoencoder for the latent space of a full one.

It has no normalisation layers, so each output depends only on its neighbourhood, and tiles agree.
"""

from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.layers import Residual, build_subpixel_conv


class TinyConfig(Config, tag="tiny", tag_field="kind", frozen=True):
    teacher: str  # the hub id of the full autoencoder
    channels: PositiveInt = 4
    encoder_widths: tuple[PositiveInt, PositiveInt] = (32, 80)  # at 1/4 and 1/8 of the image size
    encoder_blocks: tuple[PositiveInt, PositiveInt] = (1, 3)
    decoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (96, 48, 24)  # at 1/8, 1/4 and 1/2
    decoder_blocks: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 2, 1)


def _build_blocks(width: int, count: int) -> list[nn.Module]:
    return [Residual(width) for _ in range(count)]


def _build_upsample(width: int, output_width: int, kernel_size: int) -> list[nn.Module]:
    return [build_subpixel_conv(width, output_width, kernel_size), nn.PixelShuffle(2)]


class TinyAutoencoder(nn.Module):
    factor = 8

    def __init__(self, config: TinyConfig) -> None:
        super().__init__()
        self.config, self.channels = config, config.channels
        encoder_radius = 8 * config.encoder_blocks[0] + 16 * config.encoder_blocks[1] + 13
        decoder_radius = 10 + sum(n * radius for n, radius in zip(config.decoder_blocks, (16, 8, 4), strict=True))
        self.receptive_field_radius = max(encoder_radius, decoder_radius)  # in pixels
        quarter, eighth = config.encoder_widths
        self.encoder = nn.Sequential(
            nn.Conv2d(3, quarter, 6, stride=4, padding=1),
            *_build_blocks(quarter, config.encoder_blocks[0]),
            nn.Conv2d(quarter, eighth, 4, stride=2, padding=1),
            *_build_blocks(eighth, config.encoder_blocks[1]),
            nn.Conv2d(eighth, config.channels, 3, padding=1),
        )
        eighth, quarter, half = config.decoder_widths
        self.decoder = nn.Sequential(
            nn.Conv2d(config.channels, eighth, 3, padding=1),
            *_build_blocks(eighth, config.decoder_blocks[0]),
            *_build_upsample(eighth, quarter, 1),
            *_build_blocks(quarter, config.decoder_blocks[1]),
            *_build_upsample(quarter, half, 1),
            *_build_blocks(half, config.decoder_blocks[2]),
            *_build_upsample(half, 3, 3),
        )

    def encode(self, images: Tensor) -> Tensor:
        latents: Tensor = self.encoder(images * 2)  # about unit variance
        return latents.float()

    def decode(self, latents: Tensor) -> Tensor:
        images: Tensor = self.decoder(latents)
        return images.float() / 2

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latents and the reconstruction."""
        latents = self.encode(images)
        return latents, self.decode(latents)
