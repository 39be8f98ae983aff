"""A naive Bayes prior over motifs given a prompt's tokens, counted from the training paintings' titles and tags."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

KERNEL_SHARPNESS = 12.0  # the inverse temperature with which counts spread to similar motifs
PSEUDOCOUNT = 4.0
SIZE_WEIGHT = 2.0  # favours motifs with many training paintings


class Lexicon(nn.Module):
    entries: Tensor  # rows of (token id, the motif of a painting with that token in its title or tags)
    sizes: Tensor  # the painting count of each motif

    def __init__(self, entry_count: int, motif_count: int) -> None:
        super().__init__()
        self.register_buffer("entries", torch.zeros(entry_count, 2, dtype=torch.int32))
        self.register_buffer("sizes", torch.zeros(motif_count, dtype=torch.int32))

    def forward(self, prompts: Sequence[Sequence[int]], centers: Tensor) -> Tensor:
        """Return the offsets [prompts, motifs] of the motif logits. `centers` are the cluster centres."""
        centers = centers.to(self.sizes.device)
        kernel = (KERNEL_SHARPNESS * centers @ centers.T).softmax(1)
        prior, (tokens, motifs) = (self.sizes + 1.0) @ kernel, self.entries.T

        def compute_log_likelihood(prompt: Sequence[int]) -> Tensor:
            counts = torch.stack([motifs[tokens == token].bincount(minlength=len(kernel)) for token in set(prompt)])
            return (counts.float() @ kernel * prior.sum() / prior + PSEUDOCOUNT).log().sum(0)

        return torch.stack([compute_log_likelihood(prompt) for prompt in prompts]) + SIZE_WEIGHT * self.sizes.log1p()
