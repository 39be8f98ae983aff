"""Layers that several networks share."""

import math
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)

MAX_UNFUSED_TOKENS = 256  # in bfloat16 training on a CPU


def zero_init(layer: ModuleT) -> ModuleT:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def build_mlp(in_features: int, hidden_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_features, hidden_features), nn.SiLU(), nn.Linear(hidden_features, out_features))


def build_subpixel_conv(in_channels: int, width: int, kernel_size: int) -> nn.Conv2d:
    """Return the convolution before a 2x pixel shuffle. ICNR initialisation avoids a checkerboard."""
    layer = nn.Conv2d(in_channels, 4 * width, kernel_size, padding=kernel_size // 2)
    for parameter in layer.parameters():
        parameter.data.copy_(parameter.data[:width].repeat_interleave(4, 0))
    return layer


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.second(F.silu(self.first(x), inplace=True))
        return branch.add_(x)


def apply_modulation(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift.to(x.dtype), x, 1 + scale.to(x.dtype))


class Modulation(nn.Linear):
    """adaLN-Zero: `chunk_count` per-channel values from the conditioning vector, initialised to zero."""

    def __init__(self, embedding_dim: int, channels: int, chunk_count: int) -> None:
        super().__init__(embedding_dim, chunk_count * channels)
        self.chunk_count = chunk_count
        zero_init(self)

    def forward(self, embedding: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(F.silu(embedding))[:, :, None, None].chunk(self.chunk_count, 1)


class TimeEmbedding(nn.Module):
    def __init__(self, sinusoids: int, width: int) -> None:
        super().__init__()
        self.frequency_count = sinusoids // 2
        self.mlp = build_mlp(sinusoids, width, width)
        for layer in (self.mlp[0], self.mlp[2]):
            nn.init.normal_(layer.get_parameter("weight"), std=0.02)
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, time: Tensor) -> Tensor:
        indices = torch.arange(self.frequency_count, device=time.device)
        frequencies = torch.exp(-math.log(10000) * indices / self.frequency_count)
        angles = time[:, None].float() * frequencies
        embedding: Tensor = self.mlp(torch.cat([angles.cos(), angles.sin()], 1))
        return embedding


class StyleEmbedding(nn.Module):
    """The style MLP, whose input is a learned null vector where `has_style` is false."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, length: int, width: int, standardise: bool) -> None:
        super().__init__()
        self.standardise = standardise
        self.null = nn.Parameter(torch.randn(length) * 0.02)
        self.mlp = build_mlp(length, width, width)
        for layer in (self.mlp[0], self.mlp[2]):
            nn.init.xavier_uniform_(layer.get_parameter("weight"))
            nn.init.zeros_(layer.get_parameter("bias"))
        if standardise:
            self.register_buffer("mean", torch.zeros(length))
            self.register_buffer("deviation", torch.ones(length))

    def fit(self, vectors: Tensor) -> None:
        """Set the standardisation statistics from `vectors`, a sample of the training set."""
        if self.standardise:
            self.mean.copy_(vectors.sqrt().mean(0))
            self.deviation.copy_(vectors.sqrt().std(0, correction=0).clamp(min=0.05))

    def standardize_vectors(self, vectors: Tensor) -> Tensor:
        """Return VGG statistics as the input of `forward`."""
        return (vectors.sqrt() - self.mean.to(vectors)) / self.deviation.to(vectors) if self.standardise else vectors

    def forward(self, style: Tensor, has_style: Tensor) -> Tensor:
        embedding: Tensor = self.mlp(torch.where(has_style[:, None], style, self.null))
        return embedding


class BiasFreeLinear(nn.Linear):
    """A hidden layer without a bias. Its type selects it for the Muon optimiser."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)


def apply_attention(
    queries: Tensor, keys: Tensor, values: Tensor, heads: int, key_mask: Tensor | None = None
) -> Tensor:
    """Multi-head attention on [batch, tokens, heads * width]. `key_mask` [batch, keys] is false for keys to ignore.

    Keys and values that are only one head wide are shared by all heads.
    """
    width = queries.shape[2] // heads
    q, k, v = (x.unflatten(2, (-1, width)).transpose(1, 2).expand(-1, heads, -1, -1) for x in (queries, keys, values))
    mask = None if key_mask is None else key_mask[:, None, None]
    attended: Tensor
    if q.is_cpu and q.requires_grad and q.dtype == torch.bfloat16 and q.shape[2] <= MAX_UNFUSED_TOKENS:
        scores = q * width**-0.5 @ k.mT  # here the fused kernel's backward pass is several times slower
        attended = (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(3) @ v
    else:
        attended = F.scaled_dot_product_attention(q, k, v, mask)
    return attended.transpose(1, 2).flatten(2)


def compute_token_mask(text: Tensor) -> Tensor:
    """Return [batch, tokens], false where the features `text` are padding."""
    return text.ne(0).any(2)
