"""The content conditions of the style models. What a condition omits, the denoiser takes from the style."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops.blur import gaussian_blur

CONTENT_CHANNELS = 25  # base luma 1, chroma 2, masked mid band 4, masked fine band 16, masks 2
BAND_CHANNELS = 20  # mid band 4, fine band 16


class ContentCondition(NamedTuple):
    content: Tensor  # [batch, CONTENT_CHANNELS, height / 8, width / 8]
    bands: Tensor  # [batch, BAND_CHANNELS, height / 8, width / 8]: the luma bands without their masks


def extract_content(images: Tensor, detail: Tensor, energy_noise: Tensor | float = 0.0) -> ContentCondition:
    """Return normalised tone, relative colour and the strongest edges of `images`.

    Means, RMS values and quantiles are over the whole image; everything else is local.

    Args:
        images: [batch, 3, height, width] in [-1, 1], with sides that are multiples of 8.
        detail: [batch] in [0, 1], the fraction of positions that keep their edges.
        energy_noise: added to the log edge energy, as a training augmentation.
    """
    red, green, blue = F.avg_pool2d(images.float(), 2).split(1, 1)
    luma = _soft_normalize(_subtract_mean(0.299 * red + 0.587 * green + 0.114 * blue))
    chroma = _subtract_mean(F.avg_pool2d(torch.cat([red - green, (red + green) / 2 - blue], 1), 4))
    chroma = gaussian_blur(chroma / (_compute_rms(chroma) + 0.05), 1.0)

    luma_quarter = gaussian_blur(F.avg_pool2d(luma, 2), 0.6)
    luma_base = gaussian_blur(F.avg_pool2d(luma, 4), 1.5)
    mid_band = F.pixel_unshuffle(luma_quarter - F.interpolate(luma_base, scale_factor=2.0, mode="bilinear"), 2)
    fine_band = F.pixel_unshuffle(luma - F.interpolate(luma_quarter, scale_factor=2.0, mode="bilinear"), 4)

    energy = mid_band.square().mean(1, keepdim=True) + fine_band.square().mean(1, keepdim=True)
    log_energy = 0.5 * (gaussian_blur(energy, 0.8) + 1e-3).log() + energy_noise
    ranked = log_energy.flatten(1).sort(1, descending=True).values
    masks = []
    for fraction in (detail, 0.6 * detail * detail):
        index = (fraction.clamp(0, 1) * (ranked.shape[1] - 1)).long()
        threshold = ranked.gather(1, index[:, None])[:, :, None, None].clamp(min=-3.0)
        masks.append(torch.sigmoid((log_energy - threshold) / 0.08))

    mid_band, fine_band = _soft_normalize(mid_band), _soft_normalize(fine_band)
    content = torch.cat([luma_base, chroma, mid_band * masks[0], fine_band * masks[1], *masks], 1)
    return ContentCondition(content, torch.cat([mid_band, fine_band], 1))


def normalize_latents(latents: Tensor) -> Tensor:
    """Return ArtFusion's content condition. A constant channel becomes zero, where the authors' code gives NaN."""
    deviation, mean = torch.std_mean(latents, (2, 3), keepdim=True)
    return (latents - mean) / deviation.clamp(min=1e-4)


def _subtract_mean(x: Tensor) -> Tensor:
    return x - x.mean((2, 3), keepdim=True)


def _compute_rms(x: Tensor) -> Tensor:
    return x.square().mean((1, 2, 3), keepdim=True).sqrt()


def _soft_normalize(x: Tensor) -> Tensor:
    return 2 * torch.tanh(x / (2 * _compute_rms(x) + 0.1))
