"""Motifs: clusters of training paintings in DINOv2 space, with a classifier from text. Attributes are weight keys."""

import torch
from torch import Tensor, nn

from sfumato.models.layers import build_mlp, compute_token_mask
from sfumato.rng import PerSampleGenerator

COMPONENT_COUNT = 64
DINO_WIDTH = 384


class Projection(nn.Module):
    """The buffers of a PCA of DINOv2 features, which the weight files hold and only training uses."""

    mean: Tensor
    axes: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(*shape, DINO_WIDTH))
        self.register_buffer("axes", torch.zeros(DINO_WIDTH, COMPONENT_COUNT))


def sample_motifs(logits: Tensor, rng: PerSampleGenerator) -> Tensor:
    """Sample by the Gumbel-max trick, so that a small change in `logits` seldom changes the result."""
    return (logits - (-rng.uniform(logits.shape[1]).log()).log().to(logits.device)).argmax(1)


class MotifEmbedding(nn.Module):
    """The last index is the null motif."""

    centres: Tensor

    def __init__(self, motif_count: int, text_dim: int, embedding_dim: int) -> None:
        super().__init__()
        self.project = Projection()
        self.register_buffer("centres", torch.zeros(motif_count + 1, COMPONENT_COUNT))
        self.shared = build_mlp(COMPONENT_COUNT, embedding_dim, embedding_dim)
        self.own = nn.Parameter(torch.zeros(motif_count + 1, embedding_dim))  # a residual embedding for each motif
        self.read = nn.Sequential(nn.Linear(text_dim, 512), nn.GELU())  # the classifier's token projection
        self.guess = nn.Sequential(nn.Linear(512, 256), nn.GELU(), nn.Linear(256, COMPONENT_COUNT))  # its head
        self.bias = nn.Parameter(torch.zeros(motif_count))

    def compute_logits(self, text: Tensor) -> Tensor:
        is_token = compute_token_mask(text)[:, :, None]
        pooled = (self.read(text) * is_token).sum(1) / is_token.sum(1).clamp(min=1).sqrt()
        logits: Tensor = self.guess(pooled) @ self.centres[:-1].T + self.bias
        return logits.float()

    def forward(self, motifs: Tensor) -> Tensor:
        embedding: Tensor = self.shared(self.centres[motifs] * COMPONENT_COUNT**0.5) + self.own[motifs]
        return embedding
