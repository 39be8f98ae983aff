"""A small fully convolutional denoiser for CPUs. Attribute names are weight keys.

It has no attention and no spatial normalisation, so it trains on small crops and runs at any resolution.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.layers import Modulation, StyleEmbedding, TimeEmbedding, apply_modulation, zero_init
from sfumato.storage.format1.content import CONTENT_CHANNELS


class LocalConfig(Config, tag="local", tag_field="kind", frozen=True):
    channels: PositiveInt = 4
    widths: tuple[PositiveInt, PositiveInt] = (64, 128)  # at full and half latent resolution
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 4, 2)  # before, at and after half resolution
    embedding: PositiveInt = 256


class ModulatedBlock(nn.Module):
    def __init__(self, width: int, embedding_dim: int) -> None:
        super().__init__()
        self.modulation = Modulation(embedding_dim, width, 3)
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(embedding)
        normalized = F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2)
        return torch.addcmul(x, gate, self.second(F.silu(self.first(apply_modulation(normalized, shift, scale)))))


class LocalDenoiser(nn.Module):
    multiple = 2

    def __init__(self, config: LocalConfig, style_length: int) -> None:
        super().__init__()
        (outer_width, inner_width), embedding_dim = config.widths, config.embedding
        # In latent positions; each block has two 3 x 3 convolutions
        self.receptive_field_radius = 3 + 2 * (config.blocks[0] + 2 * config.blocks[1] + config.blocks[2])
        self.time = TimeEmbedding(64, embedding_dim)
        self.style = StyleEmbedding(style_length, embedding_dim, standardise=True)
        self.enter = nn.Conv2d(config.channels + CONTENT_CHANNELS, outer_width, 3, padding=1)
        self.before, self.middle, self.after = (
            nn.ModuleList(ModulatedBlock(width, embedding_dim) for _ in range(count))
            for width, count in zip((outer_width, inner_width, outer_width), config.blocks, strict=True)
        )
        self.down = nn.Conv2d(outer_width, inner_width, 2, stride=2)
        self.up = nn.Conv2d(inner_width, 4 * outer_width, 1)
        self.modulation = Modulation(embedding_dim, outer_width, 2)
        self.out = zero_init(nn.Conv2d(outer_width, config.channels, 3, padding=1))

    def forward(self, x: Tensor, time: Tensor, content: Tensor, style: Tensor, has_style: Tensor) -> Tensor:
        """All-zero `content` is the null content. `has_style` [batch] false selects the null style."""
        x = self.enter(torch.cat([x, content], 1).contiguous(memory_format=torch.channels_last))
        prediction: Tensor = self.out(self.compute_features(x, self.time(time) + self.style(style, has_style)))
        return prediction

    def compute_features(self, x: Tensor, embedding: Tensor) -> Tensor:
        """Run the layers between the input and output convolutions."""
        for block in self.before:
            x = block(x, embedding)
        hidden = self.down(x)
        for block in self.middle:
            hidden = block(hidden, embedding)
        x = x + F.pixel_shuffle(self.up(hidden), 2)
        for block in self.after:
            x = block(x, embedding)
        return apply_modulation(x, *self.modulation(embedding))
