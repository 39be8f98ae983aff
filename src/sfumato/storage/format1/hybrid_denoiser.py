"""The format-1 text denoiser: convolutions at 1/2 of the latent size, and a transformer at 1/4.

Attribute names are weight keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.layers import (
    BiasFreeLinear,
    Modulation,
    TimeEmbedding,
    apply_attention,
    apply_modulation,
    compute_token_mask,
    zero_init,
)
from sfumato.storage.format1.local_denoiser import ModulatedBlock
from sfumato.storage.format1.motifs import COMPONENT_COUNT, MotifEmbedding, Projection

PATCH_SIZE = 4  # latent positions along the side of a token
HEAD_DIM = 32
T5_STD = 0.2


class HybridConfig(Config, frozen=True):
    channels: PositiveInt = 4
    widths: tuple[PositiveInt, PositiveInt] = (80, 192)  # of the convolutions and of the transformer
    blocks: tuple[PositiveInt, PositiveInt] = (1, 2)  # convolutional, before and after the transformer
    layers: tuple[PositiveInt, PositiveInt] = (3, 3)  # the transformer's early and late layers
    embedding: PositiveInt = 256
    motifs: PositiveInt = 1024

    def __post_init__(self) -> None:
        if self.widths[1] % HEAD_DIM:
            raise ValueError(f"widths[1] must be a multiple of {HEAD_DIM}, got {self.widths[1]}")


class TransformerLayer(nn.Module):
    """Joint attention over image and text tokens, then SwiGLU."""

    def __init__(self, width: int, embedding_dim: int) -> None:
        super().__init__()
        self.modulation = Modulation(embedding_dim, width, 6)
        self.query, self.key, self.value, self.merge = (BiasFreeLinear(width, width) for _ in range(4))
        self.widen, self.narrow = BiasFreeLinear(width, 4 * width), BiasFreeLinear(2 * width, width)

    def forward(self, x: Tensor, embedding: Tensor, text_tokens: Tensor, key_mask: Tensor, angles: Tensor) -> Tensor:
        shift, scale, gate, *mlp_modulation = (part.flatten(1)[:, None] for part in self.modulation(embedding))
        normalized = apply_modulation(F.layer_norm(x, x.shape[2:]), shift, scale)
        keys = torch.cat([_apply_rotary(self.key(normalized), angles), text_tokens], 1)
        values = torch.cat([self.value(normalized), text_tokens], 1)
        attended = apply_attention(
            _apply_rotary(self.query(normalized), angles), keys, values, x.shape[2] // HEAD_DIM, key_mask
        )
        x = torch.addcmul(x, gate, self.merge(attended))
        shift, scale, gate = mlp_modulation
        mlp_gate, hidden = self.widen(apply_modulation(F.layer_norm(x, x.shape[2:]), shift, scale)).chunk(2, 2)
        return torch.addcmul(x, gate, self.narrow(F.silu(mlp_gate) * hidden))


class HybridDenoiser(nn.Module):
    angles: Tensor

    def __init__(self, config: HybridConfig, grid_size: int, text_dim: int) -> None:
        """`grid_size` is the number of tokens along a side."""
        super().__init__()
        (conv_width, width), embedding_dim = config.widths, config.embedding
        self.time = TimeEmbedding(64, embedding_dim)
        self.motifs = MotifEmbedding(config.motifs, text_dim, embedding_dim)
        self.words = nn.Sequential(nn.Linear(text_dim, width), nn.GELU(), nn.Linear(width, width))  # text projection
        self.summary = nn.Linear(width, embedding_dim)
        self.squashed = nn.Parameter(torch.zeros(embedding_dim))  # embeds a changed aspect ratio, in training
        self.enter = nn.Conv2d(config.channels, conv_width, 4, stride=2, padding=1)
        self.before, self.after = (
            nn.ModuleList(ModulatedBlock(conv_width, embedding_dim) for _ in range(n)) for n in config.blocks
        )
        self.down, self.up = nn.Conv2d(conv_width, width, 2, stride=2), nn.Conv2d(width, 4 * conv_width, 1)
        self.places = nn.Parameter(torch.randn(grid_size**2, width) * 0.1)  # position embedding
        self.early, self.late = (
            nn.ModuleList(TransformerLayer(width, embedding_dim) for _ in range(n)) for n in config.layers
        )
        self.modulation = Modulation(embedding_dim, conv_width, 2)
        self.out = zero_init(nn.Conv2d(conv_width, 4 * config.channels, 3, padding=1))
        self.project, self.meaning = Projection(grid_size**2), nn.Linear(width, COMPONENT_COUNT)  # for REPA
        self.register_buffer("angles", _build_rotary_angles(grid_size), persistent=False)

    def forward(self, x: Tensor, time: Tensor, text: Tensor, motif: Tensor, use_late: Tensor) -> Tensor:
        """Return the velocity. All-zero `text` is the null text. `use_late` [batch] false skips the late layers."""
        return self.predict_with_tokens(x, time, text, motif, use_late, 0.0)[0]

    def predict_with_tokens(
        self, x: Tensor, time: Tensor, text: Tensor, motif: Tensor, use_late: Tensor, embedding_offset: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """Return the velocity, and the tokens after the early layers."""
        grid_size = x.shape[2] // PATCH_SIZE
        text_tokens, is_token = self.words(text / T5_STD), compute_token_mask(text)
        pooled_text = (text_tokens * is_token[:, :, None]).sum(1) / is_token.sum(1, keepdim=True).clamp(min=1)
        embedding = self.time(time) + self.motifs(motif) + self.summary(pooled_text) + embedding_offset
        x = self.enter(x.contiguous(memory_format=torch.channels_last))
        for block in self.before:
            x = block(x, embedding)
        tokens = self.down(x).flatten(2).mT + self.places  # [batch, grid_size², width]
        key_mask = F.pad(is_token, (grid_size**2, 0), value=True)
        for layer in self.early:
            tokens = layer(tokens, embedding, text_tokens, key_mask, self.angles)
        selected, conditions = tokens[use_late], (embedding[use_late], text_tokens[use_late], key_mask[use_late])
        for layer in self.late:
            selected = layer(selected, *conditions, self.angles)
        merged = tokens.index_put((use_late,), selected)
        x = x + F.pixel_shuffle(self.up(merged.mT.unflatten(2, (grid_size, grid_size))), 2)
        for block in self.after:
            x = block(x, embedding)
        return F.pixel_shuffle(self.out(apply_modulation(x, *self.modulation(embedding))), 2), tokens

    def compute_motif_logits(self, text: Tensor) -> Tensor:
        return self.motifs.compute_logits(text / T5_STD)


def _build_rotary_angles(grid_size: int) -> Tensor:
    """Return angles [tokens, 1, HEAD_DIM / 2]. Half of each head is not rotated, for attention to the text."""
    positions = torch.cartesian_prod(torch.arange(grid_size), torch.arange(grid_size)).view(-1, 2, 1)
    angles = (positions * torch.tensor([1.6, 0.8, 0.4, 0.2])).flatten(1)
    return F.pad(angles, (0, HEAD_DIM // 2 - angles.shape[1]))[:, None]


def _apply_rotary(x: Tensor, angles: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(2, (-1, HEAD_DIM // 2, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(2).to(x.dtype)
