"""The options of text-to-image: their validation, the output size, and the initial image with its mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, TypedDict

import torch
from PIL import Image, ImageOps

from sfumato.config import Dpi, Seed, UnitFloat, validate_options
from sfumato.diffusion.samplers import check_eta
from sfumato.errors import SfumatoError
from sfumato.media.files import get_source_name
from sfumato.media.reading import ImageLike, read_image, read_mask
from sfumato.media.sizes import Size
from sfumato.pipelines.masks import Styles
from sfumato.rng import draw_seed
from sfumato.storage.paint_model import LatentStage, PaintModel, Sampling

MIN_SIZE, MAX_SIZE = 256, 2048
DEFAULT_STRENGTH, DEFAULT_MASKED_STRENGTH = 0.6, 1.0


class Options(TypedDict, total=False):
    """The keyword arguments of a call, as in docs/paint.md. One that is omitted or None takes its default."""

    seed: int | None
    generator: torch.Generator | None  # the seed is drawn from it
    size: Sequence[int] | int | str | None  # (width, height), "WxH", or the longer side
    aspect: float | str | None  # width / height, or "W:H"
    dpi: float | None  # the print resolution that the file stores
    negative_prompt: str | None
    image: ImageLike | None
    strength: float | None  # from 0 (`image` unchanged) to 1 (`image` ignored)
    mask: ImageLike | None  # the region of `image` to repaint: white or, if it has transparency, opaque
    style: Styles | None
    quality: str | None
    guidance: float | None
    steps: int | None
    sampler: str | None
    eta: float | None


class _ScalarOptions(Sampling, frozen=True):
    seed: Seed = 0
    quality: Literal["fast", "best"] = "fast"
    dpi: Dpi | None = None
    negative_prompt: str = ""
    strength: UnitFloat = 1.0


@dataclass(frozen=True)
class PaintRequest:
    """`Options` after validation, with defaults filled in and files read."""

    model: PaintModel  # its defaults are the sampling settings of this request
    seed: int
    quality: str
    size: Size
    dpi: float | None
    negative_prompt: str
    image: Image.Image | None  # at `size`
    strength: float
    mask: Image.Image | None
    style: Styles | None
    file_names: dict[str, str]  # of `image` and `mask`

    @property
    def aspect(self) -> float:
        """The aspect ratio nearest to that of `size` that the model can paint."""
        limit = self.model.first.max_aspect if isinstance(self.model.first, LatentStage) else 1.0
        return min(max(self.size[0] / self.size[1], 1 / limit), limit)

    @property
    def needs_repaint(self) -> bool:
        """Whether there is a style, or `size` exceeds the model's own, whose shorter side is its resolution."""
        own_size = _scale_to_shorter_side(self.aspect, self.model.resolution)
        return self.style is not None or self.size[0] > own_size[0] or self.size[1] > own_size[1]


def resolve_options(model: PaintModel, options: Options) -> PaintRequest:
    """Validate `options` against `model`. Raises `SfumatoError` for a bad value or combination."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise SfumatoError(f"unknown option {min(unknown)!r}: use {', '.join(Options.__annotations__)}")
    scalars = {name: value for name, value in options.items() if name in _ScalarOptions.__struct_fields__}
    given = validate_options(
        scalars | {"seed": draw_seed(options.get("generator"), options.get("seed"))}, _ScalarOptions
    )
    seed, quality, strength = given.pop("seed", 0), given.pop("quality", "fast"), given.pop("strength", None)
    negative_prompt, dpi = given.pop("negative_prompt", "").strip(), given.pop("dpi", None)

    def get_changes(defaults: Sampling) -> dict[str, object]:
        check_eta(given.get("eta"), given.get("sampler", defaults.sampler))
        return {"steps": min(1000, defaults.steps * (2 if quality == "best" else 1)), **given}

    model = model.with_settings(get_changes)
    if negative_prompt and (guidance := model.stages[0].config.defaults.guidance) <= 1:
        raise SfumatoError(f"negative_prompt requires guidance above 1, got {guidance:g}")
    size = resolve_size(options.get("size"), options.get("aspect"), model.resolution)
    image, mask = _read_image_and_mask(model, options, size)
    if strength is None:
        strength = DEFAULT_STRENGTH if mask is None else DEFAULT_MASKED_STRENGTH
    size = image.size if image else size or (model.resolution, model.resolution)
    names = {key: get_source_name(x) for key, x in options.items() if key in ("image", "mask") and x is not None}
    style = options.get("style")
    return PaintRequest(model, seed, quality, size, dpi, negative_prompt, image, strength, mask, style, names)


def resolve_size(size: Sequence[int] | int | str | None, aspect: float | str | None, resolution: int) -> Size | None:
    """Return the output size, or None if neither is given. `aspect` alone gives a shorter side of `resolution`."""
    ratio = 1.0 if aspect is None else _parse_aspect(aspect)
    if size is None:
        return None if aspect is None else _scale_to_shorter_side(ratio, resolution)
    sides: Sequence[object] = size if isinstance(size, Sequence) else [size]
    if isinstance(size, str):
        sides = [int(part) if part.strip().isdecimal() and len(part) < 9 else part for part in size.lower().split("x")]
    lengths = [int(side) for side in sides if isinstance(side, Integral)]
    if not 1 <= len(lengths) == len(sides) <= 2:
        raise SfumatoError(f"size must be a width and a height such as 768x512, or the longer side, got {size!r}")
    if len(lengths) == 2 and aspect is not None:
        raise SfumatoError(f"size {size!r} sets the aspect ratio: omit aspect, or give size as the longer side")
    width, height = round(lengths[0] * min(1, ratio)), round(lengths[-1] / max(1, ratio))
    if min(width, height) < MIN_SIZE or max(width, height) > MAX_SIZE:
        raise SfumatoError(f"each side of size must be from {MIN_SIZE} to {MAX_SIZE} px, got {width}x{height}")
    return width, height


def _parse_aspect(aspect: float | str) -> float:
    try:
        numerator, denominator = map(float, aspect.split(":")) if ":" in str(aspect) else (float(aspect), 1)  # type: ignore[union-attr]
        ratio = numerator / denominator if denominator > 0 else math.nan
    except (TypeError, ValueError):
        ratio = math.nan
    if not MIN_SIZE / MAX_SIZE <= ratio <= MAX_SIZE / MIN_SIZE:
        raise SfumatoError(f"aspect must be from 1:8 to 8:1, such as 16:9 or 1.5, got {aspect!r}")
    return ratio


def _scale_to_shorter_side(aspect: float, length: int) -> Size:
    return round(length * max(1, aspect)), round(length / min(1, aspect))


def _read_image_and_mask(
    model: PaintModel, options: Options, size: Size | None
) -> tuple[Image.Image | None, Image.Image | None]:
    """Return the initial image at the output size, and its mask."""
    source, mask_source = options.get("image"), options.get("mask")
    if source is None:
        if mask_source is not None or options.get("strength") is not None:
            raise SfumatoError(f"{'strength' if mask_source is None else 'mask'} requires an image to start from")
        return None, None
    if not isinstance(model.first, LatentStage):
        raise SfumatoError("image requires a latent model such as paint; a cascade cannot start from an image")
    image = read_image(source)
    if mask_source is None:
        scale = min(max(1, model.resolution / min(image.size)), MAX_SIZE / max(image.size))
        width, height = (max(model.resolution, round(scale * side)) for side in image.size)
        return ImageOps.fit(image, size or (width, height), Image.Resampling.LANCZOS), None
    mask, dimensions = read_mask(mask_source), f"{image.width}x{image.height}"
    if mask.size != image.size:
        raise SfumatoError(f"mask must have the size of image, {dimensions}, got {mask.width}x{mask.height}")
    if size not in (None, image.size):
        raise SfumatoError(f"with a mask the output has the size of image, {dimensions}: omit size and aspect")
    if not mask.getbbox():
        raise SfumatoError("mask selects nothing: make the region to repaint white")
    return image, mask
