"""The dual-conditional latent denoiser: ArtFusion's adaLN and null conditions, with cross-attention to the painting."""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.blocks import (
    HEAD_DIM,
    LATENT_CHANNELS,
    TIMESTEP_FEATURES,
    PlainBlock,
    ResBlock,
    conv3x3,
    embed_timestep,
    rms_norm,
    split_heads,
    to_channels_last,
)
from sfumato.models.layers import Modulation, apply_modulation, build_mlp, zero_init
from sfumato.ops.content_condition import CONTENT_CHANNELS

INPUT_PADDING = 3  # zero channels that bring the input to 32, which suits vector units


class StyleDenoiserConfig(Config, tag="cross-attention", tag_field="kind", frozen=True):
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (128, 256, 384)  # at 1/8, 1/16 and 1/32 of the image size
    down_depths: tuple[PositiveInt, PositiveInt] = (1, 2)  # at 1/8 and 1/16
    mid_depth: PositiveInt = 2
    up_depths: tuple[PositiveInt, PositiveInt] = (2, 2)  # at 1/8 and 1/16
    embedding_dim: PositiveInt = 384

    channels: ClassVar[int] = LATENT_CHANNELS

    def __post_init__(self) -> None:
        if self.widths[1] % HEAD_DIM:
            raise ValueError(f"widths[1] must be a multiple of {HEAD_DIM}, got {self.widths[1]}")


class StyleCondition(NamedTuple):
    tokens: Tensor  # [batch, token_count, widths[1]]
    vector: Tensor  # [batch, embedding_dim]


class StyleAttention(nn.Module):
    """Cross-attention from image positions to style tokens, with no positional encoding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.to_query, self.to_key_value = nn.Linear(channels, channels), nn.Linear(channels, 2 * channels)
        self.to_out = zero_init(nn.Linear(channels, channels))
        self.query_gain = nn.Parameter(torch.full((channels // HEAD_DIM, 1, 1), 1.5))

    def forward(self, x: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        query = split_heads(self.to_query(rms_norm(x).flatten(2).mT))
        query = rms_norm(query, 3) * self.query_gain.to(query.dtype)
        key, value = map(split_heads, self.to_key_value(tokens).chunk(2, 2))
        key, value = (part.expand(len(x), -1, -1, -1) for part in (rms_norm(key, 3), value))
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        branch: Tensor = self.to_out(attended.transpose(1, 2).flatten(2))
        return x + branch.mT.reshape(x.shape)


class StyleEncoder(nn.Module):
    """A painting's latents to one token per 2 x 2 positions, and a vector from their means and deviations."""

    def __init__(self, config: StyleDenoiserConfig) -> None:
        super().__init__()
        width, token_dim = config.widths[:2]
        self.conv_in, self.block = conv3x3(LATENT_CHANNELS, width), PlainBlock(width)
        self.downsample = nn.Conv2d(width, token_dim, 2, 2)
        self.mlps = nn.ModuleList(build_mlp(token_dim, 2 * token_dim, token_dim) for _ in range(2))
        self.to_vector = build_mlp(2 * (token_dim + LATENT_CHANNELS), 2 * token_dim, config.embedding_dim)

    def forward(self, latents: Tensor) -> StyleCondition:
        tokens = self.downsample(self.block(self.conv_in(latents))).flatten(2).mT
        for mlp in self.mlps:
            tokens = tokens + mlp(rms_norm(tokens, 2))
        tokens = rms_norm(tokens, 2)
        statistics = []
        for features in (tokens.float(), latents.flatten(2).mT.float()):
            statistics += [features.mean(1), (features.var(1, correction=0) + 1e-4).sqrt()]
        return StyleCondition(tokens, self.to_vector(torch.cat(statistics, 1)))


class StyleDenoiser(nn.Module):
    """Predicts the rectified-flow velocity (noise - clean). It is local in the image, so tiles agree."""

    multiple = 4  # of the latent sides

    def __init__(self, config: StyleDenoiserConfig) -> None:
        super().__init__()
        self.config, embedding_dim = config, config.embedding_dim
        width_8, width_16, width_32 = config.widths
        depth_8, depth_16 = map(sum, zip(config.down_depths, config.up_depths, strict=True))
        self.receptive_field_radius = 2 + 2 * depth_8 + 4 * depth_16 + 8 * config.mid_depth + self.multiple  # latents

        def build_blocks(channels: int, count: int) -> nn.ModuleList:
            return nn.ModuleList(ResBlock(channels, embedding_dim) for _ in range(count))

        self.style_encoder = StyleEncoder(config)
        self.null_token = nn.Parameter(torch.randn(width_16))
        self.null_vector = nn.Parameter(torch.zeros(embedding_dim))
        self.time_mlp = build_mlp(TIMESTEP_FEATURES, embedding_dim, embedding_dim)
        self.detail_mlp = build_mlp(1, 64, embedding_dim)
        self.conv_in = conv3x3(LATENT_CHANNELS + CONTENT_CHANNELS + INPUT_PADDING, width_8)
        self.down_blocks_8 = build_blocks(width_8, config.down_depths[0])
        self.downsample_8 = nn.Conv2d(width_8, width_16, 2, 2)
        self.down_blocks_16 = build_blocks(width_16, config.down_depths[1])
        self.downsample_16 = nn.Conv2d(width_16, width_32, 2, 2)
        self.mid_blocks = build_blocks(width_32, config.mid_depth)
        self.upsample_32 = nn.Conv2d(width_32, width_16, 1)
        self.up_blocks_16 = build_blocks(width_16, config.up_depths[1])
        self.upsample_16 = nn.Conv2d(width_16, 4 * width_8, 1)
        self.up_blocks_8 = build_blocks(width_8, config.up_depths[0])
        self.attentions = nn.ModuleList(StyleAttention(width_16) for _ in range(depth_16 + 1))
        self.modulation_out = Modulation(embedding_dim, width_8, 2)
        self.conv_out = zero_init(conv3x3(width_8, LATENT_CHANNELS))

    @property
    def null_style(self) -> StyleCondition:
        """The learned null style, for a batch of one."""
        return StyleCondition(self.null_token[None, None], self.null_vector[None])

    def drop_style(self, style: StyleCondition, keep: Tensor) -> StyleCondition:
        """Substitute the null style where `keep` [batch] is false."""
        return StyleCondition(
            torch.where(keep[:, None, None], style.tokens, self.null_token.to(style.tokens.dtype)),
            torch.where(keep[:, None], style.vector, self.null_vector.to(style.vector.dtype)),
        )

    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        content: Tensor,
        detail: Tensor,
        style: StyleCondition,
        attention_mask: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the velocity, shaped as `x`, and the last hidden features [batch, widths[0], height, width].

        Args:
            x: noisy latents [batch, 4, height, width].
            timestep: [batch], from 1 (noise) to 0 (clean).
            content: from `extract_content`. The null content is zeros, with a `detail` of 0.
            detail: [batch], as given to `extract_content`.
            style: from `style_encoder`, for the batch or for one image.
            attention_mask: [positions / 4, token_count]. In training it hides the tokens near each position.
            residual: added to the output of the first convolution.
        """
        embedding = self.time_mlp(embed_timestep(timestep)) + self.detail_mlp(4 * detail[:, None] - 2) + style.vector
        attentions = iter(self.attentions)

        hidden = self.conv_in(to_channels_last(F.pad(torch.cat([x, content], 1), (0, 0, 0, 0, 0, INPUT_PADDING))))
        if residual is not None:
            hidden = hidden + residual
        for block in self.down_blocks_8:
            hidden = block(hidden, embedding)
        skip_8, hidden = hidden, self.downsample_8(hidden)
        for block in self.down_blocks_16:
            hidden = next(attentions)(block(hidden, embedding), style.tokens, attention_mask)
        skip_16, hidden = hidden, self.downsample_16(hidden)
        for block in self.mid_blocks:
            hidden = block(hidden, embedding)

        hidden = skip_16 + F.interpolate(self.upsample_32(rms_norm(hidden)), scale_factor=2.0)
        hidden = next(attentions)(hidden, style.tokens, attention_mask)
        for block in self.up_blocks_16:
            hidden = next(attentions)(block(hidden, embedding), style.tokens, attention_mask)
        hidden = to_channels_last(F.pixel_shuffle(self.upsample_16(rms_norm(hidden)), 2) + skip_8)
        for block in self.up_blocks_8:
            hidden = block(hidden, embedding)
        hidden = apply_modulation(rms_norm(hidden), *self.modulation_out(embedding))
        return self.conv_out(hidden).float(), hidden
