"""Functions that several format-1 tasks use."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.media.tensors import to_images
from sfumato.rng import PerSampleGenerator
from sfumato.storage.format1.finisher import LATENT_FACTOR

SAMPLE_COUNT = 6


def build_contact_sheet(rows: dict[str, Tensor]) -> Image.Image:
    return build_labelled_rows({name: to_images(images) for name, images in rows.items()}, 256)


def sample_crops(images: Tensor, size: int, rng: PerSampleGenerator) -> Tensor:
    """Return a random crop [size, size] of each of the square `images`, without resampling."""
    tops, lefts = (rng.randint(images.shape[2] - size + 1) for _ in range(2))
    return torch.stack([image[:, y : y + size, x : x + size] for image, y, x in zip(images, tops, lefts, strict=True)])


def compute_grid_loss(error: Tensor) -> Tensor:
    """Return the magnitude of the component of the RGB `error` that repeats in every latent cell."""
    periodic: Tensor = F.adaptive_avg_pool2d(F.pixel_unshuffle(error, LATENT_FACTOR), 2).unflatten(1, (3, -1))
    return (periodic - periodic.mean(2, keepdim=True)).abs().mean()
