"""Animations (GIF, WebP, APNG, AVIF) and multi-page TIFF files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sfumato.errors import SfumatoError
from sfumato.media.formats import IMAGE_FORMATS, IMAGE_OUTPUTS, MULTI_FRAME_FORMATS, VIDEO_OUTPUTS, is_video
from sfumato.media.image_file import PillowFile
from sfumato.media.reading import has_transparency, open_image
from sfumato.media.writing import write_frames

MAX_TOTAL_PIXELS = 10**9  # over all frames, which are held in memory
PAGE_DURATION_MS = 1000


class Animation(NamedTuple):
    frames: list[Image.Image]
    durations_ms: list[float] | None  # None for pages
    play_count: int = 0  # 0 is unlimited


def is_animation(path: Path) -> bool:
    """Return whether `path` is a readable image file with several frames or pages."""
    return _get_multi_frame_format(path) is not None


def get_default_suffix(path: Path) -> str:
    """Return the suffix of the default output for `path`: its own format for a video or an animation, else .png."""
    if is_video(path):
        return path.suffix.lower() if path.suffix.lower() in VIDEO_OUTPUTS else ".mp4"
    return IMAGE_FORMATS[_get_multi_frame_format(path) or "PNG"].suffixes[0]


def check_animation_output(path: Path, frame_sizes: Sequence[tuple[int, int]] = ()) -> None:
    """Refuse a `path` whose format cannot hold several frames, or frames of these sizes."""
    image_format = IMAGE_OUTPUTS.get(path.suffix.lower())
    if image_format not in MULTI_FRAME_FORMATS:
        suffixes = ", ".join(IMAGE_FORMATS[name].suffixes[0] for name in MULTI_FRAME_FORMATS)
        raise SfumatoError(f"{path}: the input has several frames, so the output must be one of {suffixes}")
    if len(set(frame_sizes)) > 1 and image_format != "TIFF":
        raise SfumatoError(f"{path}: the input's pages differ in size, so the output must be .tif")
    _check_total_pixels(path, sum(width * height for width, height in frame_sizes))


def read_animation(path: Path) -> Animation:
    """Return every frame of `path`, as `read_image` returns one, with the timing."""
    with open_image(path) as file:
        indices = file.frame_indices
        _check_total_pixels(path, file.size[0] * file.size[1] * len(indices))
        if not isinstance(file, PillowFile):
            return Animation([file.read_frame(index) for index in indices], None)
        loop = file.image.info.get("loop")
        if file.format == "GIF":  # which counts the repeats after the first play
            loop = 1 if loop is None else loop and loop + 1
        frames, durations = [], []
        for index in indices:
            frames.append(file.read_frame(index))
            durations.append(file.image.info.get("duration", 0))
        return Animation(frames, durations, loop or 0)


def write_animation(animation: Animation, path: Path, overwrite: bool) -> None:
    """Write `animation` atomically, with the DPI and the settings in the `info` of its first frame."""
    frames, durations, play_count = animation
    check_animation_output(path, [frame.size for frame in frames])
    mode = "RGBA" if any(map(has_transparency, frames)) else "RGB"
    frames = [frame if frame.mode == mode else frame.convert(mode) for frame in frames]
    options: dict[str, Any] = {"duration": durations or PAGE_DURATION_MS, "loop": play_count}
    image_format = IMAGE_OUTPUTS[path.suffix.lower()]
    if image_format == "GIF":
        options["loop"] = None if play_count == 1 else min(max(play_count - 1, 0), 65535)
        options["disposal"] = 2 if mode == "RGBA" else 1  # 2 clears a frame, which would show through the next
    elif durations and image_format != "PNG":
        options["duration"] = [round(duration) for duration in durations]
    write_frames(frames, path, overwrite, **options)


def _get_multi_frame_format(path: Path) -> str | None:
    with suppress(SfumatoError), open_image(path) as file:
        return file.format if len(file.frame_indices) > 1 else None
    return None


def _check_total_pixels(path: Path, pixel_count: int) -> None:
    if pixel_count > MAX_TOTAL_PIXELS:
        raise SfumatoError(f"{path}: the frames exceed the limit of {MAX_TOTAL_PIXELS // 10**6} megapixels in total")
