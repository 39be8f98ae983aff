"""The blocks of Text-to-Classic's U-Nets. Feature maps are [batch, width, y, x]; tokens are [batch, count, width]."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.models.layers import BiasFreeLinear, apply_attention, apply_modulation, build_mlp, compute_token_mask

NORM_GROUPS = 8
FREQUENCY_COUNT = 8
MEAN_QUERY_COUNT = 4


class Dimensions(NamedTuple):
    token_dim: int
    vector_dim: int
    heads: int
    head_dim: int
    local: bool


class Conditioning(NamedTuple):
    vector: Tensor  # scales and shifts the residual blocks
    context: Tensor  # the tokens of cross-attention


def build_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, bias=False)


def build_feed_forward(width: int, factor: int) -> nn.Sequential:
    hidden = factor * width
    return nn.Sequential(
        build_norm(width), BiasFreeLinear(width, hidden), nn.GELU(), build_norm(hidden), BiasFreeLinear(hidden, width)
    )


class NoiseEmbedding(nn.Module):
    """A log signal-to-noise ratio as a vector and two tokens."""

    def __init__(self, dims: Dimensions) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.randn(FREQUENCY_COUNT) * 0.1)
        self.hidden = nn.Linear(2 * FREQUENCY_COUNT + 1, dims.vector_dim)
        self.vector, self.tokens = (
            nn.Linear(dims.vector_dim, dims.vector_dim),
            nn.Linear(dims.vector_dim, 2 * dims.token_dim),
        )

    def forward(self, log_snr: Tensor) -> Conditioning:
        angles = 2 * math.pi * log_snr[:, None] * self.frequencies
        hidden = F.silu(self.hidden(torch.cat([log_snr[:, None] / 4, angles.sin(), angles.cos()], 1)))
        return Conditioning(self.vector(hidden), self.tokens(hidden).unflatten(1, (2, -1)))


class ResamplerLayer(nn.Module):
    def __init__(self, dims: Dimensions) -> None:
        super().__init__()
        width, inner_dim, self.heads = dims.token_dim, dims.heads * dims.head_dim, dims.heads
        self.text_norm, self.query_norm, self.out_norm = (nn.LayerNorm(width) for _ in range(3))
        self.query, self.key_value, self.merge = (
            BiasFreeLinear(width, inner_dim),
            BiasFreeLinear(width, 2 * inner_dim),
            BiasFreeLinear(inner_dim, width),
        )
        self.feed_forward = build_feed_forward(width, 4)

    def forward(self, queries: Tensor, text: Tensor) -> Tensor:
        normalized = self.query_norm(queries)
        keys, values = self.key_value(torch.cat([self.text_norm(text), normalized], 1)).chunk(2, 2)
        queries = queries + self.out_norm(self.merge(apply_attention(self.query(normalized), keys, values, self.heads)))
        resampled: Tensor = queries + self.feed_forward(queries)
        return resampled


class TextEmbedding(nn.Module):
    """T5's features, resampled to a fixed number of tokens by a Perceiver, and pooled into a vector."""

    def __init__(self, dims: Dimensions, text_width: int, token_count: int, query_count: int) -> None:
        super().__init__()
        width = dims.token_dim
        self.enter = nn.Linear(text_width, width)
        self.null_tokens, self.places = (nn.Parameter(torch.randn(token_count, width) * 0.1) for _ in range(2))
        self.queries = nn.Parameter(torch.randn(query_count, width) * 0.1)
        self.mean_queries = nn.Sequential(build_norm(width), nn.Linear(width, MEAN_QUERY_COUNT * width))
        self.layers = nn.ModuleList(ResamplerLayer(dims) for _ in range(2))
        self.pool = nn.Sequential(nn.LayerNorm(width), build_mlp(width, dims.vector_dim, dims.vector_dim))
        self.null_vector = nn.Parameter(torch.randn(dims.vector_dim) * 0.1)

    def forward(self, text: Tensor) -> Conditioning:
        """A text that is all padding is the null condition."""
        text = F.pad(text, (0, 0, 0, len(self.places) - text.shape[1]))
        token_mask = compute_token_mask(text)
        text_tokens = torch.where(token_mask[:, :, None], self.enter(text), self.null_tokens)
        means = self.mean_queries(text_tokens.mean(1)).unflatten(1, (MEAN_QUERY_COUNT, -1))
        tokens = torch.cat([means, self.queries.expand(len(text), -1, -1)], 1)
        for layer in self.layers:
            tokens = layer(tokens, text_tokens + self.places)
        return Conditioning(torch.where(token_mask[:, :1], self.pool(tokens.mean(1)), self.null_vector), tokens)


class Attention(nn.Module):
    """Residual attention from the positions of a feature map, with a learned null key and value."""

    def __init__(self, width: int, dims: Dimensions, *, self_attention: bool, cross_attention: bool) -> None:
        """With `self_attention`, all heads share one key and value (multi-query attention)."""
        super().__init__()
        inner_dim, self.heads = dims.heads * dims.head_dim, dims.heads
        self.norm, self.query = build_norm(width), BiasFreeLinear(width, inner_dim)
        self.merge = nn.Sequential(BiasFreeLinear(inner_dim, width), build_norm(width))
        nn.init.constant_(self.merge[1].get_parameter("weight"), 0.1)
        self.null = nn.Parameter(torch.randn(2, dims.head_dim))
        self.own = BiasFreeLinear(width, 2 * dims.head_dim) if self_attention else None
        self.context: nn.Module | None = None
        if cross_attention and self_attention:
            self.context = nn.Sequential(nn.LayerNorm(dims.token_dim), nn.Linear(dims.token_dim, 2 * dims.head_dim))
        elif cross_attention:
            self.context = BiasFreeLinear(dims.token_dim, 2 * inner_dim)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        normalized = self.norm(x.flatten(2).mT)
        key_values = [
            layer(source) for layer, source in ((self.own, normalized), (self.context, context)) if layer is not None
        ]
        null = self.null.repeat(1, key_values[0].shape[2] // self.null.numel()).flatten().expand(len(x), 1, -1)
        keys, values = torch.cat([null, *key_values], 1).chunk(2, 2)
        attended: Tensor = self.merge(apply_attention(self.query(normalized), keys, values, self.heads))
        return x + attended.mT.view_as(x)


class Transformer(nn.Module):
    def __init__(self, width: int, dims: Dimensions) -> None:
        super().__init__()
        self.attention, self.feed_forward = (
            Attention(width, dims, self_attention=True, cross_attention=True),
            build_feed_forward(width, 2),
        )

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        x = self.attention(x, context)
        output: Tensor = x + self.feed_forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return output


class PositionNorm(nn.LayerNorm):
    """Layer normalisation over the channels of each position."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GlobalContextGate(nn.Module):
    """Scales each channel by a function of the attention-pooled feature map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weigh = nn.Linear(width, 1)
        self.scales = nn.Sequential(nn.Linear(width, width // 2), nn.SiLU(), nn.Linear(width // 2, width), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).mT
        scales: Tensor = self.scales(self.weigh(tokens).mT.softmax(2) @ tokens)
        return x * scales.mT[..., None]


class ResidualBlock(nn.Module):
    def __init__(
        self, in_channels: int, width: int, dims: Dimensions, *, gated: bool = False, cross_attention: bool = False
    ) -> None:
        """With `cross_attention`, it attends to the context between its two convolutions."""
        super().__init__()
        self.first_norm, self.second_norm = (
            PositionNorm(channels) if dims.local else nn.GroupNorm(NORM_GROUPS, channels)
            for channels in (in_channels, width)
        )
        self.first, self.second = nn.Conv2d(in_channels, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
        self.modulation = nn.Linear(dims.vector_dim, 2 * width)
        self.attention = Attention(width, dims, self_attention=False, cross_attention=True) if cross_attention else None
        self.gate = GlobalContextGate(width) if gated and not dims.local else nn.Identity()
        self.shortcut = nn.Conv2d(in_channels, width, 1) if in_channels != width else nn.Identity()

    def forward(self, x: Tensor, conditioning: Conditioning) -> Tensor:
        branch = self.first(F.silu(self.first_norm(x), inplace=True))
        if self.attention:
            branch = self.attention(branch, conditioning.context)
        scale, shift = self.modulation(F.silu(conditioning.vector))[:, :, None, None].chunk(2, 1)
        branch = self.second(F.silu(apply_modulation(self.second_norm(branch), shift, scale), inplace=True))
        output: Tensor = self.gate(branch) + self.shortcut(x)
        return output
