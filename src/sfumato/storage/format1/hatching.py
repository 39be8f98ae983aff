"""Procedural hatching for styles that are drawings: oriented band-pass noise, scaled by darkness."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops.color_transfer import compute_luma

PERIOD = 48  # in pixels. Tiles of a large image begin at multiples of it.
LINE_SPACING, LINE_LENGTH = 5.0, 18.0  # in pixels; LINE_LENGTH is about half the visible length
ANGLES = (40, 58, -35)  # in degrees: the noise interpolates the first two, and the third is the cross-hatch
HATCH_THRESHOLD, CROSS_HATCH_THRESHOLD = 0.08, 0.7  # luma differences; the second is relative to the first
SHARPNESS, MAX_AMPLITUDE = 1.5, 0.45


def measure_paper_luma(painting: Tensor) -> tuple[float, float]:
    """Return the background's luma (85th percentile), and a lightness score from 0 to 1 based on the median."""
    median, paper_luma = compute_luma(painting)[..., ::4, ::4].quantile(painting.new_tensor([0.5, 0.85])).tolist()
    return paper_luma, min(1, max(0, (median + 0.1) / 0.3))


def compute_hatching(luma: Tensor, paper_luma: Tensor, noise: Tensor) -> Tensor:
    """Return a zero-mean residual that hatches `luma`. Low-pass `noise` varies the phase, to hide the period."""
    height, width = luma.shape[2:]
    patterns = _build_patterns().to(luma).tile(-(-height // PERIOD), -(-width // PERIOD))[:, :height, :width]
    darkness, phase = F.relu(paper_luma - luma - HATCH_THRESHOLD), noise * 2
    cross_weight = (darkness - CROSS_HATCH_THRESHOLD).clamp(0, 0.5) * 2
    field = phase.cos() * patterns[0] + phase.sin() * patterns[1] + cross_weight * patterns[2]
    return (0.8 * darkness).clamp(max=MAX_AMPLITUDE) * (SHARPNESS * field).tanh()


@functools.cache
def _build_patterns() -> Tensor:
    """Return anisotropic band-pass noise of unit variance for each of `ANGLES`."""
    frequency, angles = torch.fft.fftfreq(PERIOD), torch.tensor(ANGLES).deg2rad().view(-1, 1, 1)
    tangent = frequency * angles.cos() - frequency[:, None] * angles.sin()
    normal = frequency * angles.sin() + frequency[:, None] * angles.cos()
    response = (-(math.pi * LINE_LENGTH * tangent).square() - 8 * (LINE_SPACING * normal.abs() - 1).square()).exp()
    noise = torch.randn(response.shape, generator=torch.Generator().manual_seed(0))
    patterns: Tensor = torch.fft.ifft2(torch.fft.fft2(noise) * response).real
    return patterns / patterns.std((1, 2), keepdim=True)
