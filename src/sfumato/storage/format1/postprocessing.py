"""Pixel-space filters before and after the denoiser: colour transfer, edge restoration and grain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import ColorMap, Palette, compute_luma, compute_palette, fit_color_map
from sfumato.storage.format1.gamut import compute_monochrome_score
from sfumato.storage.format1.grain import PATCH_SIZE

COVARIANCE_FLOOR = 0.01  # added to the diagonal
GRAIN_SEED = 0x9E3779B9  # decorrelates the grain from the sampler's noise


def fit_color_maps(
    images: Tensor,
    palettes: Sequence[Palette],
    weight_maps: Tensor,
    regularize: bool = False,
    identity_weight: Tensor | float = 0.0,
) -> list[ColorMap]:
    """Return the maps that give each layer's region the mean and covariance of its palette.

    `regularize` adds a ridge to both covariances, so that low-variance chroma is unchanged. `identity_weight`
    interpolates each map towards the identity, unless its palette is monochrome.
    """
    maps, ridge = [], COVARIANCE_FLOOR * regularize * torch.eye(3)
    for palette, weight_map in zip(palettes, weight_maps, strict=True):
        source = compute_palette(images, weight_map)
        matrix, offset = fit_color_map(*(Palette(x.mean, x.covariance.cpu() + ridge) for x in (source, palette)))
        weight = (identity_weight * (1 - compute_monochrome_score(palette.covariance).to(images.device))).view(-1, 1)
        maps.append(ColorMap(matrix.lerp(torch.eye(3).to(matrix), weight[:, None]), offset * (1 - weight)))
    return maps


def extract_high_pass(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the high-pass luma, which the autoencoder loses, and its local energy."""
    luma = compute_luma(images)
    high_pass = luma - gaussian_blur(luma, 1.5)
    return high_pass, gaussian_blur(high_pass.square(), 1.5)


def select_strong_edges(high_pass: Tensor, energy: Tensor) -> Tensor:
    """Attenuate `high_pass` where `energy` is low relative to its mean. Both arguments are modified in place."""
    threshold = 2 * energy.mean((2, 3), keepdim=True) + 1e-6
    return high_pass.mul_(energy).div_(energy.add_(threshold))


def build_grain_kernels(spectra: Sequence[Tensor], source_spectrum: Tensor) -> list[Tensor]:
    """Return, for each of `spectra`, a kernel that shapes white noise to its excess over `source_spectrum`."""
    frequency = torch.fft.fftfreq(PATCH_SIZE)
    high_pass = ((frequency[:, None].square() + frequency.square()).sqrt() * 8 - 0.5).clamp(0, 1)
    return [
        torch.fft.fftshift(torch.fft.ifft2(high_pass * (spectrum - source_spectrum).clamp(min=0).sqrt()).real, (1, 2))
        for spectrum in spectra
    ]


def sample_grain_noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(1, 1, *shape, generator=torch.Generator().manual_seed(seed ^ GRAIN_SEED))


def synthesize_grain(noise: Tensor, kernels: Sequence[Tensor], weight_maps: Tensor) -> Tensor:
    (height, width), radius = noise.shape[2:], PATCH_SIZE // 2
    fft_size = [-(-(side + radius) // 32) * 32 for side in (height, width)]  # avoids circular convolution
    spectrum = torch.fft.rfft2(noise, fft_size)
    textures = (torch.fft.irfft2(spectrum * torch.fft.rfft2(kernel[:, None], fft_size), fft_size) for kernel in kernels)
    parts: list[Tensor] = [
        weight_map * texture[..., radius : radius + height, radius : radius + width].to(weight_map.device)
        for texture, weight_map in zip(textures, weight_maps, strict=True)
    ]
    return sum(parts[1:], parts[0])
