"""Reads images and masks from paths, bytes, file objects, PIL images, arrays and tensors."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from PIL import Image

from sfumato.errors import SfumatoError
from sfumato.media.image_file import MAX_PIXELS as MAX_PIXELS
from sfumato.media.image_file import PillowFile, TiffFile, open_image_file
from sfumato.media.samples import convert_array

if TYPE_CHECKING:
    from torch import Tensor

ImageLike: TypeAlias = Union[str, os.PathLike[str], bytes, IO[bytes], Image.Image, np.ndarray, "Tensor"]

MIN_OPAQUE_ALPHA = 224  # in a mask, alpha from here up is an artefact of an editor
MAX_STRAY_FRACTION = 0.05  # of a greyscale mask's pixels, which may be transparent without making alpha the mask

log = logging.getLogger(__name__)


def read_image(source: ImageLike) -> Image.Image:
    """Return a new upright 8-bit sRGB image in mode RGB or RGBA, whose `info` holds only the DPI, if there is one.

    Args:
        source: a path, encoded bytes, a binary file object, a PIL image, a NumPy array ([H, W] or [H, W, C]) or a
            tensor ([H, W] or [C, H, W]). Samples are uint8, uint16, bool, or floats in [0, 1].

    Raises:
        SfumatoError: `source` is missing, damaged, of another type, or larger than `MAX_PIXELS`.
    """
    with open_image(source) as file:
        first_index, *other_indices = file.frame_indices
        if other_indices:
            name = _describe_source(source)
            log.warning("Only the first of the %d frames of %s is used here", 1 + len(other_indices), name)
        return file.read_frame(first_index)


def read_opaque_image(source: ImageLike) -> Image.Image:
    """Return `read_image(source)` as RGB, composited over white."""
    image = read_image(source)
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_mask(source: ImageLike) -> Image.Image:
    """Return a mask in mode L: the alpha of a layer with real transparency, and otherwise the luminance."""
    image = read_image(source)
    luminance = image.convert("L")
    if image.mode == "RGB" or (alpha := np.asarray(image.getchannel("A"))).min() >= MIN_OPAQUE_ALPHA:
        return luminance
    is_opaque = alpha > alpha.max() * (MIN_OPAQUE_ALPHA / 256)
    if is_opaque.mean() > 1 - MAX_STRAY_FRACTION:
        colors = np.asarray(image)[is_opaque][:, :3]
        if np.ptp(colors) > 127 and np.ptp(colors, axis=1).mean() < 8:  # black and white
            return Image.fromarray(np.asarray(luminance) * (alpha > 0))
    return image.getchannel("A")


def has_transparency(image: Image.Image) -> bool:
    """Return whether any pixel is not opaque. Many editors save an alpha channel that is 255 everywhere."""
    return image.mode == "RGBA" and image.getchannel("A").getextrema()[0] != 255


@contextmanager
def open_image(source: ImageLike) -> Iterator[PillowFile | TiffFile]:
    """Yield `source` with its header checked. A decoding error in the block becomes a `SfumatoError` that names it."""
    name = _describe_source(source)
    try:
        with ExitStack() as stack:
            file = _open_source(source, name, stack)
            if file.size[0] * file.size[1] > MAX_PIXELS:
                raise Image.DecompressionBombError
            if 0 in file.size:
                raise SfumatoError(f"{name} has no pixels")
            yield file
    except (SfumatoError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise SfumatoError(f"{name}: no such file") from error
    except Image.DecompressionBombError as error:
        raise SfumatoError(f"{name} is larger than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # decoders raise many types for damaged data
        raise SfumatoError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _open_source(source: Any, name: str, stack: ExitStack) -> PillowFile | TiffFile:
    if isinstance(source, Image.Image):
        return PillowFile(source)
    if isinstance(source, np.ndarray) or (hasattr(source, "detach") and hasattr(source, "ndim")):
        return PillowFile(convert_array(source))
    if isinstance(source, str | os.PathLike):
        return open_image_file(stack.enter_context(Path(source).open("rb")), name)
    if isinstance(source, io.TextIOBase):
        raise SfumatoError(f"{name} is open in text mode: open it with 'rb'")
    if hasattr(source, "read"):
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)  # as Pillow does, so that a buffer can be read after it was written, and read twice
        source = source.read()
    if isinstance(source, bytes | bytearray | memoryview):
        return open_image_file(io.BytesIO(source), name)
    kinds = "a path, bytes, a binary file object, a PIL image, a NumPy array or a tensor"
    raise SfumatoError(f"an image must be {kinds}, got {type(source).__name__}")


def _describe_source(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "filename", "") or getattr(source, "name", "") or "the image")
