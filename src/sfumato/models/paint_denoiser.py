"""The text-to-latent denoiser: a U-shaped diffusion transformer with convolutions at the full latent resolution."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.blocks import (
    HEAD_DIM,
    LATENT_CHANNELS,
    TIMESTEP_FEATURES,
    ResBlock,
    conv3x3,
    embed_timestep,
    rms_norm,
    split_heads,
    to_channels_last,
)
from sfumato.models.layers import Modulation, apply_modulation, build_mlp, zero_init


class PaintDenoiserConfig(Config, frozen=True):
    latent_size: PositiveInt = 32
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (128, 384, 512)  # at 1, 1/2 and 1/4 of latent_size
    mlp_widths: tuple[PositiveInt, PositiveInt] = (1024, 1280)  # at 1/2 and 1/4
    depths: tuple[PositiveInt, PositiveInt, PositiveInt] = (2, 7, 3)  # transformer blocks: down, middle, up
    embedding_dim: PositiveInt = 384

    def __post_init__(self) -> None:
        if self.latent_size % 4 or self.widths[1] % HEAD_DIM or self.widths[2] % HEAD_DIM:
            raise ValueError(f"latent_size must be a multiple of 4, and widths[1] and widths[2] of {HEAD_DIM}")


def build_rotary_table(size: int) -> Tensor:
    """Return the cosines and sines [2, size * size, HEAD_DIM / 2] of axial rotary embeddings."""
    frequencies = 100 ** (-torch.arange(HEAD_DIM // 4) / (HEAD_DIM // 4)) * math.pi / 2
    positions = torch.cartesian_prod(torch.arange(size), torch.arange(size))
    angles = (positions[:, :, None] * frequencies).flatten(1)
    return torch.stack([angles.cos(), angles.sin()])


def apply_rotary(x: Tensor, table: Tensor) -> Tensor:
    first, second = x.chunk(2, 3)
    return torch.cat([first * table[0] - second * table[1], first * table[1] + second * table[0]], 3).to(x.dtype)


class TransformerBlock(nn.Module):
    """Joint attention over image and text keys, then SwiGLU."""

    def __init__(self, channels: int, mlp_width: int, text_dim: int) -> None:
        super().__init__()
        self.to_qkv, self.to_text_key_value = nn.Linear(channels, 3 * channels), nn.Linear(text_dim, 2 * channels)
        self.to_out = zero_init(nn.Linear(channels, channels))
        self.mlp_in, self.mlp_out = nn.Linear(channels, 2 * mlp_width), zero_init(nn.Linear(mlp_width, channels))
        self.modulation_bias = nn.Parameter(torch.zeros(6 * channels))
        self.query_gain = nn.Parameter(torch.full((channels // HEAD_DIM, 1, 1), 1.5))

    def forward(self, x: Tensor, text: Tensor, modulation: Tensor, rotary: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = (modulation + self.modulation_bias)[:, None].chunk(6, 2)
        query, key, value = map(split_heads, self.to_qkv(apply_modulation(rms_norm(x, 2), shift1, scale1)).chunk(3, 2))
        text_key, text_value = map(split_heads, self.to_text_key_value(text).chunk(2, 2))
        query = apply_rotary(rms_norm(query, 3) * self.query_gain.to(query.dtype), rotary)
        key = torch.cat([apply_rotary(rms_norm(key, 3), rotary), rms_norm(text_key, 3)], 2)
        attended = F.scaled_dot_product_attention(query, key, torch.cat([value, text_value], 2))
        x = torch.addcmul(x, 1 + gate1, self.to_out(attended.transpose(1, 2).flatten(2)))
        hidden, gate = self.mlp_in(apply_modulation(rms_norm(x, 2), shift2, scale2)).chunk(2, 2)
        return torch.addcmul(x, 1 + gate2, self.mlp_out(hidden * F.silu(gate)))


class TransformerStage(nn.Module):
    """Blocks at one resolution, which share one adaLN projection."""

    rotary: Tensor

    def __init__(self, channels: int, mlp_width: int, depth: int, size: int, embedding_dim: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(TransformerBlock(channels, mlp_width, embedding_dim) for _ in range(depth))
        self.modulation = zero_init(nn.Linear(embedding_dim, 6 * channels))
        self.position = nn.Parameter(0.02 * torch.randn(size * size, channels))
        self.register_buffer("rotary", build_rotary_table(size), persistent=False)

    def forward(self, x: Tensor, text: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, in the shape of `x`, and the tokens after the middle block."""
        tokens, modulation = x.flatten(2).mT + self.position, self.modulation(F.silu(embedding))
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, text, modulation, self.rotary)
            if index == len(self.blocks) // 2:
                middle_tokens = tokens
        return tokens.mT.reshape(x.shape), middle_tokens


class PaintDenoiser(nn.Module):
    """Predicts the rectified-flow velocity (noise - clean) of a painting that is resized to a square."""

    def __init__(self, config: PaintDenoiserConfig, text_dim: int, text_length: int) -> None:
        super().__init__()
        (full, half, quarter), size, dim = config.widths, config.latent_size, config.embedding_dim
        self.text_mlp, self.text_pool = build_mlp(text_dim, 2 * text_dim, dim), build_mlp(dim, 2 * dim, dim)
        self.padding_tokens = nn.Parameter(0.5 * torch.randn(text_length, dim))
        self.time_mlp, self.framing_mlp = build_mlp(TIMESTEP_FEATURES, dim, dim), build_mlp(3, 128, dim)
        self.conv_in, self.down_block = conv3x3(LATENT_CHANNELS, full), ResBlock(full, dim)
        self.downsample_32, self.downsample_16 = nn.Conv2d(full, half, 2, 2), nn.Conv2d(half, quarter, 2, 2)
        self.down_stage = TransformerStage(half, config.mlp_widths[0], config.depths[0], size // 2, dim)
        self.mid_stage = TransformerStage(quarter, config.mlp_widths[1], config.depths[1], size // 4, dim)
        self.up_stage = TransformerStage(half, config.mlp_widths[0], config.depths[2], size // 2, dim)
        self.upsample_8, self.upsample_16 = nn.Conv2d(quarter, 4 * half, 1), nn.Conv2d(half, 4 * full, 1)
        self.up_blocks = nn.ModuleList(ResBlock(full, dim) for _ in range(2))
        self.modulation_out = Modulation(dim, full, 2)
        self.conv_out = zero_init(conv3x3(full, LATENT_CHANNELS))

    def forward(
        self, x: Tensor, timestep: Tensor, text: Tensor, framing: Tensor, use_mid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the velocity, and tokens [batch, (latent_size / 4)², widths[2]] for the REPA loss.

        Args:
            x: Noisy latents [batch, 4, latent_size, latent_size].
            timestep: [batch], from 0 (clean) to 1 (noise).
            text: T5 features [batch, at most text_length, text_dim]. Zero rows are padding; all zeros is no text.
            framing: [batch, 3]: log(width / height), log(fraction of the painting's side that is shown), and
                log(source pixels along that side / resolution) clamped to at most 0.
            use_mid: [batch]. False discards the middle stage, which gives the weak prediction of autoguidance.
        """
        text = F.pad(text, (0, 0, 0, len(self.padding_tokens) - text.shape[1]))
        is_token = text.ne(0).any(2, keepdim=True)
        text = self.text_mlp(rms_norm(text, 2))
        pooled = (text * is_token).sum(1) / is_token.sum(1).clamp(min=1)
        text = rms_norm(torch.where(is_token, text, self.padding_tokens.to(text.dtype)), 2)
        embedding = self.time_mlp(embed_timestep(timestep)) + self.framing_mlp(4 * framing) + self.text_pool(pooled)
        skip_full = self.down_block(self.conv_in(to_channels_last(x)), embedding)
        skip_half, _ = self.down_stage(self.downsample_32(skip_full), text, embedding)
        hidden, middle_tokens = self.mid_stage(self.downsample_16(rms_norm(skip_half)), text, embedding)
        hidden = F.pixel_shuffle(self.upsample_8(rms_norm(hidden)), 2) * use_mid[:, None, None, None]
        hidden, _ = self.up_stage(2 * hidden + skip_half, text, embedding)
        hidden = to_channels_last(F.pixel_shuffle(self.upsample_16(rms_norm(hidden)), 2) + skip_full)
        for block in self.up_blocks:
            hidden = block(hidden, embedding)
        return self.conv_out(apply_modulation(rms_norm(hidden), *self.modulation_out(embedding))).float(), middle_tokens
