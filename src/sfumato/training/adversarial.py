"""Adversarial losses on pixels or on frozen features, with gradients scaled relative to the other losses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.device import Runtime
from sfumato.models.blocks import conv3x3, to_channels_last
from sfumato.training.task import Losses

FEATURE_HEAD_WIDTH = 192


class Discriminator(nn.Module):
    """Maps a list of inputs to a list of logit maps. Its parameters have their own optimiser."""

    logit_penalty: float  # the weight of the mean squared logit


class PixelDiscriminator(Discriminator):
    """A PatchGAN discriminator of one input, the images."""

    logit_penalty = 1e-3

    def __init__(self, condition_dim: int = 0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(*widths, 4, 2, 1) for widths in ((3, 48), (48, 96), (96, 192)))
        self.layers.append(conv3x3(192, 256))
        for layer in self.layers:
            nn.init.kaiming_normal_(layer.get_parameter("weight"), 0.2)
        self.head = _ProjectionHead(conv3x3(256, 1), condition_dim)

    def forward(self, inputs: Sequence[Tensor], condition: Tensor | None) -> list[Tensor]:
        x = to_channels_last(2 * inputs[0])
        for layer in self.layers:
            x = F.leaky_relu(layer(x), 0.2)
        return [self.head(x, condition)]


class FeatureDiscriminator(Discriminator):
    """A projected discriminator (Sauer et al. 2021): a small head for each feature map of a frozen network."""

    logit_penalty = 2e-3

    def __init__(self, widths: Sequence[int], condition_dim: int) -> None:
        super().__init__()
        hidden = FEATURE_HEAD_WIDTH
        self.stems = nn.ModuleList(nn.Conv2d(width, hidden, 1) for width in widths)
        self.blocks = nn.ModuleList(conv3x3(hidden, hidden) for _ in widths)
        self.heads = nn.ModuleList(_ProjectionHead(nn.Conv2d(hidden, 1, 1), condition_dim) for _ in widths)

    def forward(self, inputs: Sequence[Tensor], condition: Tensor | None) -> list[Tensor]:
        logits = []
        for x, stem, block, head in zip(inputs, self.stems, self.blocks, self.heads, strict=True):
            energy = x.float().square().mean(1, keepdim=True)
            x = x * torch.rsqrt(energy + 0.05 * energy.mean((2, 3), keepdim=True) + 1e-5)
            x = F.leaky_relu(stem(to_channels_last(x)), 0.2)
            logits.append(head(F.leaky_relu(x + block(x), 0.2), condition))
        return logits


class _ProjectionHead(nn.Module):
    """Logits, plus the inner product with a condition (Miyato and Koyama 2018) if `condition_dim` is not 0."""

    def __init__(self, output: nn.Conv2d, condition_dim: int) -> None:
        super().__init__()
        self.output, self.projection = output, nn.Linear(condition_dim, output.in_channels) if condition_dim else None

    def forward(self, x: Tensor, condition: Tensor | None) -> Tensor:
        logits: Tensor = self.output(x).float()
        if self.projection:
            logits = logits + 4 * (x * self.projection(condition)[:, :, None, None]).float().mean(1, keepdim=True)
        return logits


class Adversary(NamedTuple):
    discriminator: Any  # a Discriminator, as an nn.ModuleDict returns it
    weight: float  # the norm of its gradient on the images, relative to that of the other losses
    extract_inputs: Callable[[Tensor], Sequence[Tensor]] = lambda images: [images]
    condition: Tensor | None = None


def compute_ramp(step: int, start_step: int, ramp_steps: int) -> float:
    """Return 0 before `start_step`, then a linear rise to 1 over `ramp_steps`."""
    return min(1.0, max(0.0, (step + 1 - start_step) / (ramp_steps + 1)))


def add_adversarial_losses(
    generated: Tensor,
    real: Tensor,
    compute_losses: Callable[[Tensor], Losses],
    adversaries: dict[str, Adversary],
    runtime: Runtime,
    max_gradient_ratio: float = 0.0,
) -> Losses:
    """Return `compute_losses(generated)` and a loss for each adversary, so that one backward pass trains all.

    The generator receives the gradient of `compute_losses` and the rescaled gradients of the non-saturating
    adversarial losses. A discriminator receives only that of its own logistic loss. Without grad mode, as in
    validation, the adversaries are omitted.

    Args:
        max_gradient_ratio: above 0, limits each sample's gradient norm to this multiple of the batch's median.
    """
    if not torch.is_grad_enabled():
        return compute_losses(generated)
    images = generated.detach().requires_grad_()
    losses = compute_losses(images)
    (gradient,) = torch.autograd.grad(torch.stack([*losses.values()]).sum(), images)
    if max_gradient_ratio:
        norms = torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True)
        gradient = gradient * (max_gradient_ratio * norms.median() / (norms + 1e-12)).clamp(max=1)
    losses, reference_norm = {name: loss.detach() for name, loss in losses.items()}, gradient.norm()
    for name, (discriminator, weight, extract_inputs, condition) in adversaries.items():
        inputs, real_inputs = extract_inputs(images), extract_inputs(real)
        if weight:
            with runtime.autocast():
                logits = discriminator(inputs, condition)
            (direction,) = torch.autograd.grad(_compute_logistic_loss(logits, 1), images)
            gradient = gradient + direction * (weight * reference_norm / (direction.norm() + 1e-12))
        with runtime.autocast():
            fake_logits, real_logits = (
                discriminator([x.detach() for x in xs], condition) for xs in (inputs, real_inputs)
            )
        penalty = discriminator.logit_penalty * sum(x.square().mean() for x in fake_logits + real_logits) / len(inputs)
        losses[name] = _compute_logistic_loss(fake_logits, -1) + _compute_logistic_loss(real_logits, 1) + penalty
    first_name = next(iter(losses))
    losses[first_name] = losses[first_name] + ((generated - generated.detach()) * gradient).sum()  # its value is 0
    return losses


def _compute_logistic_loss(logits: Sequence[Tensor], label: int) -> Tensor:
    """`label` is 1 for real and -1 for generated. Each logit map has the same weight."""
    return torch.stack([F.softplus(-label * x).mean() for x in logits]).mean()
