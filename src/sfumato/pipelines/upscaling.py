"""Resizing a painted canvas to the output size, with the super-resolution network where it is enlarged."""

import math
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from sfumato.device import Runtime
from sfumato.media.sizes import Size
from sfumato.media.tensors import to_tensor, to_uint8
from sfumato.models.super_resolution import SuperResolution
from sfumato.ops.tiling import apply_tiled
from sfumato.progress import ProgressCallback, ignore_progress

MAX_RESAMPLED_FACTOR = 1.6  # up to this enlargement, Lanczos resampling alone is sharp enough
MAX_INPUT_FACTOR = 2.0  # the network trains on inputs that were enlarged by up to about this much
TILE_SIZE = 256


@torch.inference_mode()
def upscale_canvas(
    canvas: Image.Image,
    size: Size,
    load_network: Callable[[], SuperResolution],
    runtime: Runtime,
    seed: int,
    progress: ProgressCallback = ignore_progress,
) -> Image.Image:
    """Return the RGB image `canvas` at `size`. `load_network` is called only if the network is needed."""
    factor = math.sqrt(math.prod(size) / math.prod(canvas.size))
    if factor <= MAX_RESAMPLED_FACTOR:
        progress(1)
        return canvas.resize(size, Image.Resampling.LANCZOS)
    network = runtime.move_module(load_network())
    if factor > network.factor:
        divisor = max(network.factor, factor / MAX_INPUT_FACTOR)
        canvas = canvas.resize((math.ceil(size[0] / divisor), math.ceil(size[1] / divisor)), Image.Resampling.BICUBIC)
    noise = torch.randn(1, 1, canvas.height, canvas.width, generator=torch.Generator().manual_seed(seed))

    def enlarge_tile(pixels: Tensor, noise: Tensor) -> list[Tensor]:
        with runtime.autocast():
            return [to_uint8(network(runtime.move_tensor(pixels), runtime.move_tensor(noise))).cpu()]

    inputs = [to_tensor(canvas), noise]
    (pixels,) = apply_tiled(enlarge_tile, inputs, 1, network.receptive_field_radius, TILE_SIZE, progress)
    enlarged = Image.fromarray(pixels[0].permute(1, 2, 0).contiguous().numpy())
    return enlarged if enlarged.size == size else enlarged.resize(size, Image.Resampling.LANCZOS)
