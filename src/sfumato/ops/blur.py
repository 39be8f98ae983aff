"""Gaussian blur."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """Blur [batch, channels, height, width] separably, with replicated borders and a radius of ceil(2.5 sigma)."""
    radius, channels = math.ceil(2.5 * sigma), x.shape[1]
    taps = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, device=x.device) / sigma) ** 2)
    kernel = (taps / taps.sum()).to(x.dtype).repeat(channels, 1, 1, 1)
    with torch.autocast(x.device.type, enabled=False):
        x = F.conv2d(F.pad(x, (radius,) * 4, mode="replicate"), kernel, groups=channels)
        return F.conv2d(x, kernel.mT, groups=channels)
