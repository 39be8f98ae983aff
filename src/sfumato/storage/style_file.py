"""Styles: a painting with its cached features, the `.style` file, and the built-in styles."""

import difflib
import functools
import io
import math
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sfumato.config import check_format_version
from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import write_bytes
from sfumato.media.reading import ImageLike, read_opaque_image
from sfumato.media.sizes import scale_to_area, scale_to_longer_side
from sfumato.media.tensors import to_tensor
from sfumato.ops.color_transfer import Palette, compute_palette
from sfumato.storage.catalog import BUILT_IN, SUFFIX, read_credits

FORMAT = "1"
MAX_SOURCE_SIDE = 1536
PALETTE_RESOLUTION = 512

CropBox = tuple[float, float, float, float]  # left, top, right, bottom, as fractions of the painting


@dataclass(eq=False)
class Style:
    """A painting, for any number of calls. `Stylizer.encode_style` returns one.

    Attributes:
        source: the painting. A built-in style has none.
        tensors: stored features. `vgg.N` is the VGG vector at resolution N. A built-in style also has `latents`,
            `mean` and `covariance`, and the `grain` and `swatch` that models of format 1 read.
        prompt: the text and seed, if the painting was generated from them.
        cache: what each network has computed from this style.
    """

    name: str
    source: Image.Image | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict, repr=False)
    prompt: dict[str, object] = field(default_factory=dict)
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_image(cls, image: ImageLike, name: str) -> "Style":
        source = read_opaque_image(image)
        if max(source.size) > MAX_SOURCE_SIDE:
            source = source.resize(scale_to_longer_side(source.size, MAX_SOURCE_SIDE), Image.Resampling.LANCZOS)
        return cls(name, source)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Style":
        path = Path(path)
        try:
            with safe_open(path, "pt") as file:
                version, names = (file.metadata() or {}).get("sfumato_style"), file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
            check_format_version(version or 1, int(FORMAT), path, "style")
            if not tensors.keys() >= {"mean", "covariance"}:
                return cls(path.name, decode_image(tensors.pop("source")), tensors)
        except (SafetensorError, KeyError, OSError) as error:
            raise SfumatoError(f"{path} is not a saved style, or is damaged ({error})") from error
        return cls(path.stem, None, tensors)

    @classmethod
    def built_in(cls, name: str) -> "Style":
        return cls.load(BUILT_IN / f"{name}{SUFFIX}")

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a `.style` file. It holds the painting, so it works with every model."""
        if Path(path).suffix.lower() != SUFFIX:
            raise SfumatoError(f"{path}: a saved style's name must end in {SUFFIX}")
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        if self.source:
            self.source.save(png := io.BytesIO(), "PNG")
            tensors["source"] = torch.frombuffer(bytearray(png.getvalue()), dtype=torch.uint8)
        write_bytes(Path(path), save(tensors, {"sfumato_style": FORMAT}), overwrite)

    @functools.cached_property
    def palette(self) -> Palette:
        if not self.source:
            return Palette(self.tensors["mean"], self.tensors["covariance"])
        return Palette(*(batch[0] for batch in compute_palette(resize_to_tensor(self.source, PALETTE_RESOLUTION))))

    def crop(self, box: CropBox) -> "Style":
        """Return the style of a part of the painting. A built-in style's latents are cropped, to even sides."""
        if ("crop", box) not in self.cache:
            if self.source:
                style = Style(self.name, self.source.crop(_scale_box(box, self.source.size, 1)), prompt=self.prompt)
            elif (latents := self.tensors.get("latents")) is not None:
                left, top, right, bottom = _scale_box(box, (latents.shape[2], latents.shape[1]), 2)
                style = Style(
                    self.name, None, {"latents": latents[:, top:bottom, left:right], **self.palette._asdict()}
                )
            else:
                raise SfumatoError(f"the style {self.name} holds no painting to crop: give the painting's image")
            self.cache["crop", box] = style
        cropped: Style = self.cache["crop", box]
        return cropped


StyleLike = Style | ImageLike


def open_style(source: StyleLike) -> Style:
    """Open an image, a saved style or a built-in name. A file takes precedence over a name."""
    if isinstance(source, Style):
        return source
    if not isinstance(source, str | os.PathLike):
        return Style.from_image(source, "image")
    path = Path(source)
    if path.is_file():
        return Style.load(path) if path.suffix.lower() == SUFFIX else Style.from_image(path, path.name)
    name, names = os.fspath(source).lower(), list(read_credits())
    if name in names:
        return Style.built_in(name)
    matches = difflib.get_close_matches(name, names, 1)
    hint = f"did you mean {matches[0]}?" if matches else "see `sfumato styles list`"
    raise SfumatoError(f"the style {os.fspath(source)!r} is neither a file nor built in: {hint}")


def resize_to_tensor(image: Image.Image, resolution: float, multiple: int = 1) -> Tensor:
    """Return `image` as [1, 3, height, width], with its aspect ratio and an area of `resolution` squared."""
    size = scale_to_area(image.size, (resolution, resolution), multiple)
    return to_tensor(image.resize(size, Image.Resampling.BICUBIC))


def decode_image(data: Tensor) -> Image.Image:
    return Image.open(io.BytesIO(data.numpy().tobytes())).convert("RGB")


def _scale_box(box: CropBox, size: tuple[int, int], multiple: int) -> tuple[int, int, int, int]:
    """Return `box` in positions of `size`, rounded outwards to `multiple`."""
    left, top, right, bottom = (edge * side / multiple for edge, side in zip(box, size * 2, strict=True))
    return multiple * int(left), multiple * int(top), multiple * math.ceil(right), multiple * math.ceil(bottom)
