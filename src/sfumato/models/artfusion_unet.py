"""ArtFusion's Dual-cLDM U-Net (section 4 of the paper), as its authors released it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.layers import Modulation, StyleEmbedding, TimeEmbedding, apply_modulation, build_mlp, zero_init

NORM_GROUPS = 32
MAX_CHUNK_SCORES = 2**21  # attention scores that fit in a CPU's cache


class ArtFusionConfig(Config, tag="artfusion", tag_field="kind", frozen=True):
    channels: PositiveInt = 16  # of the latent
    refined: PositiveInt = 12  # the refiner's width; equal to `channels`, there is no refiner
    widths: tuple[PositiveInt, ...] = (384, 768)
    blocks: PositiveInt = 2
    head_width: PositiveInt = 64
    sinusoids: PositiveInt = 512
    embedding: PositiveInt = 1024

    def __post_init__(self) -> None:
        if not self.widths or any(width % NORM_GROUPS or width % self.head_width for width in self.widths):
            raise ValueError(f"widths {list(self.widths)} must be multiples of {NORM_GROUPS} and of the head width")


class Refiner(nn.Module):
    """A channel bottleneck that removes style information from the content."""

    def __init__(self, config: ArtFusionConfig) -> None:
        super().__init__()
        self.modulation = build_mlp(config.embedding, 2 * config.channels, 2 * config.channels)
        zero_init(self.modulation[2])
        self.squeeze = nn.Sequential(
            nn.Conv2d(config.channels, config.refined, 1), nn.SiLU(), nn.Conv2d(config.refined, config.refined, 1)
        )

    def forward(self, content: Tensor, time: Tensor) -> Tensor:
        refined: Tensor = self.squeeze(apply_modulation(content, *self.modulation(time)[:, :, None, None].chunk(2, 1)))
        return refined


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, embedding_dim: int) -> None:
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(NORM_GROUPS, in_channels), nn.SiLU(), nn.Conv2d(in_channels, width, 3, padding=1)
        )
        self.modulation = Modulation(embedding_dim, width, 3)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.skip = nn.Identity() if in_channels == width else nn.Conv2d(in_channels, width, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        gate, scale, shift = self.modulation(embedding)
        branch = self.second(F.silu(apply_modulation(F.group_norm(self.first(x), NORM_GROUPS), shift, scale)))
        return torch.addcmul(self.skip(x), gate, branch)


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention on [batch, heads, positions, width]. On a CPU, the fused kernel gains nothing from bfloat16."""
    heads_per_chunk = MAX_CHUNK_SCORES // queries.shape[2] ** 2
    if not (queries.is_cpu and queries.dtype == torch.bfloat16 and heads_per_chunk):
        return F.scaled_dot_product_attention(queries, keys, values)
    chunks = (x.flatten(0, 1).split(heads_per_chunk) for x in (queries * queries.shape[3] ** -0.5, keys, values))
    return torch.cat([(q @ k.mT).softmax(2) @ v for q, k, v in zip(*chunks, strict=True)]).view(queries.shape)


class Attention(nn.Module):
    def __init__(self, width: int, head_width: int, embedding_dim: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.modulation = Modulation(embedding_dim, width, 3)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(embedding)
        tokens = apply_modulation(F.group_norm(x, NORM_GROUPS), shift, scale).flatten(2).mT  # [batch, positions, width]
        heads = self.qkv(tokens).unflatten(2, (-1, 3 * self.head_width)).transpose(1, 2)  # grouped by head
        attended = compute_attention(*heads.chunk(3, -1)).transpose(1, 2).flatten(2)
        return torch.addcmul(x, gate, self.out(attended).mT.unflatten(2, x.shape[2:]))


class Stage(nn.ModuleList):
    """A sequence of layers, in which the residual and attention blocks also take the conditioning vector."""

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, embedding) if isinstance(layer, ResidualBlock | Attention) else layer(x)
        return x


class ArtFusionNet(nn.Module):
    receptive_field_radius = None  # attention is global

    def __init__(self, config: ArtFusionConfig, style_length: int) -> None:
        super().__init__()
        embedding, widths = config.embedding, config.widths
        self.multiple = 2 ** (len(widths) - 1)  # of the latent sides
        self.time = TimeEmbedding(config.sinusoids, embedding)
        self.style = StyleEmbedding(style_length, embedding, standardise=False)
        self.refiner = Refiner(config) if config.refined != config.channels else None

        def build_stage(in_channels: int, width: int) -> Stage:
            return Stage([ResidualBlock(in_channels, width, embedding), Attention(width, config.head_width, embedding)])

        self.down = nn.ModuleList([Stage([nn.Conv2d(config.channels + config.refined, widths[0], 3, padding=1)])])
        skips = [widths[0]]
        for level, width in enumerate(widths):
            if level:
                self.down.append(Stage([nn.Conv2d(skips[-1], skips[-1], 3, stride=2, padding=1)]))
                skips.append(skips[-1])
            for _ in range(config.blocks):
                self.down.append(build_stage(skips[-1], width))
                skips.append(width)
        channels = widths[-1]
        self.middle = build_stage(channels, channels).append(ResidualBlock(channels, channels, embedding))
        self.up = nn.ModuleList()
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(config.blocks + 1):
                self.up.append(stage := build_stage(channels + skips.pop(), width))
                channels = width
            if level:
                stage.append(nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)))
        self.norm = nn.GroupNorm(NORM_GROUPS, channels)
        self.modulation = Modulation(embedding, channels, 2)
        self.out = zero_init(nn.Conv2d(channels, config.channels, 3, padding=1, bias=False))

    def forward(self, x: Tensor, time: Tensor, content: Tensor, style: Tensor, has_style: Tensor) -> Tensor:
        """`content` is zero where there is none, and `has_style` is false where there is no style."""
        time = self.time(time)
        embedding = time + self.style(style, has_style)
        x = torch.cat([x, self.refiner(content, time) if self.refiner else content], 1)
        skips = []
        for stage in self.down:
            skips.append(x := stage(x, embedding))
        x = self.middle(x, embedding)
        for stage in self.up:
            x = stage(torch.cat([x, skips.pop()], 1), embedding)
        prediction: Tensor = self.out(apply_modulation(self.norm(x), *self.modulation(embedding)))
        return prediction
