import numpy as np
import pytest
import torch
from PIL import Image

from sfumato import Layer, SfumatoError
from sfumato.device import Runtime
from sfumato.media.reading import read_image
from sfumato.pipelines import style_sampling, style_transfer, upscaling
from sfumato.storage.style_model import load_bundled_super_resolution

FLOAT32 = Runtime(torch.device("cpu"))


def measure_sharpness(image):
    return np.abs(np.diff(np.asarray(image.convert("L"), float), 2)).mean()


def compute_max_difference(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second)).max()


@pytest.mark.parametrize("options", [{"steps": 1}, {"steps": 2, "style_scale": 1}])
def test_tiled_equals_untiled(random_stylizer, make_image, monkeypatch, count_tiles, options):
    stylizer, photo = random_stylizer, make_image(size=(1536, 64))
    layers = [Layer(make_image(1), mask=Image.linear_gradient("L").rotate(90)), make_image(2)]
    expected = stylizer(photo, layers, brush=1.6, **options)
    for module in (style_transfer, style_sampling):
        monkeypatch.setattr(module, "LATENT_TILE_SIZE", 39)
    monkeypatch.setattr(style_transfer, "DECODER_TILE_SIZE", 39)
    tile_counts = count_tiles(style_transfer, style_sampling)
    actual = stylizer(photo, layers, brush=1.6, **options)
    assert min(tile_counts) >= 4
    assert compute_max_difference(actual, expected) <= 1


def test_upscaling_has_no_seams_and_keeps_the_tone(make_image, monkeypatch, count_tiles):
    arguments = make_image(), (500, 333), load_bundled_super_resolution, FLOAT32, 0
    expected = upscaling.upscale_canvas(*arguments)
    monkeypatch.setattr(upscaling, "TILE_SIZE", 50)
    tile_counts = count_tiles(upscaling)
    assert compute_max_difference(upscaling.upscale_canvas(*arguments), expected) <= 1
    assert tile_counts == [6]
    assert np.mean(expected) == pytest.approx(np.mean(make_image()), abs=1.5)


def test_a_large_output_looks_like_its_canvas_and_is_sharper_than_lanczos(stylizer, example, mean_absolute_error):
    transfer, photo = stylizer.prepare("monet", brush=2), read_image(example)
    canvas, large = (transfer(photo, size) for size in ((320, 224), (1280, 896)))
    assert mean_absolute_error(large.resize(canvas.size, Image.LANCZOS), canvas) < 5
    assert measure_sharpness(large) > 1.5 * measure_sharpness(canvas.resize(large.size, Image.LANCZOS))


def test_the_brush_sets_the_canvas_apart_from_the_output(stylizer):
    def get_canvas_size(size, **options):
        return stylizer.check(**options).get_canvas_size(size, stylizer.model)

    assert get_canvas_size((701, 503)) == (701, 503)
    assert get_canvas_size((6000, 4000)) == get_canvas_size((1200, 800)) == (928, 640)
    assert get_canvas_size((6000, 4000), brush=2) == get_canvas_size((1200, 800), brush=2) == (480, 320)
    assert get_canvas_size((6000, 4000), brush=0) == get_canvas_size((6000, 4000), brush=0.01) == (6000, 4000)
    with pytest.raises(SfumatoError, match=r"brush must be at least 0\.75"):
        get_canvas_size((6000, 4000), brush=0, quality="best", steps=4)


def test_a_broad_brush_makes_broader_strokes(stylizer, example):
    fine, broad = (stylizer(example, "van-gogh", brush=brush, size=600).reduce(2) for brush in (1, 4))
    assert measure_sharpness(broad) < 0.7 * measure_sharpness(fine)
