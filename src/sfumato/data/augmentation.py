"""Per-sample augmentation of images [batch, 3, height, width] in [-1, 1], on their device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.rng import PerSampleGenerator


def crop_randomly(
    images: Tensor,
    size: int,
    rng: PerSampleGenerator,
    scale_range: tuple[float, float] = (1.0, 1.35),
    unscaled_probability: float = 0.4,
) -> Tensor:
    """Return crops [batch, 3, size, size] of square `images`, flipped horizontally with probability 0.5.

    The scale, in source pixels per output pixel, is 1 with `unscaled_probability` and otherwise uniform in
    `scale_range`, up to the whole image. Resampling is antialiased bicubic, as two matrix products, which unlike
    `grid_sample` are differentiable and deterministic on every device.
    """
    source_size, (low, high) = images.shape[2], scale_range
    unscaled, scale, left, top, flip = rng.uniform(5).to(images.device).T[..., None, None]
    scale = torch.where(unscaled < unscaled_probability, 1.0, low + (high - low) * scale).clamp(max=source_size / size)

    def build_weights(offset: Tensor) -> Tensor:
        origin = (offset * (source_size - scale * size).clamp(min=0)).floor()
        centers = origin + scale * (torch.arange(size, device=images.device)[:, None] + 0.5)
        x = (torch.arange(source_size, device=images.device) + 0.5 - centers).abs() / scale.clamp(min=1)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x.clamp(max=2) - 2) ** 2)  # Keys
        return weights / weights.sum(2, keepdim=True)  # [batch, size, source_size]

    rows, columns = build_weights(top), build_weights(left)
    columns = torch.where(flip < 0.5, columns.flip(1), columns)
    return (rows[:, None] @ images @ columns[:, None].mT).clamp(-1, 1)


def resize_images(images: Tensor, size: int) -> Tensor:
    resized: Tensor = F.interpolate(images, size, mode="bicubic", antialias=True)
    return resized.clamp(-1, 1)


def reduce_resolution(images: Tensor, factors: Tensor, size: int) -> Tensor:
    """Resize each image to `size`, through `size` divided by its entry of `factors` [batch], which blurs it."""
    pairs = zip(images.split(1), factors.tolist(), strict=True)
    return torch.cat([resize_images(resize_images(x, max(1, int(size / factor))), size) for x, factor in pairs])


def sample_color_jitter(rng: PerSampleGenerator, probability: float) -> Tensor:
    """Return parameters [batch, 4] for `adjust_color`. They are zeros with 1 - `probability`."""
    (enabled, any_hue, hue, gray, saturation, contrast), (hue_shift, brightness) = rng.uniform(6).T, rng.normal(2).T
    hue = torch.where(any_hue < 0.5, math.pi * (2 * hue - 1), 0.3 * hue_shift)
    saturation = torch.where(gray < 0.1, -1.0, 1.3 * saturation - 0.3)
    parameters = torch.stack([hue, saturation, 0.85 * contrast - 0.15, 0.15 * brightness + 0.05], 1)
    return parameters.where(enabled[:, None] < probability, 0.0)


def adjust_color(images: Tensor, parameters: Tensor) -> Tensor:
    """Apply `parameters` [batch, 4]: a hue rotation in radians, and changes of saturation, contrast and brightness."""
    hue, saturation, contrast, brightness = parameters.to(images.device)[:, :, None, None, None].unbind(1)
    gray = images.mean(1, keepdim=True)
    chroma, level = images - gray, gray.mean((2, 3), keepdim=True)
    chroma = chroma * hue.cos() + (chroma.roll(1, 1) - chroma.roll(-1, 1)) * hue.sin() / math.sqrt(3)
    return (level + (gray - level) * (1 + contrast) + brightness + chroma * (1 + saturation)).clamp(-1, 1)
