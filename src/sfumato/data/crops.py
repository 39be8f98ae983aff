"""Square crops of image files at random scales: what an image contributes to a dataset."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sfumato.config import Config, NonNegativeFloat, NonNegativeInt, PositiveInt, UnitFloat
from sfumato.data.augmentation import adjust_color
from sfumato.errors import SfumatoError
from sfumato.media.reading import open_image, read_opaque_image
from sfumato.media.tensors import to_images, to_tensor

MIN_SIDE = 32

log = logging.getLogger(__name__)


class CropConfig(Config, frozen=True):
    crop_size: PositiveInt  # in pixels
    # Of the shorter side, to which the image is resized first. None resizes the whole image to the square.
    resolution_range: tuple[PositiveInt, PositiveInt] | None = None
    max_upscale: NonNegativeFloat = 1e6  # limits that resizing, unless resolution_range[0] requires more
    color_jitter_probability: UnitFloat = 0.0  # of a change of hue and saturation
    crop_count: PositiveInt = 1  # cached crops per image
    extra_crop_count: NonNegativeInt = 0  # additional crops of an image with the area of nine crops
    max_top_fraction: UnitFloat = 1.0  # of the vertical offsets; a low value keeps the heads in tall images

    def __post_init__(self) -> None:
        if self.resolution_range and not self.crop_size <= self.resolution_range[0] <= self.resolution_range[1]:
            raise ValueError(
                f"resolution_range must be ascending and start at crop_size ({self.crop_size}) or above, "
                f"got {list(self.resolution_range)}"
            )


def read_training_image(path: Path) -> Image.Image:
    """Read `path` as RGB. Raises `SfumatoError` if it is unreadable or has a side under `MIN_SIDE`."""
    image = read_opaque_image(path)
    if min(image.size) < MIN_SIDE:
        raise SfumatoError(f"{path} is too small to train on ({image.width} x {image.height})")
    return image


def find_image_error(path: Path) -> str | None:
    """Return the error message of `read_training_image`, or None if it succeeds."""
    try:
        read_training_image(path)
    except SfumatoError as error:
        return str(error)
    return None


def read_size_columns(path: Path) -> dict[str, str]:
    """Return the upright size from the header of `path` as metadata columns, or nothing if it is unreadable."""
    with suppress(SfumatoError), open_image(path) as image:
        width, height = image.read_upright_size()
        return {"source_width": str(width), "source_height": str(height)}
    return {}


def report_skipped_images(errors: Sequence[str]) -> None:
    for error in errors:
        log.warning("Skipped: %s", error)
    if len(errors) > 1:
        log.warning("%s images were skipped in total", f"{len(errors):,}")


def get_crop_count(image: Image.Image, config: CropConfig) -> int:
    return config.crop_count + config.extra_crop_count * (image.width * image.height >= 9 * config.crop_size**2)


def sample_crop(image: Image.Image, config: CropConfig, rng: np.random.Generator) -> np.ndarray:
    """Return a random crop as bytes [crop_size, crop_size, 3], flipped horizontally with probability 0.5."""
    if not config.resolution_range:
        return np.asarray(image.resize((config.crop_size,) * 2, Image.Resampling.LANCZOS))
    shorter_side, (low, high) = min(image.size), config.resolution_range
    high = max(low, min(high, round(shorter_side * config.max_upscale)))
    side = min(shorter_side, config.crop_size * shorter_side / math.exp(rng.uniform(math.log(low), math.log(high))))
    left = math.floor(rng.uniform(0, image.width - side))
    top = math.floor(rng.uniform(0, image.height - side) * config.max_top_fraction)
    crop = image.resize((config.crop_size,) * 2, Image.Resampling.LANCZOS, (left, top, left + side, top + side))
    if rng.random() < 0.5:
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if rng.random() < config.color_jitter_probability:
        jitter = torch.tensor([[rng.uniform(0, 2 * math.pi), rng.uniform(-0.2, 0.9), 0, 0]])
        (crop,) = to_images(adjust_color(to_tensor(crop), jitter))
    return np.asarray(crop)
