"""The style features that models of format 1 use, and substitutes for styles that store no source image."""

import functools

import torch
from PIL import Image
from torch import Tensor

from sfumato.media.tensors import to_images, to_tensor
from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import transfer_palettes
from sfumato.storage.catalog import read_credits
from sfumato.storage.format1 import woodblock
from sfumato.storage.format1.grain import measure_grain
from sfumato.storage.format1.patch_index import PatchIndex
from sfumato.storage.style_file import PALETTE_RESOLUTION, Style, decode_image, resize_to_tensor


class StyleFeatures:
    def __init__(self, style: Style) -> None:
        self.palette, self.tensors = style.palette, style.tensors
        self.texture_image: Image.Image | None = None  # the source of the patch index
        if style.source:
            pixels = resize_to_tensor(style.source, PALETTE_RESOLUTION)
            self.texture_image, self.grain_spectrum = to_images(pixels)[0], measure_grain(pixels)[0]
        else:
            self.texture_image = decode_image(style.tensors["swatch"]) if "swatch" in style.tensors else None
            self.grain_spectrum = style.tensors["grain"]
        self.stable_vectors: dict[object, Tensor] = {}  # by finisher, device and controls
        self.get_patch_index = functools.cache(self._build_patch_index)

    def _build_patch_index(self, device: torch.device) -> PatchIndex | None:
        print_score = woodblock.compute_print_score(self.tensors.get(f"vgg.{woodblock.VGG_RESOLUTION}"))
        return PatchIndex(to_tensor(self.texture_image).to(device), print_score) if self.texture_image else None


def get_style_features(style: Style) -> StyleFeatures:
    if StyleFeatures not in style.cache:
        style.cache[StyleFeatures] = StyleFeatures(style)
    features: StyleFeatures = style.cache[StyleFeatures]
    return features


def find_substitute(style: Style) -> Style:
    """Return a style with a source image, for a saved built-in style that has only statistics.

    The result is the built-in style with the same mean colour, else the stored swatch, else noise in `style.palette`.
    """
    for built_in in map(Style.built_in, read_credits()):
        if torch.allclose(built_in.palette.mean, style.palette.mean, atol=1e-3):
            return built_in
    if "swatch" in style.tensors:
        return Style(style.name, decode_image(style.tensors["swatch"]))
    noise = 4 * gaussian_blur(torch.randn(1, 3, 256, 256, generator=torch.Generator().manual_seed(0)), 3.0)
    return Style(style.name, to_images(transfer_palettes(noise, [style.palette], torch.ones(1, 1, 1, 256, 256)))[0])
