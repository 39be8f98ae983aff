import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from sfumato import SfumatoError, write_image
from sfumato.media.formats import check_output_size
from sfumato.media.reading import read_image
from sfumato.media.sizes import scale_to_area
from sfumato.media.writing import METADATA_KEY, convert_output, read_metadata


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.webp", "a.tiff", "a.avif", "a.heic"])
def test_pixels_alpha_dpi_and_settings_survive(make_image, mean_absolute_error, tmp_path, name):
    image = make_image()
    if name != "a.JPG":
        image.putalpha(128)
    image.info = {"dpi": (300, 300), METADATA_KEY: '{"seed": 7}'}
    write_image(image, tmp_path / name)
    actual = read_image(tmp_path / name)
    assert mean_absolute_error(actual, image) < 5
    assert actual.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert read_metadata(tmp_path / name) == {"seed": 7}


@pytest.mark.parametrize("name", ["b.png", "b.jpg", "b.webp", "b.tif", "b.avif", "b.heic"])
def test_gps_is_never_written(make_image, tmp_path, name):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "N"
    make_image().save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as tagged:
        assert tagged.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        write_image(tagged, tmp_path / name)
    with Image.open(tmp_path / name) as written:
        assert ExifTags.IFD.GPSInfo not in written.getexif()


def test_a_file_is_replaced_only_on_request(make_image, mean_absolute_error, tmp_path):
    write_image(make_image(0), path := tmp_path / "a.png")
    with pytest.raises(SfumatoError, match="--overwrite"):
        write_image(make_image(1), path)
    assert mean_absolute_error(read_image(path), make_image(0)) == 0
    write_image(make_image(1), path, overwrite=True)
    assert mean_absolute_error(read_image(path), make_image(1)) == 0


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    (path := tmp_path / "a.webp").write_bytes(b"old")
    with pytest.raises(SfumatoError, match="16383"):
        write_image(Image.new("RGB", (20000, 1)), path, overwrite=True)  # wider than WebP allows
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_transparency_is_not_silently_lost_to_jpeg(tmp_path):
    with pytest.raises(SfumatoError, match="transparency"):
        write_image(Image.new("RGBA", (2, 2)), tmp_path / "a.jpg")


@given(st.integers(1, 60000), st.integers(1, 60000))
def test_the_working_size_is_bounded_for_any_shape(width, height):
    scaled_width, scaled_height = scale_to_area((width, height), (512, 768), 16)
    assert scaled_width % 16 == scaled_height % 16 == 0
    assert 0.7 * 512**2 < scaled_width * scaled_height < 1.3 * 768**2


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp", "tiff", "avif", "heic"])
def test_a_file_object_gets_the_format_and_an_srgb_profile(make_image, image_format):
    write_image(make_image(), buffer := io.BytesIO(), format=image_format)
    with Image.open(buffer) as image:
        assert image.format == image_format.upper().replace("HEIC", "HEIF")
        assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(image.info["icc_profile"]))


def test_output_types_hold_the_same_pixels(make_image):
    (image := make_image()).info[METADATA_KEY] = '{"seed": 7}'
    array, tensor, data = (convert_output(image, name) for name in ("np", "pt", "bytes"))
    assert (array.dtype, tensor.shape) == (np.float32, (3, 64, 96))
    np.testing.assert_allclose([array * 255, tensor.numpy().transpose(1, 2, 0) * 255], [image] * 2, atol=1e-4)
    decoded = Image.open(io.BytesIO(data))
    assert (decoded.tobytes(), decoded.info[METADATA_KEY]) == (image.tobytes(), '{"seed": 7}')


@pytest.mark.parametrize(
    ("suffix", "limit"), [("webp", 16383), ("jpg", 65500), ("gif", 65535), ("avif", 32768), ("heic", 16384)]
)
def test_the_largest_accepted_side_can_be_written_and_read(tmp_path, suffix, limit):
    write_image(Image.new("RGB", (limit, 64)), path := tmp_path / f"a.{suffix}")
    assert read_image(path).size == (limit, 64)
    with pytest.raises(SfumatoError, match=str(limit)):
        check_output_size(path, (2, limit + 1))
