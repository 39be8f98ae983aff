"""Each fixture, and the `expected.png` beside it, was written by the release in its name. The weights are random."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sfumato import Layer, Style, Stylizer
from sfumato.device import Runtime
from sfumato.storage.format1 import bristle_filter, denoising, finisher_pass, pixel_optimization, rendering
from sfumato.storage.format1.style_features import find_substitute
from sfumato.storage.style_model import StyleModel, load_style_model

FIXTURES = Path(__file__).with_name("style_fixtures")
PHOTO = FIXTURES / "photo.png"


def load_stylizer(name):
    return Stylizer(load_style_model(FIXTURES / name), Runtime(Runtime.from_device("cpu").device))


@pytest.mark.parametrize("name", ["style-0.1.0", "style-0.6.0", "finisher-0.6.0", "plain-finisher-0.6.0"])
def test_model_reproduces_the_output_of_its_release(name, mean_absolute_error):
    assert (
        mean_absolute_error(load_stylizer(name)(PHOTO, "hokusai"), Image.open(FIXTURES / name / "expected.png")) < 0.1
    )


def test_artfusion_model_has_the_same_output_after_migration_to_format_2(tmp_path, mean_absolute_error):
    StyleModel.load(FIXTURES / "artfusion-0.6.0").save(tmp_path, "")
    expected = Image.open(FIXTURES / "artfusion-0.6.0" / "expected.png")
    for directory in ("artfusion-0.6.0", tmp_path):
        assert mean_absolute_error(load_stylizer(directory)(PHOTO, "hokusai"), expected) < 0.1


@pytest.mark.parametrize(
    ("name", "style"), [("finisher-0.6.0", "ink"), ("finisher-0.6.0", "hokusai"), ("style-0.6.0", "monet")]
)
def test_tiled_equals_untiled(name, style, make_image, monkeypatch, count_tiles):
    stylizer, photo = load_stylizer(name), make_image(size=(896, 128))
    layers = [style, Layer("klee", mask=Image.linear_gradient("L").rotate(90))]
    expected = stylizer(photo, layers, brush=0)
    for module, tile_size in ((finisher_pass, 300), (rendering, 300), (denoising, 40)):
        monkeypatch.setattr(module, "TILE_SIZE", tile_size)
    tile_counts = count_tiles(finisher_pass, rendering, denoising)
    actual = stylizer(photo, layers, brush=0)
    assert max(tile_counts) >= 3
    assert np.abs(np.asarray(actual, int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize("options", [{"steps": 0}, {"steps": 3}, {"quality": "best"}, {"keep_color": True}])
def test_options_change_the_finisher_output_and_progress_sums_to_one(options, monkeypatch, mean_absolute_error):
    monkeypatch.setattr(pixel_optimization, "ITERATION_COUNT", 2)
    stylizer, fractions = load_stylizer("finisher-0.6.0"), []
    actual = stylizer.prepare("monet", **options)(Image.open(PHOTO), progress=fractions.append)
    assert sum(fractions) == pytest.approx(1)
    assert mean_absolute_error(actual, stylizer(PHOTO, "monet")) > 0.5


def test_quality_best_accepts_a_flat_black_style(stylizer, example):
    assert np.mean(stylizer(example, Image.new("RGB", (64, 64)), quality="best", brush=8)) < 30


def test_upscaling_has_no_seams_and_preserves_the_mean(make_image, monkeypatch, mean_absolute_error):
    expected = bristle_filter.enlarge_with_bristles(make_image(), (500, 333), 0)
    monkeypatch.setattr(bristle_filter, "STRIP_PIXELS", 3500)
    monkeypatch.setattr(bristle_filter, "TILE_SIZE", 30)
    assert mean_absolute_error(bristle_filter.enlarge_with_bristles(make_image(), (500, 333), 0), expected) < 0.01
    assert np.mean(expected) == pytest.approx(np.mean(make_image()), abs=0.5)


@pytest.mark.parametrize("version", ["0.1.0", "0.6.0"])
def test_saved_style_gives_the_same_output_as_its_source_image(version, stylizer, mean_absolute_error):
    painting = Image.open(PHOTO).resize((48, 32))
    for model in (stylizer, load_stylizer("style-0.6.0")):
        actual = model(PHOTO, FIXTURES / f"painting-{version}.style", brush=4)
        assert mean_absolute_error(actual, model(PHOTO, painting, brush=4)) < 0.1


def test_current_model_accepts_a_saved_built_in_style(random_stylizer, mean_absolute_error):
    names = FIXTURES / "monet-0.1.0.style", "monet", FIXTURES / "van-gogh-0.1.0.style"
    actual, expected, substituted = (random_stylizer(PHOTO, name, brush=4) for name in names)
    assert mean_absolute_error(actual, expected) == 0 < mean_absolute_error(substituted, expected)


def test_substitute_for_a_removed_built_in_style_preserves_its_palette():
    style = Style.load(FIXTURES / "van-gogh-0.1.0.style")
    assert find_substitute(style).palette.mean.tolist() == pytest.approx(style.palette.mean.tolist(), abs=0.05)


def test_current_model_imports_no_format1_module(random_stylizer, tmp_path):
    random_stylizer.model.save(tmp_path, "")
    code = (
        "import sfumato as s, sys; s.Stylizer.from_pretrained(sys.argv[1])(sys.argv[2], 'monet'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path, PHOTO], text=True)
    assert "sfumato.pipelines.style_transfer" in modules
    assert "format1" not in modules
