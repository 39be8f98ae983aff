"""Guidance of every kind: one weighted sum of predictions under different conditions."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from sfumato.ops.blur import gaussian_blur

LOW_FREQUENCY_SIGMA = 3.0  # latent positions
MAX_BATCH_POSITIONS = 2**16  # terms share a forward pass up to this many spatial positions, which bounds memory


class Branch(Enum):
    BOTH = "both"
    STYLE_ONLY = "style only"
    CONTENT_ONLY = "content only"


class GuidanceTerm(NamedTuple):
    weight: float | Tensor  # a number, or a map that broadcasts against the prediction
    conditions: tuple[Tensor, ...]  # the network's inputs after the sample and the time


def compute_guidance_weights(content_scale: float, style_scale: float) -> dict[Branch, float]:
    """Return the weight of each prediction in 2D classifier-free guidance (ArtFusion, eq. 3-5).

    The weights sum to 1. Branches with weight 0 are omitted, so they cost no forward pass.
    """
    weights = zip(Branch, (content_scale + style_scale - 1, 1 - content_scale, 1 - style_scale), strict=True)
    return {branch: weight for branch, weight in weights if abs(weight) > 1e-9}


def predict_guided(
    network: Callable[..., Tensor],
    x: Tensor,
    time: float,
    terms: Sequence[GuidanceTerm],
    transform_offset: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Return the weighted sum of `network(x, times, *term.conditions)` over `terms`, shaped like `x` [B, C, H, W].

    `transform_offset` is applied to the difference between that sum and the first term's prediction.
    """
    group_size = max(1, MAX_BATCH_POSITIONS // x[:, 0].numel())
    total = torch.zeros_like(x)
    for start in range(0, len(terms), group_size):
        group = terms[start : start + group_size]
        conditions = [torch.cat(parts) for parts in zip(*(term.conditions for term in group), strict=True)]
        times = torch.full((len(x) * len(group),), float(time), device=x.device)
        predictions = network(torch.cat([x] * len(group)), times, *conditions).float().split(len(x))
        if not start:
            first_prediction = predictions[0]
        for term, prediction in zip(group, predictions, strict=True):
            total += term.weight * prediction
    return first_prediction + transform_offset(total - first_prediction) if transform_offset else total


def damp_low_frequencies(offset: Tensor, weight: float) -> Tensor:
    """Scale the low frequencies of a guidance `offset` by `weight`. At full weight they saturate broad colour."""
    return offset if weight == 1 else offset - (1 - weight) * gaussian_blur(offset, LOW_FREQUENCY_SIGMA)


def apply_dynamic_threshold(x0: Tensor, quantile: float) -> Tensor:
    """Rescale each image of `x0` into [-1, 1] by that `quantile` of its magnitudes (Imagen). 0 only clamps."""
    if not quantile:
        return x0.clamp(-1, 1)
    limit = x0.flatten(1).abs().quantile(quantile, 1).clamp(min=1).view(-1, 1, 1, 1)
    return x0.clamp(-limit, limit) / limit
