"""Patch-based texture synthesis: each position takes the detail of its nearest-neighbour patch in the painting.

This is the optimal local denoiser for the painting's patches (Kamb and Ganguli 2025) in the zero-noise limit. It has
no learned parameters, so it applies to any painting.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import compute_luma
from sfumato.storage.format1.content import downsample, upsample
from sfumato.storage.format1.contrast import measure_contrast
from sfumato.storage.format1.gamut import Gamut
from sfumato.storage.format1.hatching import measure_paper_luma

COARSE_FACTOR = 4  # the downsampling factor of the coarse band
STRIDE = 6  # between patches, in coarse positions
PATCH_SIZE = 2 * STRIDE
CONTRAST_FLOOR = 0.05  # below this contrast, noise dominates a query's structure
COLOR_WEIGHT, CONTRAST_WEIGHT, ORIENTATION_WEIGHT = 5.0, 0.4, 1.2  # in the match score; structure has weight 1
SPARSITY_WEIGHT = 0.4  # penalises patches with isolated detail, such as a signature, which would visibly repeat
MISMATCH_SHIFT = 8.0  # the scale of a patch's random shift at zero similarity, in coarse positions
RANDOM_ORIENTATION_SIGMA = 2.0  # of the orientation field in flat regions, in patches
MAX_CANDIDATE_COUNT = 4096


class Bands(NamedTuple):
    """A two-band decomposition of images, which discards high-frequency chroma."""

    coarse: Tensor  # low-pass RGB, at 1/4 resolution
    fine: Tensor  # high-pass luma, at full resolution

    @classmethod
    def from_images(cls, images: Tensor) -> "Bands":
        coarse = downsample(images, COARSE_FACTOR)
        return cls(coarse, compute_luma(images) - upsample(compute_luma(coarse), COARSE_FACTOR))


class PatchIndex:
    """The patch keys and statistics of one painting. `print_score` is from `woodblock.compute_print_score`."""

    def __init__(self, painting: Tensor, print_score: float = 0) -> None:
        pad_y, pad_x = (max(COARSE_FACTOR * PATCH_SIZE - side, -side % COARSE_FACTOR) for side in painting.shape[2:])
        if pad_y or pad_x:
            painting = F.pad(painting, (0, pad_x, 0, pad_y), "replicate")
        self.bands = Bands.from_images(painting)
        self.key_stride = math.ceil(math.sqrt(self.bands.coarse[0, 0].numel() / MAX_CANDIDATE_COUNT))
        structure, stats = _compute_descriptors(self.bands.coarse, self.key_stride)
        tensor = _compute_structure_tensor(F.avg_pool2d(compute_luma(painting), 2))
        tensor = _average_patches(F.avg_pool2d(tensor, COARSE_FACTOR // 2), self.key_stride)
        orientation = (tensor[:2] / (tensor[:2].norm(dim=0) + tensor[2] / 8 + 1e-4)).permute(1, 2, 0)
        cost = stats.square().sum(2, True) + SPARSITY_WEIGHT * _compute_sparsity(self.bands.fine, self.key_stride)
        self.keys = torch.cat([F.normalize(structure, dim=2), 2 * stats, ORIENTATION_WEIGHT * orientation, -cost], 2)
        self.gamut, self.contrast = Gamut(painting), measure_contrast(painting)
        self.paper_luma, lightness = measure_paper_luma(painting)
        self.print_score = print_score * (1 - self.gamut.monochrome_score)
        self.drawing_score = lightness * max(0, 2 * self.gamut.monochrome_score - 1)  # light and monochrome

    def synthesize_texture(self, coarse: Tensor, noise: Tensor) -> Bands:
        """Return the zero-mean texture that matches one image's `coarse` band. `noise` has one channel."""
        height, width = coarse.shape[2:]
        padding = (STRIDE, STRIDE + -width % STRIDE, STRIDE, STRIDE + -height % STRIDE)
        coarse, noise = (F.pad(x, padding, "replicate") for x in (coarse, noise))
        (structure, stats), (random_structure, _) = (_compute_descriptors(x, STRIDE) for x in (coarse, noise))
        structure = F.normalize(structure + CONTRAST_FLOOR * F.normalize(random_structure, dim=2), dim=2)
        queries = F.pad(torch.cat([structure, stats, _compute_orientation(coarse, noise)], 2), (0, 1), value=1)
        tops, lefts = self._select_patches(queries, noise)
        colors = _gather_patches(self.bands.coarse, tops, lefts, PATCH_SIZE)
        colors -= (colors * (_build_window(PATCH_SIZE, colors) / STRIDE).square()).sum((3, 4), keepdim=True)
        fine = _gather_patches(self.bands.fine, COARSE_FACTOR * tops, COARSE_FACTOR * lefts, COARSE_FACTOR * PATCH_SIZE)
        fine = _overlap_add(fine)[..., : COARSE_FACTOR * height, : COARSE_FACTOR * width]
        return Bands(_overlap_add(colors)[..., :height, :width], fine)

    def _select_patches(self, queries: Tensor, noise: Tensor) -> Tensor:
        """Return the top and left of each query's nearest patch in the painting: [2, rows, columns]."""
        keys, columns = self.keys.flatten(0, 1), self.keys.shape[1]
        nearest = (queries @ keys.T).max(2).indices
        # One patch can be nearest across a region. A random shift that grows with the mismatch avoids a periodic grid.
        mismatch = 1 - (keys[nearest] * queries)[..., : PATCH_SIZE**2].sum(2)
        samples = noise[0, 0].unfold(0, PATCH_SIZE, STRIDE).unfold(1, PATCH_SIZE, STRIDE)[:, :, STRIDE, ::STRIDE]
        shifts = (MISMATCH_SHIFT * mismatch * samples.permute(2, 0, 1)).clamp(-STRIDE / 2, STRIDE / 2).round().long()
        positions = self.key_stride * torch.stack([nearest // columns, nearest % columns]) + shifts
        max_positions = positions.new_tensor(self.bands.coarse.shape[2:]).view(2, 1, 1) - PATCH_SIZE
        return positions.clamp(min=0).minimum(max_positions)


def blend_bands(layers: Sequence[tuple[Bands, Tensor]], reference: Tensor) -> Bands:
    """Return the weighted sum of one image's textures, rescaled to restore the variance that averaging removes."""
    height, width = reference.shape[2:]
    coarse, fine = torch.zeros_like(reference), reference.new_zeros(1, 1, COARSE_FACTOR * height, COARSE_FACTOR * width)
    target_power = torch.zeros_like(fine)
    for texture, weight_map in layers:
        coarse.addcmul_(texture.coarse, F.interpolate(weight_map, coarse.shape[2:], mode="bilinear"))
        weighted = texture.fine * F.interpolate(weight_map, fine.shape[2:], mode="bilinear")
        fine, target_power = fine.add_(weighted), target_power.addcmul_(weighted, texture.fine)
    cell_size = COARSE_FACTOR * STRIDE
    target_power, power = (F.avg_pool2d(x, cell_size, ceil_mode=True) + 1e-6 for x in (target_power, fine.square()))
    gain = upsample((target_power / power).sqrt().clamp(max=2), STRIDE)[..., :height, :width]
    return Bands(coarse * gain, fine * upsample(gain, COARSE_FACTOR))


def _compute_descriptors(coarse: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return each patch's windowed zero-mean luma, and its mean colour and log contrast: [rows, columns, length]."""
    window, colors = _build_window(PATCH_SIZE, coarse) / STRIDE, _average_patches(coarse, stride)
    luma = coarse[0].mean(0).unfold(0, PATCH_SIZE, stride).unfold(1, PATCH_SIZE, stride)
    structure = ((luma - colors.mean(0)[:, :, None, None]) * window).flatten(2)
    contrast = (structure.norm(dim=2, keepdim=True) + CONTRAST_FLOOR).log()
    return structure, torch.cat([COLOR_WEIGHT**0.5 * colors.permute(1, 2, 0), CONTRAST_WEIGHT**0.5 * contrast], 2)


def _compute_sparsity(fine: Tensor, stride: int) -> Tensor:
    """Return the sparsity [rows, columns, 1] of each patch's high-pass energy, which is 0 for a uniform texture."""
    power = F.avg_pool2d(fine.square(), COARSE_FACTOR) + 1e-5
    mean, mean_amplitude = _average_patches(torch.cat([power, power.sqrt()], 1), stride)
    return torch.log(mean / mean_amplitude.square())[:, :, None]


def _compute_orientation(coarse: Tensor, noise: Tensor) -> Tensor:
    """Return each patch's orientation: that of the edges in `coarse`, or a smooth random one in flat regions."""
    edges = _average_patches(_compute_structure_tensor(compute_luma(coarse)), STRIDE)[:2]
    smooth_noise = gaussian_blur(_average_patches(noise, STRIDE)[None], RANDOM_ORIENTATION_SIGMA)
    random_field = _compute_structure_tensor(smooth_noise)[0, :2]
    orientation = gaussian_blur(edges[None], 1.0)[0] + CONTRAST_FLOOR**2 / 8 * F.normalize(random_field, dim=0)
    return F.normalize(orientation, dim=0).permute(1, 2, 0)


def _compute_structure_tensor(luma: Tensor) -> Tensor:
    """Return the structure tensor as 3 channels: dx² - dy², 2 dx dy, and the trace."""
    luma = F.pad(luma, (1, 1, 1, 1), "replicate")
    dx, dy = luma[..., 1:-1, 2:] - luma[..., 1:-1, :-2], luma[..., 2:, 1:-1] - luma[..., :-2, 1:-1]
    return torch.cat([dx.square() - dy.square(), 2 * dx * dy, dx.square() + dy.square()], 1)


def _average_patches(maps: Tensor, stride: int) -> Tensor:
    """Return each patch's windowed mean: [channels, rows, columns]."""
    weights, channels = (_build_window(PATCH_SIZE, maps) / STRIDE).square(), maps.shape[1]
    return F.conv2d(maps, weights.expand(channels, 1, -1, -1), stride=stride, groups=channels)[0]


def _gather_patches(image: Tensor, tops: Tensor, lefts: Tensor, size: int) -> Tensor:
    """Return the patches at `tops` and `lefts`: [channels, rows, columns, size, size]."""
    return image[0].unfold(1, size, 1).unfold(2, size, 1)[:, tops, lefts]


def _build_window(size: int, reference: Tensor) -> Tensor:
    """Return a 2D Vorbis window. Its squares sum to 1 at 50% overlap, so overlap-add preserves variance."""
    taper = torch.sin(math.pi / 2 * torch.sin(math.pi * (torch.arange(size) + 0.5) / size) ** 2)
    return torch.outer(taper, taper).to(reference)


def _overlap_add(patches: Tensor) -> Tensor:
    """Return the windowed sum of `patches` at 50% overlap, cropped by half a patch on each side."""
    patches, half = patches.mul_(_build_window(patches.shape[3], patches)), patches.shape[3] // 2
    rows = patches[:, :-1, :, half:] + patches[:, 1:, :, :half]
    cells = rows[:, :, :-1, :, half:] + rows[:, :, 1:, :, :half]
    return cells.transpose(2, 3).flatten(3).flatten(1, 2)[None]
