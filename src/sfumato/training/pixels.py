"""Datasets of cached pixels, which a task crops and augments on the device."""

import msgspec
from PIL import Image
from torch import Tensor

from sfumato.data.columns import PIXEL_COLUMN
from sfumato.data.crops import CropConfig
from sfumato.data.datasets import Columns, Dataset
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.device import Runtime
from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.media.tensors import from_uint8, to_images
from sfumato.pipelines.stylizer import Stylizer
from sfumato.storage.style_model import StyleModel

CROP_MULTIPLE = 32
SAMPLE_COUNT = 4


def check_crop_sizes(paintings: CropConfig, photos: CropConfig | None = None) -> None:
    if paintings.crop_size % CROP_MULTIPLE:
        raise ValueError(f"paintings.crop_size must be a multiple of {CROP_MULTIPLE}, got {paintings.crop_size}")
    if photos and photos.crop_size != paintings.crop_size:
        raise ValueError("paintings.crop_size and photos.crop_size must be equal")


def build_pixel_spec(config: CropConfig, required: bool = True) -> DatasetSpec:
    """Cache crops of 1.5 times `config.crop_size`, which leaves room for a different crop in each epoch."""
    size, (low, high) = config.crop_size * 3 // 2, config.resolution_range or (0, 0)
    crops = msgspec.structs.replace(config, crop_size=size, resolution_range=(max(low, size), max(high, size)))
    return DatasetSpec(crops, [PIXEL_COLUMN], required=required)


def move_pixels(columns: Columns, runtime: Runtime) -> Tensor:
    """Copy the column `pixels` to the device as bytes, and return it as images in [-1, 1]."""
    return from_uint8(columns["pixels"].to(runtime.device))


def read_sample_images(dataset: Dataset, runtime: Runtime, start: int = 0) -> Tensor:
    return move_pixels(dataset.read_samples(range(start, start + SAMPLE_COUNT)), runtime)


def render_style_samples(model: StyleModel, datasets: Datasets, runtime: Runtime) -> Image.Image:
    """Return a contact sheet of `model` at its default settings, through the inference pipeline."""
    styles = to_images(read_sample_images(datasets["paintings"], runtime))
    contents = to_images(read_sample_images(datasets.get("photos", datasets["paintings"]), runtime, SAMPLE_COUNT))
    results = [*map(Stylizer(model, runtime), contents, styles)]
    return build_labelled_rows({"style": styles, "content": contents, "result": results}, styles[0].width)
