"""Conversion of sample arrays, tensors and deep TIFF pages to 8-bit PIL images."""

from typing import Any

import numpy as np
from PIL import Image

from sfumato.errors import SfumatoError

WHITE_IS_ZERO, CIELAB = 0, 8  # TIFF photometric interpretations
_TIFF_MODES = {WHITE_IS_ZERO: "L", 1: "L", 2: "RGB", 5: "CMYK"}


def convert_array(source: Any) -> Image.Image:
    """Return an image from a NumPy array (HW or HWC) or a tensor (HW, CHW or 1CHW) with 1, 3 or 4 channels."""
    samples, layout = source, "an image array must be [height, width] or [height, width, channels]"
    if not isinstance(source, np.ndarray):
        layout = "an image tensor must be [height, width] or [channels, height, width]"
        tensor = source.detach().cpu()
        tensor = tensor[0] if tensor.ndim == 4 and len(tensor) == 1 else tensor
        tensor = tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor
        samples = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if samples.ndim < 2 or samples.shape[2:] not in ((), (1,), (3,), (4,)) or not samples.size:
        raise SfumatoError(f"{layout} with 1, 3 or 4 channels, got shape {list(source.shape)}")
    if samples.dtype.kind == "f":
        if not -0.1 <= samples.min() <= samples.max() <= 1.1:  # resampling overshoots slightly
            raise SfumatoError(f"a float image must be in [0, 1], got {samples.min():g} to {samples.max():g}")
    elif samples.dtype.name not in ("bool", "uint8", "uint16"):
        raise SfumatoError(f"an image must have dtype uint8, uint16, bool or float, got {samples.dtype}")
    samples = quantize_samples(samples, np.iinfo(samples.dtype).max if samples.dtype.kind == "u" else 1)
    return Image.fromarray(samples[..., 0] if samples.shape[2:] == (1,) else samples)


def quantize_samples(samples: np.ndarray, white_level: float) -> np.ndarray:
    """Return uint8 samples in which `white_level` is 255."""
    result = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), 256):  # in strips, which bounds the memory
        scaled = samples[top : top + 256].astype(np.float32) * (255 / white_level)
        result[top : top + 256] = np.nan_to_num(scaled).round().clip(0, 255)
    return result


def estimate_white_level(samples: np.ndarray) -> float:
    """Return the value of white. Floats and 32-bit integers also serve as containers for 8-bit and 16-bit values."""
    if samples.dtype.kind == "f":
        level = np.percentile(np.nan_to_num(samples[:: 1 + len(samples) // 256]), 90)  # highlights may exceed white
        return 1 if level <= 4 else 255 if level <= 300 else 65535
    peak = samples.max() if samples.itemsize > 2 else np.inf
    return 255 if peak <= 255 else 65535 if peak <= 65535 else np.iinfo(samples.dtype).max


def is_deep_tiff_page(page: Any) -> bool:
    """Return whether a tifffile page is grey, RGB, CMYK or Lab with samples that Pillow misreads or refuses."""
    if page.photometric == CIELAB:
        return bool(page.bitspersample == 16)
    return page.photometric in _TIFF_MODES and bool(page.bitspersample not in (1, 8) or page.extrasamples)


def decode_tiff_page(page: Any) -> tuple[Image.Image, Image.Image | None]:
    """Return the colour (L, RGB or CMYK) and the alpha of a page for which `is_deep_tiff_page` holds."""
    samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    if page.photometric == CIELAB:  # a and b are signed, so the high bytes are 8-bit Lab
        lab = (samples[..., :3] >> 8).astype(np.uint8)
        return Image.frombytes("LAB", lab.shape[1::-1], lab.tobytes()).convert("RGB"), None
    if samples.dtype.kind == "i" and samples.min() < 0:  # the lowest value is black
        samples = (samples ^ np.iinfo(samples.dtype).min).view(f"u{samples.itemsize}")
    mode = _TIFF_MODES[page.photometric]
    color, extra = samples[..., : len(mode)], samples[..., len(mode) :]
    is_packed = samples.dtype.kind == "u" and page.bitspersample < 32
    white_level = 2**page.bitspersample - 1 if is_packed else estimate_white_level(samples)
    alpha, alpha_kinds = None, page.extrasamples or (2,) * extra.shape[2]  # 1 is premultiplied, and 2 is straight
    if (index := next((index for index, kind in enumerate(alpha_kinds) if kind), None)) is not None:
        alpha = Image.fromarray(quantize_samples(extra[..., index], white_level))
        if alpha_kinds[index] == 1:
            color = color / (extra[..., index, None] / np.float32(white_level)).clip(1e-6)
    color = quantize_samples(color, white_level)
    color = ~color if page.photometric == WHITE_IS_ZERO else color
    return Image.frombytes(mode, color.shape[1::-1], color.tobytes()), alpha
