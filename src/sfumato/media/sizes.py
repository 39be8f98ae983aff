"""Arithmetic on image sizes, which are (width, height)."""

import math

Size = tuple[int, int]


def scale_to_area(size: Size, sides: tuple[float, float], multiple: int) -> Size:
    """Return multiples of `multiple` with about the aspect ratio of `size`, and an area between `sides` squared."""
    side = min(max(math.sqrt(size[0] * size[1]), sides[0]), sides[1])
    scale, min_length = side / math.sqrt(size[0] * size[1]), max(32, multiple)
    max_length = side**2 / min_length  # limits the aspect ratio, which bounds the area
    width, height = (round(max(min_length, min(max_length, length * scale)) / multiple) * multiple for length in size)
    return width, height


def scale_to_longer_side(size: Size, longer: int) -> Size:
    width, height = (max(1, round(length * longer / max(size))) for length in size)
    return width, height
