"""Open image files. Each frame decodes to upright 8-bit sRGB, with its alpha and DPI."""

import io
import logging
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from sfumato.errors import SfumatoError
from sfumato.media.color import apply_icc_profile, convert_to_srgb, get_tagged_color_space
from sfumato.media.formats import MULTI_FRAME_FORMATS, require_heif
from sfumato.media.repair import generate_repairs
from sfumato.media.samples import decode_tiff_page, estimate_white_level, is_deep_tiff_page, quantize_samples
from sfumato.media.sizes import Size

MAX_PIXELS = 250_000_000
PILLOW_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "AVIF"]
Tag = ExifTags.Base
_TRANSPOSES = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF orientation
_TRANSPOSING = (5, 6, 7, 8)  # the orientations that exchange width and height

# These settings are process-wide, because images are read on threads. Pillow refuses twice its MAX_IMAGE_PIXELS.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|JpegImagePlugin)")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class PillowFile:
    """An image that Pillow decodes. `file` is its encoded data, or None for an image that the caller opened."""

    def __init__(self, image: Image.Image, file: IO[bytes] | None = None) -> None:
        self.image, self.file, self.format = image, file, image.format
        self.size: Size = image.size  # before the orientation is applied

    @property
    def frame_indices(self) -> list[int]:
        """Excludes the depth maps and previews of JPEG and HEIF, and the fallback image of an APNG."""
        if self.file is None or self.format not in MULTI_FRAME_FORMATS:
            return [self.image.tell()]
        return list(range(bool(self.image.info.get("default_image")), getattr(self.image, "n_frames", 1))) or [0]

    def read_upright_size(self) -> Size:
        return self.size[::-1] if _read_exif(self.image).get(Tag.Orientation) in _TRANSPOSING else self.size

    def read_comment(self) -> Any:
        if self.format in ("PNG", "GIF"):  # a PNG would be decoded in the search for EXIF
            return self.image.info.get("sfumato" if self.format == "PNG" else "comment")
        return _read_exif(self.image).get(Tag.ImageDescription)

    def read_frame(self, index: int) -> Image.Image:
        try:
            self.image.seek(index)
            self.image.load()
        except (OSError, ValueError, SyntaxError):
            if self.file is None or not (repaired := _open_repaired(self.file, index)):
                raise
            self.image = repaired
        image, info, samples = self.image, dict(self.image.info), None
        if self.file and self.format in ("PNG", "AVIF"):  # Pillow drops their CICP tags, and rounds to 8 bits
            self.file.seek(0)
            header = self.file.read(2**16).partition(b"IDAT" if self.format == "PNG" else b"mdat")[0]
            if tag := re.search(rb"(?:\0\0\0\x04cICP|colrnclx\0)(.)\0?(.)", header, re.DOTALL):
                info["nclx_profile"] = {"color_primaries": ord(tag[1]), "transfer_characteristics": ord(tag[2])}
            if get_tagged_color_space(info) and header[24:26] in (b"\x10\x02", b"\x10\x06") and not index:
                from imagecodecs import png_decode

                self.file.seek(0)
                samples = png_decode(self.file.read())[..., :3]
        color, alpha = _split_alpha(image)
        if space := get_tagged_color_space(info):
            color = convert_to_srgb(np.asarray(color.convert("RGB")) if samples is None else samples, space)
        else:
            color = apply_icc_profile(color, info.get("icc_profile"))
        return _assemble_frame(color, alpha, _read_exif(image), info.get("dpi"))


class TiffFile:
    """A TIFF file. tifffile lists the pages and decodes the deep ones, and Pillow decodes the rest."""

    format = "TIFF"

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        self.file = file
        self.pages: list[Any] = list(tifffile.TiffFile(file, name="image.tif").pages)
        # Bits 0 and 2 of the subfile type mark thumbnails and masks.
        self.frame_indices = [index for index, page in enumerate(self.pages) if not page.subfiletype & 5] or [0]
        sizes = [(self.pages[index].imagewidth, self.pages[index].imagelength) for index in self.frame_indices]
        self.size: Size = max(sizes, key=lambda size: size[0] * size[1])

    def read_upright_size(self) -> Size:
        return self.size[::-1] if self.pages[0].tags.valueof(Tag.Orientation) in _TRANSPOSING else self.size

    def read_comment(self) -> Any:
        return self.pages[0].description

    def read_frame(self, index: int) -> Image.Image:
        page = self.pages[index]
        tags = {code: page.tags.valueof(code) for code in (Tag.Orientation, Tag.ResolutionUnit) if code in page.tags}
        with suppress(Exception):
            tags |= dict(zip((Tag.XResolution, Tag.YResolution), page.resolution, strict=True))
        if is_deep_tiff_page(page):
            color, alpha = decode_tiff_page(page)
            return _assemble_frame(apply_icc_profile(color, page.iccprofile), alpha, tags)
        frame = PillowFile(Image.open(self.file, formats=["TIFF"])).read_frame(index)  # Pillow applies the orientation
        frame.info = _get_upright_dpi(tags)
        return frame


def open_image_file(file: IO[bytes], name: str) -> PillowFile | TiffFile:
    """Parse the header of a seekable `file`. Errors name it `name`."""
    signature = file.read(12)
    file.seek(0)
    if signature[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return TiffFile(file)
    try:
        return PillowFile(Image.open(file, formats=PILLOW_FORMATS), file)
    except (OSError, ValueError, TypeError, LookupError) as error:
        if re.match(rb"....ftyp(he|m[is]f1)", signature, re.DOTALL):
            require_heif(name)
            return PillowFile(Image.open(file, formats=["HEIF"]), file)
        if signature.startswith((b"\x89PNG", b"\xff\xd8")) and (repaired := _open_repaired(file, None)):
            return PillowFile(repaired, file)
        formats = "JPEG, PNG, WebP, TIFF, AVIF, HEIC, GIF, BMP"
        raise SfumatoError(f"{name} is not an image, or is damaged ({formats})") from error


def _open_repaired(file: IO[bytes], frame_index: int | None) -> Image.Image | None:
    """Return the first repair of `file` that opens and, unless `frame_index` is None, decodes that frame."""
    file.seek(0)
    for data in generate_repairs(file.read()):
        with suppress(OSError, ValueError, TypeError, LookupError, SyntaxError):
            image = Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
            if frame_index is not None:
                image.seek(frame_index)
                image.load()
            return image
    return None


def _read_exif(image: Image.Image) -> dict[int, Any]:
    """Return those of the tags that we use that are readable."""
    tags: dict[int, Any] = {}
    for code in (Tag.Orientation, Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit, Tag.ImageDescription):
        with suppress(Exception):  # Pillow raises many types for malformed EXIF
            tags[code] = image.getexif()[code]
    return tags


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Return the colour (L, RGB or CMYK) and the alpha of an image in any mode."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        samples, key = np.asarray(image), image.info.get("transparency")
        grey = Image.fromarray(quantize_samples(samples, estimate_white_level(samples)))
        return grey, None if key is None else Image.fromarray(samples != key).convert("L")
    mode, alpha = {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L", "La": "L"}.get(image.mode, "RGB"), None
    if image.has_transparency_data:
        image = image.convert(f"{mode}A")
        alpha = image.getchannel("A")
    return image if image.mode == mode else image.convert(mode), alpha


def _assemble_frame(
    color: Image.Image, alpha: Image.Image | None, tags: Mapping[Any, Any], dpi: Any = None
) -> Image.Image:
    if alpha is not None:
        color.putalpha(alpha)
    if transpose := [method for code, method in _TRANSPOSES.items() if code == tags.get(Tag.Orientation)]:
        color = color.transpose(*transpose)
    color.info = _get_upright_dpi(tags, dpi)
    return color


def _get_upright_dpi(tags: Mapping[Any, Any], dpi: Any = None) -> dict[Any, Any]:
    """Return an `info` with `dpi`, or else the resolution in `tags`. It is empty if the value is not plausible."""
    with suppress(TypeError, ValueError, LookupError, ZeroDivisionError):
        scale = 1.0 if dpi else {2: 1.0, 3: 2.54}[tags.get(Tag.ResolutionUnit, 2)]
        x, y = (float(value) * scale for value in dpi or (tags[Tag.XResolution], tags[Tag.YResolution]))
        if 1 < x < 65536 and 1 < y < 65536:
            return {"dpi": (y, x) if tags.get(Tag.Orientation) in _TRANSPOSING else (x, y)}
    return {}
