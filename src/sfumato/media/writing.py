"""Writes images atomically, with alpha, DPI, an sRGB profile and their settings, and no other metadata."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin

from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import atomic_write, check_writable_path
from sfumato.media.color import get_srgb_profile
from sfumato.media.formats import IMAGE_FORMATS, IMAGE_OUTPUTS, check_output_size, is_video, require_heif, require_video
from sfumato.media.image_file import Tag
from sfumato.media.reading import ImageLike, has_transparency, open_image, read_image

METADATA_KEY = "sfumato"  # the key of the settings, as JSON, in an image's `info` and in a PNG's text
OUTPUT_TYPES = ("pil", "np", "pt", "bytes")


def check_output_path(path: Path, overwrite: bool) -> str:
    """Return Pillow's name for the format of `path`, or refuse a path that `write_image` would refuse."""
    image_format = _get_format(path.suffix, path)
    check_writable_path(path, overwrite)
    return image_format


def write_image(
    image: ImageLike, path: str | os.PathLike[str] | IO[bytes], overwrite: bool = False, format: str | None = None
) -> None:
    """Write `image` as 8-bit sRGB, with the DPI and the settings in its `info`.

    Args:
        image: anything that `read_image` accepts.
        path: a path, which is written atomically, or a binary file object.
        overwrite: replace an existing file.
        format: such as "png" or "jpeg". The default is the suffix of a path, and PNG for a file object.

    Raises:
        SfumatoError: the file exists, the format cannot hold the size or the transparency, or the write fails.
    """
    frame = read_image(image)
    frame.info[METADATA_KEY] = image.info.get(METADATA_KEY) if isinstance(image, Image.Image) else None
    if isinstance(path, str | os.PathLike):
        write_frames([frame], Path(path), overwrite, format)
        return
    name, buffer = Path(f"image.{(format or 'png').lstrip('.')}"), io.BytesIO()
    _encode_frames([frame], buffer, _get_format(name.suffix, name), name)
    try:
        remaining = memoryview(buffer.getvalue())
        while remaining:  # an unbuffered file may take only a part
            remaining = remaining[path.write(remaining) or len(remaining) :]
        path.flush()
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SfumatoError(
            f"cannot write to the {type(path).__name__}, which must be a binary file: {error}"
        ) from error


def write_frames(
    frames: Sequence[Image.Image], path: Path, overwrite: bool, format: str | None = None, **options: Any
) -> None:
    """Write RGB or RGBA `frames` to one file, with the `info` of the first. `options` go to Pillow's `save`."""
    image_format = _get_format(f".{format.lstrip('.')}" if format else path.suffix, path)
    with atomic_write(path, overwrite) as file:
        _encode_frames(frames, file, image_format, path, **options)


def check_output_type(output_type: str) -> None:
    if output_type not in OUTPUT_TYPES:
        raise SfumatoError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}, got {output_type!r}")


def convert_output(image: Image.Image, output_type: str) -> Any:
    """Return `image` as "pil", "np" (float32 [H, W, C] in [0, 1]), "pt" ([C, H, W]) or "bytes" (a PNG file)."""
    check_output_type(output_type)
    if output_type == "pil":
        return image
    if output_type == "bytes":
        write_image(image, buffer := io.BytesIO())
        return buffer.getvalue()
    array = np.asarray(image, np.float32) / 255
    if output_type == "np":
        return array
    import torch

    return torch.from_numpy(array).permute(2, 0, 1).contiguous()


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the settings that Sfumato stored in an image or a video. Any other `path` gives an empty dict."""
    path = Path(path)
    try:
        metadata = json.loads(_read_comment(path)) if path.is_file() else {}
    except (SfumatoError, OSError, ValueError, TypeError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _read_comment(path: Path) -> Any:
    if is_video(path):
        require_video()
        from sfumato.media.video import read_comment

        return read_comment(path)
    with open_image(path) as file:
        return file.read_comment()


def _get_format(suffix: str, path: Path) -> str:
    if not (image_format := IMAGE_OUTPUTS.get(suffix.lower())):
        supported = ", ".join(entry.suffixes[0] for entry in IMAGE_FORMATS.values())
        raise SfumatoError(f"{path}: cannot write {suffix or 'a file without a suffix'}; use {supported}")
    if image_format == "HEIF":
        require_heif(path)
    return image_format


def _encode_frames(
    frames: Sequence[Image.Image], file: IO[bytes], image_format: str, path: Path, **options: Any
) -> None:
    first, suffixes = frames[0], IMAGE_FORMATS[image_format].suffixes
    check_output_size(path if path.suffix.lower() in suffixes else path.with_suffix(suffixes[0]), first.size)
    if image_format == "JPEG" and first.mode == "RGBA":
        if has_transparency(first):
            raise SfumatoError(f"{path}: JPEG cannot hold this image's transparency; use .png")
        first = first.convert("RGB")
    options |= IMAGE_FORMATS[image_format].save_options | {"icc_profile": get_srgb_profile()}
    exif = Image.Exif()
    if dpi := first.info.get("dpi"):
        exif.update({Tag.XResolution: dpi[0], Tag.YResolution: dpi[1], Tag.ResolutionUnit: 2})
        options["dpi"] = dpi
    if metadata := first.info.pop(METADATA_KEY, None):
        exif.update({Tag.Software: "Sfumato", Tag.ImageDescription: metadata})
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text(METADATA_KEY, metadata)
        options |= {"comment": metadata} if image_format == "GIF" else {}
    options |= {"exif": exif.tobytes()} if exif else {}
    try:
        first.save(file, image_format, save_all=len(frames) > 1, append_images=frames[1:], **options)
    except (ValueError, RuntimeError) as error:
        raise SfumatoError(f"cannot write {path}: {error}") from error
