"""Building blocks of the latent models: the autoencoder, the style denoiser and the paint denoiser."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.models.layers import Modulation, apply_modulation, zero_init

LATENT_CHANNELS = 4
HEAD_DIM = 64
TIMESTEP_FEATURES = 128


def conv3x3(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def rms_norm(x: Tensor, dim: int = 1) -> Tensor:
    """Scale `x` to unit RMS along `dim`, with the statistic in float32."""
    mean_square = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=torch.float32).square() / x.shape[dim]
    normalized: Tensor = x * torch.rsqrt(mean_square + 1e-6).to(x.dtype)
    return normalized


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def embed_timestep(timestep: Tensor) -> Tensor:
    """Return sinusoidal features [batch, TIMESTEP_FEATURES] of `timestep` [batch] in [0, 1]."""
    count = TIMESTEP_FEATURES // 2
    frequencies = torch.exp(-math.log(1000) * torch.arange(count, device=timestep.device) / count)
    angles = 200 * timestep[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)


def split_heads(x: Tensor) -> Tensor:
    """Reshape [batch, tokens, channels] to [batch, heads, tokens, HEAD_DIM]."""
    heads: Tensor = x.unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)
    return heads


class PlainBlock(nn.Module):
    """A residual block without normalisation or conditioning."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv3x3(channels, channels), zero_init(conv3x3(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv2(F.silu(self.conv1(x), inplace=True))
        return branch.add_(x)  # in place, because a new tensor of this size costs page faults


class ResBlock(nn.Module):
    """A residual block with adaLN modulation. Normalisation is per position, so tiles agree."""

    def __init__(self, channels: int, embedding_dim: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv3x3(channels, channels), zero_init(conv3x3(channels, channels))
        self.modulation = Modulation(embedding_dim, channels, 3)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(embedding)
        hidden = self.conv1(F.silu(rms_norm(x)))
        return torch.addcmul(x, 1 + gate, self.conv2(F.silu(apply_modulation(rms_norm(hidden), shift, scale))))
