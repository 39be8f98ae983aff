"""Text-to-Classic's U-Net (section 3.2), which is Imagen's. One class is both the base and the upscaler."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, NonNegativeInt, PositiveInt
from sfumato.models.imagen_layers import (
    NORM_GROUPS,
    Attention,
    Conditioning,
    Dimensions,
    NoiseEmbedding,
    ResidualBlock,
    TextEmbedding,
    Transformer,
)
from sfumato.models.layers import build_subpixel_conv, zero_init

SKIP_SCALE = 2**-0.5


class UnetConfig(Config, frozen=True):
    """The defaults are the paper's base network. `width` and `multipliers` are its two ways of compressing."""

    width: PositiveInt = 64
    multipliers: tuple[PositiveInt, ...] = (1, 2, 3, 4)
    blocks: tuple[NonNegativeInt, ...] = (3, 3, 3, 3)  # at each level, after its first block
    attention: tuple[bool, ...] = (False, True, True, True)
    shrink_first: bool = False  # downsample before each level and not after: Imagen's Efficient U-Net
    heads: PositiveInt = 8
    head_width: PositiveInt = 64
    text_queries: PositiveInt = 32
    stem: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 7, 15)  # kernel sizes
    patch: PositiveInt = 1  # pixels along the side of a position at the first level
    local: bool = False  # no layer is global, so that the network can train on crops

    def __post_init__(self) -> None:
        if not 0 < len(self.multipliers) == len(self.blocks) == len(self.attention):
            raise ValueError("multipliers, blocks and attention need one value for each level")
        if self.width % NORM_GROUPS or not all(kernel % 2 for kernel in self.stem):
            raise ValueError(f"width must be a multiple of {NORM_GROUPS}, and the stem's kernels must be odd")

    @property
    def multiple(self) -> int:
        """An image's sides must be multiples of this."""
        return self.patch << (len(self.multipliers) - 1 + self.shrink_first)


class UnetLevel(nn.Module):
    """A residual block, gated blocks and an optional transformer. In the decoder, each block takes a skip tensor."""

    def __init__(self, width: int, skip_width: int, block_count: int, has_attention: bool, dims: Dimensions) -> None:
        super().__init__()
        self.lead = ResidualBlock(width + skip_width, width, dims, cross_attention=has_attention)
        self.gated = nn.ModuleList(
            ResidualBlock(width + skip_width, width, dims, gated=True) for _ in range(block_count)
        )
        self.transformer = Transformer(width, dims) if has_attention and not dims.local else None

    def encode(self, x: Tensor, conditioning: Conditioning, skips: list[Tensor]) -> Tensor:
        x = self.lead(x, conditioning)
        for block in self.gated:
            skips.append(x := block(x, conditioning))
        skips.append(x := self._apply_transformer(x, conditioning))
        return x

    def decode(self, x: Tensor, conditioning: Conditioning, skips: list[Tensor]) -> Tensor:
        for block in (self.lead, *self.gated):
            x = block(torch.cat([x, skips.pop() * SKIP_SCALE], 1), conditioning)
        return self._apply_transformer(x, conditioning)

    def _apply_transformer(self, x: Tensor, conditioning: Conditioning) -> Tensor:
        return self.transformer(x, conditioning.context) if self.transformer else x


class ParallelConv(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.around, self.here = nn.Conv2d(in_channels, width, 3, padding=1), nn.Conv2d(in_channels, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.around(x) + self.here(x)
        return output


class Unet(nn.Module):
    def __init__(self, config: UnetConfig, text_width: int, text_tokens: int, upscales: bool) -> None:
        super().__init__()
        self.config, width, patch_channels = config, config.width, 3 * config.patch**2
        dims = Dimensions(width, width * (8 if upscales else 4), config.heads, config.head_width, config.local)
        self.time, self.augmentation = NoiseEmbedding(dims), NoiseEmbedding(dims) if upscales else None
        self.text, self.context_norm = (
            TextEmbedding(dims, text_width, text_tokens, config.text_queries),
            nn.LayerNorm(width),
        )
        self.squashed = nn.Parameter(torch.zeros(dims.vector_dim))
        self.stem = nn.ModuleList(
            nn.Conv2d(patch_channels * (1 + upscales), width // part, kernel, padding=kernel // 2)
            for part, kernel in zip((2, 4, 4), config.stem, strict=True)
        )
        self.first = ResidualBlock(width, width, dims, gated=True) if config.shrink_first else None
        self.downs, self.shrinks, self.ups, self.grows = (nn.ModuleList() for _ in range(4))
        widths = [width, *(width * multiplier for multiplier in config.multipliers)]
        for index, (blocks, has_attention) in enumerate(zip(config.blocks, config.attention, strict=True)):
            outer, inner = widths[index : index + 2]
            downsamples = config.shrink_first or index < len(config.blocks) - 1
            encoder_width = inner if config.shrink_first else outer
            self.downs.append(UnetLevel(encoder_width, 0, blocks, has_attention, dims))
            self.shrinks.append(nn.Conv2d(outer, inner, 2, stride=2) if downsamples else ParallelConv(outer, inner))
            self.ups.insert(0, UnetLevel(inner, encoder_width, blocks, has_attention, dims))
            self.grows.insert(0, _build_upsample(inner, outer) if config.shrink_first or index else nn.Identity())
        self.enter_middle, self.leave_middle = (
            ResidualBlock(inner, inner, dims, cross_attention=True) for _ in range(2)
        )
        self.middle = None if config.local else Attention(inner, dims, self_attention=True, cross_attention=False)
        self.last = ResidualBlock(width if config.shrink_first else widths[1], width, dims, gated=True)
        self.out = zero_init(nn.Conv2d(width + patch_channels * upscales, patch_channels, 3, padding=1))

    def forward(
        self,
        x: Tensor,
        log_snr: Tensor,
        text: Tensor,
        squashed: Tensor,
        low_resolution: Tensor | None = None,
        low_log_snr: Tensor | None = None,
    ) -> Tensor:
        """An upscaler also takes the low-resolution image, upsampled and noised, and its log SNR."""
        parts = [self.time(log_snr), *([self.augmentation(low_log_snr)] if self.augmentation else []), self.text(text)]
        conditioning = Conditioning(
            sum((part.vector for part in parts), squashed[:, None] * self.squashed),
            self.context_norm(torch.cat([part.context for part in parts], 1)),
        )
        x, *condition = (
            F.pixel_unshuffle(image, self.config.patch) for image in (x, low_resolution) if image is not None
        )
        x = torch.cat([x, *condition], 1).contiguous(memory_format=torch.channels_last)
        x = torch.cat([layer(x) for layer in self.stem], 1)
        if self.first:
            x = self.first(x, conditioning)
        skips: list[Tensor] = []
        for level, downsample in zip(self.downs, self.shrinks, strict=True):
            assert isinstance(level, UnetLevel)
            if self.config.shrink_first:
                x = level.encode(downsample(x), conditioning, skips)
            else:
                x = downsample(level.encode(x, conditioning, skips))
        x = self.enter_middle(x, conditioning)
        x = self.leave_middle(self.middle(x, conditioning.context) if self.middle else x, conditioning)
        for level, upsample in zip(self.ups, self.grows, strict=True):
            assert isinstance(level, UnetLevel)
            x = upsample(level.decode(x, conditioning, skips))
        return F.pixel_shuffle(self.out(torch.cat([self.last(x, conditioning), *condition], 1)), self.config.patch)


def _build_upsample(in_channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(build_subpixel_conv(in_channels, width, 1), nn.SiLU(), nn.PixelShuffle(2))
