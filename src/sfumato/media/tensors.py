"""Conversion between PIL images and tensors. Image tensors are [batch, 3, height, width] in [-1, 1]."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor


def from_uint8(pixels: Tensor) -> Tensor:
    """Return [batch, height, width, 3] uint8 `pixels` as an image tensor, channels last in memory."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def to_tensor(*images: Image.Image) -> Tensor:
    """Return RGB images of one size as a batch."""
    return from_uint8(torch.from_numpy(np.stack([np.asarray(image) for image in images])))


def to_uint8(images: Tensor) -> Tensor:
    return images.float().add(1).mul_(127.5).round_().clamp_(0, 255).byte()


def to_images(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(image.numpy()) for image in to_uint8(images).permute(0, 2, 3, 1).cpu()]


def downsample_images(images: Tensor, factor: int) -> Tensor:
    """Downsample by `factor` with an antialiased bicubic filter, close to the one that makes training crops."""
    return F.interpolate(images, scale_factor=1 / factor, mode="bicubic", antialias=True).clamp(-1, 1)
