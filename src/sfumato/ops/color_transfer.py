"""Linear colour transfer between Gaussian colour distributions, and luminance-only transfer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class Palette(NamedTuple):
    mean: Tensor  # [..., 3]
    covariance: Tensor  # [..., 3, 3]


class ColorMap(NamedTuple):
    matrix: Tensor  # [batch, 3, 3]
    offset: Tensor  # [batch, 3]


def compute_luma(images: Tensor) -> Tensor:
    return (images.permute(0, 2, 3, 1) @ images.new_tensor(LUMA_WEIGHTS)).unsqueeze(1)


def compute_palette(images: Tensor, weight_map: Tensor | None = None) -> Palette:
    """Return the mean and covariance of each image's colours, weighted by `weight_map` [1, 1, height, width]."""
    colors = images[:, :, ::2, ::2].flatten(2)
    weights = torch.ones_like(colors[:, :1]) if weight_map is None else weight_map[:, :, ::2, ::2].flatten(2) + 1e-8
    weights = weights / weights.sum(2, keepdim=True)
    mean = (colors * weights).sum(2)
    centered = colors - mean[:, :, None]
    return Palette(mean, (centered * weights) @ centered.mT)


def fit_color_map(source: Palette, target: Palette) -> ColorMap:
    """Return the Monge map between two Gaussians, which moves colours least (Pitié and Kokaram 2007)."""
    identity = torch.eye(3, dtype=torch.float64)
    root = _matrix_sqrt(source.covariance.cpu() + 4e-4 * identity)  # the floor spares a grey image's chroma noise
    inverse = torch.linalg.inv(root)
    matrix = inverse @ _matrix_sqrt(root @ (target.covariance.cpu() + 1e-4 * identity) @ root) @ inverse
    matrix = matrix.float().to(source.mean.device)
    return ColorMap(matrix, target.mean.to(matrix.device) - (matrix @ source.mean[:, :, None])[:, :, 0])


def apply_color_maps(images: Tensor, color_maps: Sequence[ColorMap], weight_maps: Tensor) -> Tensor:
    """Return the sum of `images` under each of `color_maps`, weighted by `weight_maps` [maps, 1, 1, height, width]."""
    result = torch.zeros_like(images)
    for (matrix, offset), weight_map in zip(color_maps, weight_maps, strict=True):
        colors = torch.baddbmm(offset[:, None], images.permute(0, 2, 3, 1).flatten(1, 2), matrix.mT)
        result.addcmul_(weight_map, colors.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2))
    return result


def transfer_palettes(images: Tensor, palettes: Sequence[Palette], weight_maps: Tensor) -> Tensor:
    """Give the region of each weight map the mean and covariance of its palette."""
    pairs = zip(palettes, weight_maps, strict=True)
    color_maps = [fit_color_map(compute_palette(images, weight_map), palette) for palette, weight_map in pairs]
    return apply_color_maps(images, color_maps, weight_maps)


def replace_chroma(images: Tensor, source: Tensor) -> Tensor:
    """Return the luma of `images` with the chroma of `source`."""
    return source + compute_luma(images - source)


def _matrix_sqrt(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    root: Tensor = vectors @ torch.diag_embed(values.clamp(min=0).sqrt()) @ vectors.mT
    return root
