import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps

from sfumato import SfumatoError
from sfumato.media.discovery import find_images
from sfumato.media.reading import read_image, read_mask, read_opaque_image

pillow_heif.register_heif_opener()


@pytest.mark.parametrize("name", ["a.jpg", "Été à Paris.JPEG", "a.PNG", "a.webp", "a.TiF", "a.avif", "a.heic"])
def test_every_format_reads(make_image, mean_absolute_error, tmp_path, name):
    make_image().save(tmp_path / name, **({} if "TiF" in name else {"quality": 95}))
    assert mean_absolute_error(read_image(tmp_path / name), make_image()) < 5
    assert find_images(tmp_path) == [tmp_path / name]


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK"])
def test_every_mode_is_converted_to_rgb(make_image, mean_absolute_error, tmp_path, mode):
    make_image().convert(mode).save(tmp_path / "a.tif")
    assert mean_absolute_error(read_image(tmp_path / "a.tif"), make_image().convert(mode).convert("RGB")) == 0


@pytest.mark.parametrize(
    ("name", "values"),
    [("a.png", np.uint16(257 * 100)), ("a.tif", np.uint16(257 * 100)), ("a.tif", np.float32(100 / 255))],
)
def test_deep_grey_is_scaled_and_not_clipped(tmp_path, name, values):
    Image.fromarray(np.full((4, 4), values)).save(tmp_path / name)
    assert read_image(tmp_path / name).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.avif"])
def test_exif_rotation_is_applied(make_image, mean_absolute_error, tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6
    make_image().rotate(90, expand=True).save(tmp_path / name, exif=exif)
    assert mean_absolute_error(read_image(tmp_path / name), make_image()) < 8


def test_dpi_is_transposed_with_the_image(make_image, tmp_path):
    exif = Image.Exif()
    exif[274] = 8
    make_image().save(tmp_path / "a.jpg", exif=exif, dpi=(300, 150))
    assert read_image(tmp_path / "a.jpg").info == {"dpi": (150, 300)}


def test_an_icc_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.new("RGBA", (4, 4), (200, 0, 0, 90)).save(tmp_path / "a.png", icc_profile=swapped)
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == pytest.approx((0, 0, 200, 90), abs=2)


def test_palette_and_grey_transparency_become_alpha(tmp_path):
    Image.new("P", (2, 2), 0).save(tmp_path / "p.png", transparency=0)
    Image.new("LA", (2, 2), (10, 77)).save(tmp_path / "la.png")
    assert read_image(tmp_path / "p.png").getpixel((0, 0))[3] == 0
    assert read_opaque_image(tmp_path / "p.png").getpixel((0, 0)) == (255, 255, 255)
    assert read_image(tmp_path / "la.png").getpixel((0, 0)) == (10, 10, 10, 77)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif", "a.heic"])
def test_a_truncated_file_is_named(make_image, tmp_path, name):
    make_image().save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(SfumatoError, match=name):
        read_image(path)


@pytest.mark.parametrize("side", [15812, 60000])
def test_too_many_pixels_are_refused_from_the_header(make_image, tmp_path, side):
    make_image().save(path := tmp_path / "a.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(SfumatoError, match="250 megapixels"):
        read_image(path)


def insert_png_chunk(image, kind, payload, checksum=None, before=b"IDAT"):
    image.save(buffer := io.BytesIO(), "PNG")
    data, checksum = buffer.getvalue(), checksum or zlib.crc32(kind + payload)
    offset = data.index(before) - 4
    return data[:offset] + len(payload).to_bytes(4) + kind + payload + checksum.to_bytes(4) + data[offset:]


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillow(make_image, orientation):
    (exif := Image.Exif())[274] = orientation
    data = encode_image(make_image(), "PNG", exif=exif)
    assert read_image(data).tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    ("kind", "payload", "checksum"),
    [
        (b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(b" " * 2**21), None),
        (b"eXIf", b"not a TIFF header", None),
        (b"tEXt", b"a\0b", 1),
        (b"pHYs", b"\0", None),
        (b"iCCP", b"name\0\7", None),
        (b"cHRM", bytes(32), None),
    ],
    ids=lambda value: value.decode() if isinstance(value, bytes) and len(value) == 4 else "",
)
def test_malformed_png_metadata_is_ignored(make_image, kind, payload, checksum, before):
    assert (
        read_image(insert_png_chunk(make_image(), kind, payload, checksum, before)).tobytes() == make_image().tobytes()
    )


def pack_exif(*entries, tail=b""):
    directory = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    return b"Exif\0\0MM\0*\0\0\0\x08" + len(entries).to_bytes(2) + directory + bytes(4) + tail


ROTATED = (274, 3, 1, b"\0\6")
NEGATIVE_ALTITUDE = struct.pack(">HHHIIIii", 1, 6, 10, 1, 56, 0, -5, 1)


@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (b"Exif\0\0not a TIFF header", (96, 64)),
        (pack_exif(ROTATED, (282, 2, 4, b"n/a")), (64, 96)),
        (pack_exif(ROTATED, (34853, 4, 1, b"\0\0\0\x26"), tail=NEGATIVE_ALTITUDE), (64, 96)),
    ],
    ids=["header", "resolution", "altitude"],
)
def test_malformed_exif_keeps_the_pixels_and_a_readable_orientation(make_image, exif, size):
    data = encode_image(make_image(), "JPEG")
    assert read_image(data[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + data[2:]).size == size


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_needs_all_its_pixels_but_no_end_marker(make_image, progressive):
    data = encode_image(make_image(), "JPEG", progressive=progressive)
    assert read_image(data[:-2]) == read_image(data[:-1]) == read_image(data)
    for length in range(len(data) // 2, len(data) - 20, 97):
        with pytest.raises(SfumatoError, match="cannot be read"):
            read_image(data[:length])


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (np.uint16([1606]), {"bitspersample": 12}, (100, 100, 100)),
        (np.int16([100 * 257 - 32768]), {}, (100, 100, 100)),
        (np.uint16([32896, 0, 0]), {"photometric": "cielab"}, (119, 119, 119)),
        (np.uint32([100 * 0x01010101]), {}, (100, 100, 100)),
        (np.uint16([155 * 257]), {"photometric": "miniswhite"}, (100, 100, 100)),
        (np.float32([0.2, 0.4, 1]), {"photometric": "rgb", "compression": "lzw", "predictor": True}, (51, 102, 255)),
        (np.float16([0.2, 0.4, 1]), {"photometric": "rgb"}, (51, 102, 255)),
        (np.uint16([25700, 13107]), {"extrasamples": ["unassalpha"]}, (100, 100, 100, 51)),
        (np.uint16([5140, 0, 0, 13107]), {"photometric": "rgb", "extrasamples": ["assocalpha"]}, (100, 0, 0, 51)),
        (np.uint8([255, 0, 55, 0, 9]), {"photometric": "separated", "extrasamples": ["unassalpha"]}, (0, 255, 200, 9)),
        (np.uint16([257, 514, 771]), {"photometric": "rgb", "planarconfig": "separate"}, (1, 2, 3)),
    ],
)
def test_deep_tiff_samples_are_scaled(tmp_path, samples, options, expected):
    array = np.tile(samples, (6, 8, 1)).squeeze()
    array = np.moveaxis(array, -1, 0) if "planarconfig" in options else array
    tifffile.imwrite(tmp_path / "a.tif", array, extratags=[(274, "H", 1, 6)], resolution=(300, 150), **options)
    image = read_image(tmp_path / "a.tif")
    assert image.getpixel((5, 7)) == pytest.approx(expected, abs=1)
    assert (image.size, image.info) == ((6, 8), {"dpi": (150, 300)})


@pytest.mark.parametrize(
    ("kind", "payload", "stored", "expected"),
    [
        (b"gAMA", (100000).to_bytes(4), (55, 55, 55), (128, 128, 128)),  # linear light
        (b"gAMA", (45455).to_bytes(4), (9, 55, 200), (9, 55, 200)),
        (b"cICP", bytes([12, 13, 0, 1]), (234, 51, 35), (255, 0, 0)),  # sRGB's red in Display P3
        (b"cICP", bytes([9, 16, 0, 1]), (97, 97, 97), (100, 100, 100)),  # BT.2408: 38% PQ is 26 of 203 nits
    ],
    ids=["linear", "srgb", "p3", "pq"],
)
def test_png_colour_tags_are_converted(kind, payload, stored, expected):
    image = read_image(insert_png_chunk(Image.new("RGB", (4, 4), stored), kind, payload))
    assert image.getpixel((0, 0)) == pytest.approx(expected, abs=2)


def test_heic_and_avif_colour_tags_are_converted():
    tags = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
    heic = encode_image(Image.new("RGB", (16, 16), (187, 105, 62)), "HEIF", quality=100, **tags)
    assert read_image(heic).getpixel((0, 0)) == pytest.approx((200, 100, 50), abs=3)
    avif = encode_image(Image.new("RGB", (16, 16), (124, 124, 124)), "AVIF", quality=100)
    pq_avif = avif.replace(b"colrnclx\0\1\0\x0d", b"colrnclx\0\x09\0\x10")  # 124 of 255 is 80 nits
    assert read_image(pq_avif).getpixel((0, 0)) == pytest.approx((168, 168, 168), abs=2)


def test_every_kind_of_source_gives_the_same_image(make_image):
    array, data = np.array(make_image()), encode_image(make_image(), "PNG")
    tensor = torch.from_numpy(array).permute(2, 0, 1) / 255
    sources = [
        data,
        io.BytesIO(data),
        array,
        array * np.uint16(257),
        array / 255,
        tensor,
        tensor[None].requires_grad_(),
    ]
    assert all(read_image(source) == make_image() for source in sources)
    assert read_image(array[..., 0]) == make_image().getchannel(0).convert("RGB")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 8, 8)), r"\[height, width, channels\]"),
        (torch.zeros(8, 8, 3), r"\[channels, height, width\]"),
        (np.full((2, 2), 255.0), r"\[0, 1\]"),
        (torch.full((3, 2, 2), -1.0), r"\[0, 1\]"),
        (np.full((2, 2), np.nan), "nan"),
        (np.zeros((2, 2), np.int64), "int64"),
        (b"", "not an image"),
        (io.StringIO("a"), "text mode"),
        (3, "got int"),
    ],
)
def test_a_bad_source_is_named(source, message):
    with pytest.raises(SfumatoError, match=message):
        read_image(source)


@pytest.mark.parametrize(
    ("left", "right", "corner_alpha", "expected"),
    [
        ((255, 255, 255, 255), (0, 0, 0, 255), 254, (255, 0)),
        ((255, 255, 255, 255), (0, 0, 0, 255), 0, (255, 0)),
        ((255, 255, 255, 200), (0, 0, 0, 200), 200, (255, 0)),
        ((0, 0, 0, 255), (255, 255, 255, 0), 0, (255, 0)),
        ((200, 0, 0, 90), (0, 0, 0, 0), 0, (90, 0)),
    ],
)
def test_a_mask_is_its_alpha_only_with_real_transparency(left, right, corner_alpha, expected):
    image = Image.new("RGBA", (16, 16), right)
    image.paste(left, (0, 0, 8, 16))
    image.putpixel((15, 15), (*right[:3], corner_alpha))
    mask = read_mask(image)
    assert (mask.getpixel((2, 2)), mask.getpixel((12, 2))) == expected


def test_discovery_finds_every_readable_image_once(make_image, tmp_path):
    for name in ("in/a.jfif", "in/b.bmp", "in/c.gif", "in/no-suffix", "in/.hidden/d.png", "other/e.png", "f.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        make_image().save(tmp_path / name, None if "." in name else "JPEG")
    (tmp_path / "in/notes.txt").write_text("P1 is not an image")
    for name, target in {"linked": "other", "loop": "in", "parent": "."}.items():
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    names = [path.relative_to(tmp_path / "in").as_posix() for path in find_images(tmp_path / "in")]
    assert names == ["a.jfif", "b.bmp", "c.gif", "linked/e.png", "no-suffix"]
