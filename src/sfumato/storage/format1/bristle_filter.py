"""Upscaling for models of format 1: edge sharpening, and anisotropic noise that follows the structure tensor."""

import math

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sfumato.media.sizes import Size
from sfumato.media.tensors import to_tensor, to_uint8
from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import compute_luma
from sfumato.ops.tiling import apply_tiled
from sfumato.progress import ProgressCallback, ignore_progress

MIN_SCALE, FULL_SCALE = 1.4, 2.8  # the filter's strength ramps from 0 to 1 between these scale factors
STRIP_PIXELS = 2**18
ORIENTATION_COUNT = 16
AMPLITUDE_PERIOD = 10  # input pixels per random sample of the noise amplitude
RECEPTIVE_FIELD_RADIUS, TILE_SIZE = 12, 1024
TEXTURE_SIZE = 512  # in pixels


@torch.inference_mode()
def enlarge_with_bristles(
    painting: Image.Image, size: Size, seed: int, progress: ProgressCallback = ignore_progress
) -> Image.Image:
    scale = math.sqrt(size[0] * size[1] / (painting.width * painting.height))
    if scale <= MIN_SCALE:
        progress(1)
        return painting if size == painting.size else painting.resize(size, Image.Resampling.LANCZOS)
    strength = min(1.0, (scale - MIN_SCALE) / (FULL_SCALE - MIN_SCALE))
    (width, height), result = size, Image.new("RGB", size)
    generator = torch.Generator().manual_seed(seed)
    textures = _build_bristle_textures(scale, generator).flatten()
    grid_size = (length // AMPLITUDE_PERIOD + 2 for length in painting.size[::-1])
    amplitude_noise = torch.rand(1, 1, *grid_size, generator=generator)
    inputs = [to_tensor(painting), F.interpolate(amplitude_noise, painting.size[::-1], mode="bilinear")]
    (fields,) = apply_tiled(
        lambda x, noise: [_compute_fields(x, noise, strength).half()], inputs, 1, RECEPTIVE_FIELD_RADIUS, TILE_SIZE
    )
    columns, strip_height = torch.arange(width, dtype=torch.int32), max(1, STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        row_indices = torch.arange(top, min(top + strip_height, height), dtype=torch.int32)
        strip = _resample_rows(fields, row_indices, size)
        colors, edge_step, (edge_side, cosine, sine, amplitude) = strip[:3], strip[3:6], strip[6:]
        orientation = torch.atan2(sine, cosine).mul_(ORIENTATION_COUNT / math.tau).add_(ORIENTATION_COUNT / 2)
        texel = row_indices[:, None] % TEXTURE_SIZE * TEXTURE_SIZE + columns % TEXTURE_SIZE
        index = (orientation.int() * TEXTURE_SIZE**2 + texel).flatten()
        lower, upper = (
            textures[offset * TEXTURE_SIZE**2 :].index_select(0, index).view_as(orientation) for offset in (0, 1)
        )
        texture = lower.lerp_(upper, orientation.frac_())
        colors.addcmul_(edge_step, edge_side.add_(texture, alpha=0.3).mul_(scale).tanh_()).add_(amplitude.mul_(texture))
        result.paste(Image.fromarray(to_uint8(colors).permute(1, 2, 0).contiguous().numpy()), (0, top))
        progress(len(row_indices) / height)
    return result


def _compute_fields(image: Tensor, amplitude_noise: Tensor, strength: float) -> Tensor:
    """Return 10 channels: RGB, edge step in RGB, signed edge side, orientation (cos 2a, sin 2a), noise amplitude."""
    blurred = gaussian_blur(image, 0.7)
    color_dy, color_dx = torch.gradient(blurred, dim=(2, 3))
    dy, dx = compute_luma(color_dy), compute_luma(color_dx)
    magnitude = (dx.square() + dy.square()).sqrt()
    edge_step = (dx * color_dx + dy * color_dy) / (magnitude + 0.004)
    luma = compute_luma(blurred)
    edge_side = (luma - gaussian_blur(luma, 1.2)) / (gaussian_blur(magnitude, 1.0) + 0.004)
    orientation = gaussian_blur(torch.cat([dx.square() - dy.square(), 2 * dx * dy], 1), 3.0)
    amplitude = (0.2 + 1.6 * amplitude_noise.square()) * (0.003 + 0.3 * gaussian_blur(magnitude, 2.0).clamp(max=0.06))
    amplitude = strength * amplitude * (luma + 1.5) / 1.5
    return torch.cat([image, 0.7 * strength * edge_step, edge_side, orientation, amplitude], 1)


def _resample_rows(fields: Tensor, row_indices: Tensor, size: Size) -> Tensor:
    """Return the rows `row_indices` of `fields` resized to `size` (Catmull-Rom): [channels, rows, width]."""
    positions = (row_indices + 0.5) * (fields.shape[2] / size[1]) - 0.5
    sources = torch.arange(math.floor(positions[0]) - 1, math.floor(positions[-1]) + 3)
    rows = fields[:, :, sources.clamp(0, fields.shape[2] - 1)].float().contiguous()
    t = (positions[:, None] - sources).abs()
    weights = torch.where(t < 1, 1 + t**2 * (1.5 * t - 2.5), (1 - t) * (2 - t).clamp(min=0) ** 2 / 2)
    return weights @ F.interpolate(rows, (len(sources), size[0]), mode="bicubic", antialias=True)[0]


def _build_bristle_textures(scale: float, generator: torch.Generator) -> Tensor:
    """Return periodic band-pass noise of unit variance for each orientation, and 2 repeats for interpolation."""
    noise = torch.fft.rfft2(torch.randn(TEXTURE_SIZE, TEXTURE_SIZE, generator=generator))
    angles = (torch.arange(ORIENTATION_COUNT + 2).view(-1, 1, 1) / ORIENTATION_COUNT - 0.5) * math.pi
    y, x = torch.fft.fftfreq(TEXTURE_SIZE)[:, None], torch.fft.rfftfreq(TEXTURE_SIZE)
    normal, tangent = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    thickness = max(0.6, 0.14 * scale)
    envelope = torch.exp(-20 * ((thickness * normal) ** 2 + (1.3 * scale * tangent) ** 2))
    response = (normal.abs() * scale).clamp(max=0.5) * envelope
    textures: Tensor = torch.fft.irfft2(noise * response)
    return textures / textures.std((1, 2), keepdim=True)
