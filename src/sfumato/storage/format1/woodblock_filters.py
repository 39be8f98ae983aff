"""Filters for styles that are woodblock prints: posterisation and outlines."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import compute_luma
from sfumato.storage.format1.content import downsample, upsample

STRIDE = 4  # of the guided filter's statistics
WINDOW_SIGMA, MIN_EDGE_CONTRAST = 1.5, 0.08  # of the guided filter; the sigma is in downsampled pixels
LUMA_STEP, STEP_SHARPNESS = 0.3, 8.0  # of the soft quantisation
INNER_SIGMA, OUTER_SIGMA = 0.8, 1.8  # of the difference of Gaussians (DoG), in pixels
DOG_THRESHOLD, DOG_GAIN = 0.03, 22.0
OUTLINE_VALUE = -0.9
RECEPTIVE_FIELD_RADIUS = 10 * STRIDE


def posterize_images(images: Tensor) -> Tensor:
    """Smooth `images` with the fast guided filter (He and Sun 2015), then softly quantise their luma."""
    mean, mean_square = (gaussian_blur(downsample(x, STRIDE), WINDOW_SIGMA) for x in (images, images.square()))
    variance = (mean_square - mean.square()).mean(1, keepdim=True)
    gain = variance / (variance + MIN_EDGE_CONTRAST**2)
    slope, offset = (upsample(gaussian_blur(x, WINDOW_SIGMA / 2), STRIDE) for x in (gain, mean * (1 - gain)))
    smoothed = torch.addcmul(offset, slope, images)
    remainder = (compute_luma(smoothed) / LUMA_STEP).remainder(1) - 0.5
    return smoothed + LUMA_STEP * ((STEP_SHARPNESS * remainder).tanh() / 2 - remainder)


def draw_outlines(images: Tensor, luma: Tensor, opacity: Tensor) -> Tensor:
    """Darken `images` on the dark side of the edges in `luma` (after XDoG, Winnemöller et al. 2012)."""
    mask = (
        DOG_GAIN * F.relu(gaussian_blur(luma, OUTER_SIGMA) - gaussian_blur(luma, INNER_SIGMA) - DOG_THRESHOLD)
    ).tanh()
    return images.lerp(images.new_tensor(OUTLINE_VALUE), opacity * mask)
