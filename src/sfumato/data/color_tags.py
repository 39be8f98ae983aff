"""Colour tags for captions, computed from pixels."""

import itertools

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sfumato.media.tensors import to_images

THUMBNAIL_SIZE = 48
CENTER_SIGMA = 0.25  # of the Gaussian that weights pixels, as a fraction of the side: subjects are usually central

# For each name: the ranges of hue in degrees, saturation and value, and the weighted fraction of pixels that it needs.
# The warm colours need more saturation, because skin, wood and varnish have their hues.
COLOR_RANGES = {
    "red": ((340, 371), (0.55, 1.0), (0.42, 1.0), 0.05),
    "orange": ((16, 36), (0.65, 1.0), (0.7, 1.0), 0.12),
    "yellow": ((43, 64), (0.52, 1.0), (0.68, 1.0), 0.08),
    "green": ((72, 170), (0.25, 1.0), (0.25, 1.0), 0.13),
    "blue": ((190, 248), (0.3, 1.0), (0.25, 1.0), 0.1),
    "purple": ((252, 320), (0.18, 1.0), (0.25, 1.0), 0.05),
    "pink": ((320, 372), (0.17, 0.55), (0.65, 1.0), 0.07),
    "white": ((0, 360), (0.0, 0.14), (0.8, 1.0), 0.27),
}
TONE_NAMES = ("monochrome", "colourful", "dark", "pale", "golden")
FLAG_COUNT = len(COLOR_RANGES) + len(TONE_NAMES)


def detect_colors(images: Tensor) -> Tensor:
    """Return flags [batch, `FLAG_COUNT`], colours and then tones, for `images` [batch, 3, height, width] in [-1, 1]."""
    size = THUMBNAIL_SIZE, THUMBNAIL_SIZE
    thumbnails = [np.asarray(image.resize(size, Image.Resampling.BOX).convert("HSV")) for image in to_images(images)]
    hue, saturation, value = (torch.from_numpy(np.stack(thumbnails)) / 255).unbind(3)
    profile = torch.linspace(-0.5, 0.5, THUMBNAIL_SIZE).square().div(-2 * CENTER_SIGMA**2).softmax(0)
    tests = []
    for (min_hue, max_hue), saturations, values, min_fraction in COLOR_RANGES.values():
        matches = (360 * hue - min_hue) % 360 <= max_hue - min_hue
        matches &= (saturation.clamp(*saturations) == saturation) & (value.clamp(*values) == value)
        tests.append((matches.float() @ profile @ profile >= min_fraction).to(images.device))
    chroma, (_, green, blue) = images - images.mean(1, keepdim=True), images.mean((2, 3)).T
    is_monochrome, brightness = chroma.abs().mean((1, 2, 3)) < 0.015, images.mean((1, 2, 3))
    tests += [is_monochrome, chroma.std((2, 3)).mean(1) > 0.125, brightness < -0.58, brightness > 0.45]
    return torch.stack([*tests, green - blue > 0.36], 1)


def format_color_tags(flags: list[float]) -> dict[str, str]:
    """Return the columns `color_tags` and `tone_tags` for a row of `detect_colors`."""
    return {
        "color_tags": ";".join(itertools.compress(COLOR_RANGES, flags)),
        "tone_tags": ";".join(itertools.compress(TONE_NAMES, flags[len(COLOR_RANGES) :])),
    }
