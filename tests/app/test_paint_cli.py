import io
import json
import sys
from pathlib import Path

import pytest
from PIL import Image

from sfumato import Painter
from sfumato.media.writing import read_metadata


@pytest.fixture
def paint(cli, tiny_paint_model):
    return lambda *arguments: cli("paint", *arguments, "--model", tiny_paint_model, "--device", "cpu")


@pytest.fixture(scope="module")
def tiny_painter(tiny_paint_model):
    return Painter.from_pretrained(tiny_paint_model, "cpu")


def test_prompt_file_gives_the_images_of_the_api(paint, tiny_painter):
    Path("prompts.txt").write_text("../a harbour\nsnow\n")
    result = paint(
        "--prompts", "prompts.txt", "-n", 2, "--seed", 5, "--aspect", "3:2", "--negative", "red", "-o", "out"
    )
    expected_names = ["a-harbour-5.png", "a-harbour-6.png", "snow-5.png", "snow-6.png"]
    assert [Path(line).name for line in result.out.split()] == expected_names
    expected = tiny_painter("snow", seed=6, aspect=1.5, negative_prompt="red")
    assert Image.open("out/snow-6.png").tobytes() == expected.tobytes()
    assert read_metadata("out/a-harbour-5.png")["prompt"] == "../a harbour"


def test_prompt_file_resumes_and_survives_a_bad_prompt(paint):
    Path("prompts.txt").write_text("snow\n...\ndusk\n")
    result = paint("--prompts", "prompts.txt")
    assert (result.status, result.out.split()) == (1, ["snow-0.png", "dusk-0.png"])
    Path("dusk-0.png").unlink()
    Path("prompts.txt").write_text("Snow!\nsnow\ndusk\n")
    result = paint("--prompts", "prompts.txt")
    assert (result.status, result.out) == (0, "snow_2-0.png\nsnow-0.png (done already)\ndusk-0.png\n")
    original = Path("snow-0.png").read_bytes()
    assert "--overwrite" in paint("snow", "--guidance", 2).err
    assert Path("snow-0.png").read_bytes() == original


def test_image_mask_size_and_style_reach_the_api_and_the_fingerprint(paint, tiny_painter, make_image):
    make_image(0, (256, 256)).save("sketch.png")
    Image.linear_gradient("L").save("mask.png")
    arguments = ["snow", "--image", "sketch.png", "--mask", "mask.png", "--strength", 0.5, "--size", "256x256"]
    assert paint(*arguments, "--style", "ink").out == "snow-from-sketch-0.png\n"
    expected = tiny_painter("snow", image="sketch.png", mask="mask.png", strength=0.5, style="ink")
    assert Image.open("snow-from-sketch-0.png").tobytes() == expected.tobytes()
    Image.radial_gradient("L").save("mask.png")
    assert "other settings" in paint(*arguments, "--style", "ink").err


def test_variations_take_the_stored_prompt_and_never_replace_their_input(paint):
    paint("snow", "-o", "a.png")
    assert paint("--image", "a.png", "-n", 2).out.split() == ["snow-from-a-0.png", "snow-from-a-1.png"]
    assert "its own input" in paint("--image", "a.png", "-o", "a.png", "--overwrite").err


def test_json_and_standard_output(paint, tiny_paint_model, monkeypatch):
    expected = {"source": "snow", "target": "snow-0.png", "status": "painted", "problem": None}
    assert json.loads(paint("snow", "--json").out) == expected
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO()))
    assert paint("snow", "-o", "-").status == 0
    assert Image.open(buffer).tobytes() == Image.open("snow-0.png").tobytes()


def test_stored_settings_repeat_an_image(paint, make_image):
    make_image(1).save("manner.png")
    options = ["--size", "300x256", "--seed", 4, "--steps", 3, "--negative", "red", "--style", "manner.png"]
    paint("snow", *options, "-o", "a.png")
    assert paint("--settings-from", "a.png", "-o", "b.png").status == 0
    assert Image.open("b.png").tobytes() == Image.open("a.png").tobytes()
    assert "holds no settings" in paint("--settings-from", "manner.png").err


def test_cascade_saves_its_base_and_upscales_it(cli, paint_fixtures):
    model = ["--model", paint_fixtures / "cascade"]
    assert cli("paint", "snow", "--save-base", "-o", "a.png", *model).out.split() == ["a.png", "a-base.png"]
    assert cli("paint", "--upscale", "a-base.png", *model).out == "a-base-upscaled-0.png\n"
    assert [Image.open(name).width for name in ("a.png", "a-base.png", "a-base-upscaled-0.png")] == [32, 8, 32]


def test_prompt_is_a_style(cli, make_image, stylizer, tiny_painter, mean_absolute_error, monkeypatch):
    monkeypatch.setattr(Painter, "from_pretrained", lambda *_, **__: tiny_painter)
    make_image().save("photo.png")
    result = cli("stylize", "photo.png", "--prompt", "blue flowers", "--seed", 2, "--device", "cpu")
    assert result.out == "photo-painted-blue-flowers.png\n"
    expected = stylizer("photo.png", tiny_painter("blue flowers", seed=2), seed=2)
    assert mean_absolute_error(Image.open(result.out.strip()), expected) < 0.05


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "empty"),
        ([" "], "empty"),
        (["sea", "-n", 0], "from 1 to"),
        (["sea", "-n", 10**9], "from 1 to"),
        (["sea", "-n", 2, "-o", "a.png"], "give a directory"),
        (["sea", "-o", "a.pdf"], "cannot write .pdf"),
        (["sea", "-n", 2, "--seed", 2**32 - 1], "seed"),
        (["sea", "--model", "style"], "not 'paint'"),
        (["sea", "--save-base"], "no 64 px stage"),
        (["sea", "--size", "100x100"], "from 256 to 2048"),
        (["--image", "missing.png"], "no such file"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--upscale", "missing.png"], "no such file"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(cli, tiny_paint_model, arguments, cause):
    result = cli("paint", "--model", tiny_paint_model, *arguments)
    assert result.status != 0
    assert cause in result.err
    assert result.err.count("\n") == 1
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("options", "side", "dpi"), [(("--size", "1in"), 300, 300), (("--dpi", 150), 32, 150)])
def test_print_size_is_stored_and_repeated(paint, options, side, dpi):
    assert paint("snow", *options, "-o", "first.png").status == 0
    assert paint("--settings-from", "first.png", "-o", "second.png").status == 0
    for image in map(Image.open, ("first.png", "second.png")):
        assert image.size == (side, side)
        assert image.info["dpi"] == pytest.approx((dpi, dpi), abs=0.1)
    assert "dpi" in paint("snow", "--dpi", 0).err
