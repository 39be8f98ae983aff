"""Multi-scale contrast matching (after Heeger and Bergen 1995).

In each band of a Laplacian pyramid, the log of the local RMS contrast is given the mean and standard deviation that it
has in the painting. This reduces a photo's strong edges and amplifies its low-contrast regions.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import LUMA_WEIGHTS, compute_luma
from sfumato.storage.format1.content import downsample, upsample

BAND_COUNT = 4
SIZE_MULTIPLE = 2**BAND_COUNT  # of the image's height and width
RECEPTIVE_FIELD_RADIUS = 8 * SIZE_MULTIPLE  # in pixels
MIN_CONTRAST = 0.004  # half an 8-bit step
MAX_LOG_GAIN = 1.6
RGB_TO_OPPONENT = torch.tensor([LUMA_WEIGHTS, [0.5, -0.5, 0], [0.25, 0.25, -0.5]])

ContrastStats = Sequence[tuple[Tensor, Tensor]]  # the mean and standard deviation of each band's log contrast


def measure_contrast(painting: Tensor) -> ContrastStats:
    height, width = (side // SIZE_MULTIPLE * SIZE_MULTIPLE for side in painting.shape[2:])
    log_contrasts = compute_log_contrasts(painting[..., :height, :width])
    return [_compute_moments(log_contrast, painting.new_ones(1, 1, 1, 1)) for log_contrast in log_contrasts]


def compute_log_contrasts(images: Tensor) -> list[Tensor]:
    """Return the log of each band's local RMS, at half the band's resolution."""
    return [
        (gaussian_blur(F.avg_pool2d(band.square(), 2), 1.5) + MIN_CONTRAST**2).log() / 2
        for band in _build_pyramid(images)
    ]


def compute_gains(
    log_contrasts: Sequence[Tensor], layers: Sequence[tuple[ContrastStats, Tensor]], strength: Tensor
) -> list[Tensor]:
    """Return each band's gain map, minus 1. `layers` holds the target statistics and weight map of each style."""
    gains = []
    for index, log_contrast in enumerate(log_contrasts):
        log_gain = torch.zeros_like(log_contrast)
        for stats, weight_map in layers:
            weights = F.interpolate(weight_map, log_contrast.shape[2:], mode="bilinear")
            (mean, std), (target_mean, target_std) = _compute_moments(log_contrast, weights), stats[index]
            target = (log_contrast - mean) * (target_std / std) + target_mean
            log_gain = log_gain + weights * (target - log_contrast).clamp(-MAX_LOG_GAIN, MAX_LOG_GAIN)
        gains.append((strength * log_gain).expm1())
    return gains


def apply_gains(images: Tensor, *gains: Tensor) -> Tensor:
    finest, *coarser = (band * upsample(gain, 2) for band, gain in zip(_build_pyramid(images), gains, strict=True))
    residual = coarser.pop()
    while coarser:
        residual = coarser.pop() + upsample(residual, 2)
    return upsample(_mix_channels(residual, RGB_TO_OPPONENT.inverse()), 2).add_(images).add_(finest)


def _build_pyramid(images: Tensor) -> list[Tensor]:
    """Return the Laplacian bands from fine to coarse. The finest has only luma."""
    levels = [compute_luma(images), _mix_channels(downsample(images, 2), RGB_TO_OPPONENT)]
    while len(levels) <= BAND_COUNT:
        levels.append(downsample(levels[-1], 2))
    return [fine - upsample(coarse[:, : fine.shape[1]], 2) for fine, coarse in itertools.pairwise(levels)]


def _compute_moments(x: Tensor, weight_map: Tensor) -> tuple[Tensor, Tensor]:
    weights = (weight_map + 1e-8) / (weight_map + 1e-8).mean((2, 3), keepdim=True)
    mean = (x * weights).mean((2, 3), keepdim=True)
    return mean, (((x - mean).square() * weights).mean((2, 3), keepdim=True) + 0.01).sqrt()


def _mix_channels(x: Tensor, matrix: Tensor) -> Tensor:
    return (x.permute(0, 2, 3, 1) @ matrix.T.to(x)).permute(0, 3, 1, 2)
