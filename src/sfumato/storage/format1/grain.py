"""Estimation of an image's grain: the power spectrum of its fine texture."""

import torch
from torch import Tensor

from sfumato.ops.color_transfer import compute_luma

PATCH_SIZE = 16


def measure_grain(images: Tensor) -> Tensor:
    """Return the luma's power spectrum [batch, 16, 16], as the geometric mean of patch periodograms.

    The geometric mean measures stationary texture (canvas, paper, hatching) and is robust to sparse edges.
    """
    patches = (
        compute_luma(images)[:, 0]
        .unfold(1, PATCH_SIZE, PATCH_SIZE)
        .unfold(2, PATCH_SIZE, PATCH_SIZE)
        .flatten(1, 2)
        .cpu()
    )
    taper = torch.hann_window(PATCH_SIZE + 2, periodic=False)[1:-1]
    window = torch.outer(taper, taper) / taper.square().mean()
    spectrum = torch.fft.fft2((patches - patches.mean((2, 3), keepdim=True)) * window, norm="ortho")
    power: Tensor = (spectrum.real.square() + spectrum.imag.square()).add(1e-8).log().mean(1).exp()
    return 1.781 * power  # exp(Euler's constant): the bias of a geometric mean of periodograms
