"""The local denoiser's content condition: a lossy function of the latent, so that texture comes from the style."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops.blur import gaussian_blur

CONTENT_CHANNELS = 8  # 1 of luma, 2 of chroma, 1 of the edge gate, 4 of gated edges
MIN_RELATIVE_ENERGY = 0.4  # the lower bound of the gate's threshold, relative to the image's RMS edge energy
CONTENT_NOISE_STD = 0.25

# Rows: the luma, red-green and yellow-blue directions in Stable Diffusion's latent space
_OPPONENT_MATRIX = torch.tensor(
    [[0.277, 0.416, 0.050, -0.299], [0.122, -0.172, -0.459, 0.050], [-0.032, 0.176, -0.325, 0.481]]
)


def downsample(x: Tensor, factor: int) -> Tensor:
    """Average over windows of `factor` + 2, faster than `avg_pool2d`. `factor` must divide the height and width."""
    channels, kernel_size = x.shape[1], factor + 2
    means = F.conv2d(
        x,
        x.new_full((channels, 1, kernel_size, kernel_size), kernel_size**-2),
        stride=factor,
        padding=1,
        groups=channels,
    )
    rows, columns = (F.avg_pool1d(x.new_ones(1, length), kernel_size, factor, 1) for length in x.shape[2:])
    return means / (rows.T * columns)


def upsample(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


def compute_content_condition(latents: Tensor, detail: Tensor) -> Tensor:
    """Return standardised low-pass luma and chroma, and high-pass latents gated by edge energy.

    `detail` [batch] is the fraction of each image's area that keeps its edges. Low-energy regions are always
    gated off, because the denoiser would copy them without adding texture.
    """
    opponent = torch.einsum("oc,bchw->bohw", _OPPONENT_MATRIX.to(latents.device), latents)
    luma, chroma = gaussian_blur(opponent[:, :1], 1.0), gaussian_blur(opponent[:, 1:], 2.0)
    energy = gaussian_blur((opponent[:, :1] - luma).square(), 1.0).sqrt()
    sorted_energy = energy.flatten(1).sort(descending=True).values
    threshold = sorted_energy.gather(1, (detail[:, None] * (sorted_energy.shape[1] - 1)).long()).view(-1, 1, 1, 1)
    min_energy = (MIN_RELATIVE_ENERGY * energy.square().mean((2, 3), keepdim=True).sqrt()).clamp(min=0.01)
    gate = ((energy / threshold.maximum(min_energy) - 0.9) * 5).clamp(0, 1)
    edges = latents - gaussian_blur(latents, 1.0)
    luma, chroma = _standardize_maps(luma, 0.03), _standardize_maps(chroma, 0.06)
    return torch.cat([luma, chroma, gate, gate * _standardize_maps(edges, 0.05)], 1)


def add_content_noise(content: Tensor, noise: Tensor) -> Tensor:
    """Add `noise` to luma and chroma, as in training. Without it, a mid-tone equals the null content."""
    return torch.cat([content[:, :3] + CONTENT_NOISE_STD * noise[:, :3], content[:, 3:]], 1)


def _standardize_maps(x: Tensor, min_std: float) -> Tensor:
    """`min_std` limits the amplification of noise in a flat image."""
    x = x - x.mean((2, 3), keepdim=True)
    return x * (x.square().mean((1, 2, 3), keepdim=True) + min_std**2).rsqrt()
