"""Several styles on one image: their blend weights, masks and crops."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops
from torch import Tensor

from sfumato.errors import SfumatoError
from sfumato.media.files import get_source_name
from sfumato.media.reading import ImageLike
from sfumato.media.sizes import Size
from sfumato.storage.style_file import CropBox, Style, StyleLike

MAX_LAYER_COUNT = 32


@dataclass(frozen=True)
class Layer:
    """One style of a blend.

    Attributes:
        style: an image, a saved style, a built-in name, a `Style`, or "self" for the photo itself.
        weight: relative to the other masked layers if this one has a mask, and else to the other unmasked ones.
        mask: the layer acts where it is white or, if it has transparency, opaque. It lies over unmasked layers.
        crop: the part of the painting to use: (left, top, right, bottom), as fractions from 0 to 1.
    """

    style: StyleLike
    weight: float = 1.0
    mask: ImageLike | None = None
    crop: CropBox | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weight, int | float | np.number) or not 0 <= self.weight < math.inf:
            raise SfumatoError(f"a style's weight must be 0 or more, got {self.weight!r}")
        if self.crop is not None:
            try:
                left, top, right, bottom = map(float, self.crop)
            except (TypeError, ValueError):
                left = top = right = bottom = math.nan
            if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
                raise SfumatoError(f"crop must be left, top, right, bottom as fractions from 0 to 1, got {self.crop!r}")
            object.__setattr__(self, "crop", (left, top, right, bottom))

    @property
    def is_self(self) -> bool:
        """Whether the style is each photo itself. A file takes precedence over the name."""
        return isinstance(self.style, str) and self.style.lower() == "self" and not Path(self.style).is_file()

    @property
    def label(self) -> str:
        return Path(self.style.name if isinstance(self.style, Style) else get_source_name(self.style)).stem


Styles = StyleLike | Layer | Sequence[StyleLike | Layer]


def as_layers(styles: Styles) -> list[Layer]:
    """Return one style or several as a list of at most `MAX_LAYER_COUNT` layers."""
    items = styles if isinstance(styles, Sequence) and not isinstance(styles, str | bytes | bytearray) else [styles]
    if len(items) > MAX_LAYER_COUNT:
        raise SfumatoError(f"a blend has at most {MAX_LAYER_COUNT} styles, got {len(items)}")
    return [item if isinstance(item, Layer) else Layer(item) for item in items]


def compute_weight_maps(weights: Sequence[float], masks: Sequence[Image.Image | None], size: Size) -> Tensor:
    """Return each layer's weight at each pixel: [layers, 1, 1, height, width], summing to 1 over the layers.

    Masked layers divide the fraction that their masks cover, and unmasked layers divide the rest.
    """
    is_masked = torch.tensor([mask is not None for mask in masks])
    maps = torch.ones(len(masks), 1, 1, *(size[::-1] if is_masked.any() else (1, 1)))
    for weight_map, mask in zip(maps, masks, strict=True):
        if mask is not None:
            weight_map.copy_(torch.from_numpy(np.array(mask.resize(size, Image.Resampling.BILINEAR)))).div_(255)
    coverage = 1.0 if is_masked.all() else maps[is_masked].sum(0).clamp_(max=1)
    maps.add_(1e-6).mul_(torch.tensor([weight / max(weights) + 1e-12 for weight in weights]).view(-1, 1, 1, 1, 1))
    for group, fraction in ((is_masked, coverage), (~is_masked, 1 - coverage)):
        maps[group] *= fraction / maps[group].sum(0)
    return maps.expand(-1, 1, 1, size[1], size[0])


def compute_coverage(masks: Sequence[Image.Image | None], size: Size) -> Image.Image | None:
    """Return how far each pixel is painted at all, or None if an unmasked layer paints every pixel."""
    if None in masks:
        return None
    return functools.reduce(ImageChops.add, (mask.resize(size, Image.Resampling.BILINEAR) for mask in masks if mask))
