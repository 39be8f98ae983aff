"""The supported file formats and their limits. This imports no codec."""

from pathlib import Path
from typing import Any, NamedTuple

from sfumato.errors import SfumatoError
from sfumato.extras import has_extra, require_extra
from sfumato.media.sizes import Size


class ImageFormat(NamedTuple):
    suffixes: tuple[str, ...]  # the first is the default
    max_side: int
    save_options: dict[str, Any]


class VideoFormat(NamedTuple):
    container: str
    codec: str
    audio_codec: str  # for audio that cannot be copied
    alpha_codec: str | None  # for video with transparency


IMAGE_FORMATS = {  # by Pillow's name
    "PNG": ImageFormat((".png", ".apng"), 2**31 - 1, {"compress_level": 1}),  # higher levels are slow and gain little
    "JPEG": ImageFormat((".jpg", ".jpeg", ".jpe", ".jfif"), 65500, {"quality": 95, "subsampling": 0}),
    "WEBP": ImageFormat((".webp",), 16383, {"quality": 95}),
    "TIFF": ImageFormat((".tif", ".tiff"), 2**31 - 1, {"compression": "tiff_adobe_deflate"}),
    "AVIF": ImageFormat((".avif",), 32768, {"quality": 90, "speed": 8}),
    "HEIF": ImageFormat((".heic", ".heif", ".hif"), 16384, {"quality": 90}),
    "GIF": ImageFormat((".gif",), 65535, {}),
}
IMAGE_OUTPUTS = {suffix: name for name, entry in IMAGE_FORMATS.items() for suffix in entry.suffixes}
IMAGE_INPUTS = {*IMAGE_OUTPUTS, ".bmp"}
MULTI_FRAME_FORMATS = ("GIF", "WEBP", "PNG", "AVIF", "TIFF")

VIDEO_OUTPUTS = {
    ".mp4": VideoFormat("mp4", "libx264", "aac", None),
    ".mov": VideoFormat("mov", "libx264", "aac", "prores_ks"),
    ".mkv": VideoFormat("matroska", "libx264", "aac", "libvpx-vp9"),
    ".webm": VideoFormat("webm", "libvpx-vp9", "libopus", "libvpx-vp9"),
}
VIDEO_INPUTS = {*VIDEO_OUTPUTS, ".m4v", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".3gp", ".wmv", ".ogv"}
MAX_VIDEO_SIDE = 16384


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_INPUTS


def check_output_size(path: Path, size: Size) -> None:
    """Refuse a (width, height) that the format of `path`, an image or a video, cannot hold."""
    suffix = path.suffix.lower()
    limit = MAX_VIDEO_SIDE if is_video(path) else IMAGE_FORMATS[IMAGE_OUTPUTS.get(suffix, "PNG")].max_side
    if max(size) > limit:
        remedy = "choose a smaller size" if is_video(path) else "use .png or .tif, or a smaller size"
        raise SfumatoError(f"{path}: {suffix} holds at most {limit} px a side, got {size[0]} x {size[1]}; {remedy}")


def has_video_extra() -> bool:
    return has_extra("video")


def require_video() -> None:
    require_extra("video", "video")


def require_heif(name: object) -> None:
    """Register the HEIF plugin with Pillow, or refuse the file `name` if the extra is missing."""
    require_extra("heic", f"{name}: HEIC")
    import pillow_heif

    pillow_heif.register_heif_opener()
