"""Repairs files whose pixels are complete, but which Pillow refuses for their metadata or a missing end marker."""

import io
import zlib
from collections.abc import Iterator

from PIL import Image

PNG_SIGNATURE, JPEG_START, JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
_PNG_METADATA_LENGTHS = {b"gAMA": 4, b"cHRM": 32, b"sRGB": 1, b"cICP": 4, b"pHYs": 9, b"eXIf": None, b"iCCP": None}


def generate_repairs(data: bytes) -> Iterator[bytes]:
    """Yield variants of a PNG or JPEG file to try, those that keep the most metadata first."""
    if data.startswith(PNG_SIGNATURE):
        yield _filter_png_chunks(data, _PNG_METADATA_LENGTHS)
        yield _filter_png_chunks(data, {})
    elif data.startswith(JPEG_START):
        if data.rfind(JPEG_END) < data.rfind(b"\xff\xda") and _has_all_jpeg_pixels(data):  # no end after the last scan
            yield data + JPEG_END
        yield _filter_jpeg_segments(data, b"\xe1\xee")  # EXIF holds the orientation, and Adobe's the colour transform
        yield _filter_jpeg_segments(data, b"\xee")


def _filter_png_chunks(data: bytes, metadata_lengths: dict[bytes, int | None]) -> bytes:
    """Keep the pixel chunks, and the listed metadata chunks that have the right length and checksum."""
    chunks, offset = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while offset < len(data):
        length = int.from_bytes(data[offset : offset + 4])
        chunk, offset = data[offset : offset + length + 12], offset + length + 12
        is_listed = metadata_lengths.get(chunk[4:8], -1) in (length, None)
        if chunk[4:8] in _PNG_PIXEL_CHUNKS or (is_listed and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])):
            chunks.append(chunk)
    return b"".join(chunks)


def _filter_jpeg_segments(data: bytes, kept_markers: bytes) -> bytes:
    """Drop the leading application segments, except those of `kept_markers`."""
    segments, offset = [JPEG_START], len(JPEG_START)
    while b"\xff\xe0" <= data[offset : offset + 2] <= b"\xff\xef":
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        segments += [data[offset:end]] * (data[offset + 1] in kept_markers)
        offset = end
    return b"".join([*segments, data[offset:]])


def _has_all_jpeg_pixels(data: bytes) -> bool:
    """The decoder reads padding only if pixels are missing, so two different paddings then give different images."""
    try:
        first, second = (
            Image.open(io.BytesIO(data.rstrip(b"\xff") + padding * 256 + JPEG_END)).tobytes()
            for padding in (b"\x00", b"\xb5")
        )
    except OSError:
        return False
    return first == second
