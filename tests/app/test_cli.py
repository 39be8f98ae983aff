import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from sfumato import Layer, Stylizer
from sfumato.app.cli.style_arguments import split_weight
from sfumato.media.writing import read_metadata
from sfumato.pipelines.style_transfer import StyleTransfer
from sfumato.storage.catalog import DEFAULT_MODEL
from sfumato.storage.model_directory import read_settings

FAST = ("--steps", 0)  # colour transfer only


@pytest.fixture
def cli(cli, stylizer, monkeypatch, make_image):
    """The command line in a directory with photo.png and mask.png. The default model is loaded once."""
    load_model = Stylizer.from_pretrained
    default = (DEFAULT_MODEL, None)
    monkeypatch.setattr(Stylizer, "from_pretrained", lambda *args: stylizer if args == default else load_model(*args))
    make_image().save("photo.png")
    Image.linear_gradient("L").save("mask.png")
    return cli


def run_process(*arguments, **options):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | options.pop("env", {})
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, **options)


def get_stored_styles(path):
    return [(style["style"], style["mask"], style.get("crop")) for style in read_metadata(path)["styles"]]


def test_help_does_not_import_torch():
    result = run_process("-X", "importtime", "-m", "sfumato", "--help", text=True, check=True)
    assert "stylize" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


def test_pipe_needs_no_network_and_no_extra(tmp_path, stylizer, make_image, mean_absolute_error):
    make_image().save(photo := io.BytesIO(), "PNG")
    command = ["-X", "importtime", "-m", "sfumato", "stylize", "-", "--style", "monet", "--brush", 4, "-o", "-"]
    environment = {"HF_HUB_CACHE": str(tmp_path / "empty"), "TMPDIR": str(tmp_path)}
    result = run_process(*command, "--device", "cpu", input=photo.getvalue(), cwd=tmp_path, env=environment, check=True)
    assert mean_absolute_error(Image.open(io.BytesIO(result.stdout)), stylizer(make_image(), "monet", brush=4)) < 0.05
    assert list(tmp_path.iterdir()) == []
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "torch" in imported
    assert not imported & {"accelerate", "av", "cv2", "diffusers", "huggingface_hub", "rich", "sympy", "transformers"}
    assert ("sfumato.storage.format1" in imported) == (read_settings(DEFAULT_MODEL)["format"] == 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.jpg"], "no such file"),
        (["missing\x1b[2J.jpg"], r"missing\x1b[2J.jpg"),
        (["text.jpg"], "not an image"),
        (["cut.jpg"], "truncated"),
        (["photo.png", "--style", "monte"], "did you mean monet"),
        (["photo.png", "--style", "klee:-1"], "weight"),
        (["photo.png", *["--style", "klee"] * 500], "at most 32 styles"),
        (["photo.png", "--model", "nowhere"], "no model 'nowhere'"),
        (["photo.png", "--model", "autoencoder"], "not 'style'"),
        (["photo.png", "--steps", "many"], "--steps"),
        (["photo.png", "--size", "0"], "size cannot be 0"),
        (["photo.png", "--size", "50000"], "megapixels"),
        (["photo.png", "--size", "3 feet"], "--size takes"),
        (["photo.png", "--size", "3cm", "--dpi", "nan"], "--dpi must be"),
        (["photo.png", "--dpi", "0"], "dpi cannot be 0"),
        (["photo.png", "--strength", "2"], "strength cannot be 2"),
        (["photo.png", "--crop", "0,0,1"], "--crop takes"),
        (["photo.png", "--crop", "10,10,90,90"], "fractions from 0 to 1"),
        (["photo.png", "--device", "toaster"], "toaster"),
        (["photo.png", "--style", "ink", "--mask", "mask.png", "--mask", "mask.png"], "directly after its --style"),
        (["photo.png", "--settings-from", "mask.png"], "holds no settings"),
        (["photo.png", "-o", "a.pdf"], "cannot write .pdf"),
        (["photo.png", "-o", "text.jpg"], "--overwrite"),
        (["photo.png", "-o", "photo.png", "--overwrite"], "its own input"),
        (["photo.png", "--mask", "mask.png", "-o", "mask.png", "--overwrite"], "its own input"),
        (["photo.png", "-o", "photo.png/a.png", *FAST], "cannot write"),
        (["photo.png", "cut.jpg", "-o", "a.png"], "give a directory"),
        (["photo.png", "cut.jpg", "-o", "-"], "the one file stdout"),
        (["photo.png", "-o", "-", "--json"], "give only one"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(cli, example, arguments, cause):
    Path("cut.jpg").write_bytes(example.read_bytes()[:9000])
    Path("text.jpg").write_text("hello")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("stylize", "--style", "monet", *arguments)
    assert result.status != 0
    assert cause in result.err
    assert result.err.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_size_that_the_format_cannot_hold_is_refused_before_painting(cli, monkeypatch):
    monkeypatch.setattr(StyleTransfer, "paint", None)
    assert "at most 16383 px" in cli("stylize", "photo.png", "--style", "ink", "--size", 16384, "-o", "a.webp").err


def test_weight_of_a_lone_style_points_to_strength(cli):
    assert "--strength" in cli("stylize", "photo.png", "--style", "monet:0.5").err


def test_mask_and_crop_belong_to_the_preceding_style(cli, stylizer, make_image):
    make_image(1).save("art.png")
    styles = ["--style", "ink", "--style=art.png", "--crop", "0,25%,0.5,100%", "--seed", 0, "--mask", "mask.png"]
    assert cli("stylize", "photo.png", *styles, *FAST, "-o", "a.png").status == 0
    assert get_stored_styles("a.png") == [("ink", None, None), ("art.png", "mask.png", [0, 0.25, 0.5, 1])]
    expected = stylizer("photo.png", ["ink", Layer("art.png", mask="mask.png", crop=(0, 0.25, 0.5, 1))], steps=0)
    assert Image.open("a.png").tobytes() == expected.tobytes()


def test_mask_belongs_to_a_preceding_prompt(cli, stylizer, monkeypatch):
    monkeypatch.setattr(stylizer, "imagine_style", lambda prompt, seed: stylizer.encode_style("klee"))
    assert cli("stylize", "photo.png", "--prompt", "A map", "--mask", "mask.png", "--style", "ink", *FAST).status == 0
    assert get_stored_styles("photo-painted-ink+a-map.png") == [("ink", None, None), ("klee", "mask.png", None)]


def test_mask_may_precede_only_a_lone_style(cli):
    command = ["stylize", "photo.png", *FAST, "-o", "a.png", "--mask", "mask.png", "--style", "ink"]
    assert "no style of its own" in cli(*command, "--style", "klee").err
    assert cli(*command).status == 0
    assert get_stored_styles("a.png") == [("ink", "mask.png", None)]


def test_second_run_reports_what_is_done(cli):
    command = ["stylize", "photo.png", "--style", "monet", *FAST, "-o", "a.jpg"]
    assert [cli(*command).out for _ in range(2)] == ["a.jpg\n", "a.jpg (done already)\n"]
    for change in (["--keep-color"], ["--dpi", 72]):
        result = cli(*command, *change)
        assert (result.status, "other settings" in result.err) == (1, True)


def test_json_has_a_line_for_each_input_and_a_bad_file_stops_nothing(cli):
    Path("in").mkdir()
    Path("in/0.jpg").touch()
    shutil.copy("photo.png", "in/a.png")
    for status in ("painted", "kept"):  # in the second run, the output lies among the inputs
        result = cli("stylize", "in", "--style", "monet", *FAST, "-o", "in/out", "--json")
        failed, done = map(json.loads, result.out.splitlines())
        assert (result.status, failed["status"], "0.jpg" in failed["problem"]) == (1, "failed", True)
        assert done == {"source": "in/a.png", "target": "in/out/a-painted-monet.png", "status": status, "problem": None}


def test_name_that_the_console_cannot_encode_stops_nothing(cli, monkeypatch):
    shutil.copy("photo.png", "葛.png")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli("stylize", "葛.png", "photo.png", "--style", "ink", *FAST).status == 0
    assert console.buffer.getvalue().split() == [rb"\u845b-painted-ink.png", b"photo-painted-ink.png"]


def test_bad_standard_input_is_named_stdin(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"text")))
    assert cli("stylize", "-", "--style", "ink").err.startswith("Error: stdin is not an image")


@pytest.mark.parametrize(
    ("options", "width", "dpi"),
    [(["--size", "2in", "--dpi", 100], 200, 100), (["--size", "25.4mm"], 300, 300), (["--dpi", 150], 96, 150)],
)
def test_physical_size_and_dpi(cli, options, width, dpi):
    assert cli("stylize", "photo.png", "--style", "ink", *FAST, *options, "-o", "a.jpg").status == 0
    assert (Image.open("a.jpg").width, Image.open("a.jpg").info["dpi"]) == (width, (dpi, dpi))


def test_stored_settings_repeat_an_output_and_can_be_overridden(cli, make_image):
    Path("old").mkdir()
    make_image(1).save("old/art.png")
    styles = ["--style", "ink:2", "--style", "old/art.png", "--mask", "mask.png", "--crop", "0,0,1,0.5"]
    options = ["--seed", 7, "--brush", 6, "--strength", 0.8, "--keep-color", "--size", 80, "--detail-mask", "mask.png"]
    assert cli("stylize", "photo.png", *styles, *options, "-o", "old/a.png").status == 0
    repeat = ["stylize", "photo.png", "--settings-from", "old/a.png"]
    assert cli(*repeat, "-o", "b.png").status == 0
    assert Image.open("b.png").tobytes() == Image.open("old/a.png").tobytes()
    assert cli(*repeat, "--seed", 0, "--no-keep-color", "--style", "klee", *FAST, "-o", "c.png").status == 0
    assert [read_metadata("c.png")[key] for key in ("seed", "keep_color", "size")] == [0, False, 80]
    assert get_stored_styles("c.png") == [("klee", None, None)]


def test_styles_grid_has_a_row_for_each_photo_and_a_column_for_each_style(cli, stylizer, make_image):
    make_image(1, (64, 96)).save("tall.png")
    result = cli("grid", "styles", "photo.png", "tall.png", "--style", "ink", "--style", "klee", "--size", 96, *FAST)
    sheet = Image.open(result.out.strip())
    for row, photo in enumerate(map(Image.open, ["photo.png", "tall.png"])):
        for column, expected in enumerate([photo, *(stylizer(photo, style, steps=0) for style in ("ink", "klee"))]):
            left, top = 100 * column + (96 - photo.width) // 2, row * sheet.height // 2 + (96 - photo.height) // 2
            assert sheet.crop((left, top, left + photo.width, top + photo.height)).tobytes() == expected.tobytes()
    assert "takes one photo" in cli("grid", "steps", "photo.png", "tall.png", "--style", "ink").err


def test_style_is_saved_and_used_with_a_weight(cli, make_image):
    make_image().save("Été [1].png")
    assert cli("styles", "save", "Été [1].png").out == "Été [1].style\n"
    styles = ["--style", "Été [1].style:2", "--style", "ink"]
    assert cli("stylize", "photo.png", *styles, *FAST, "-o", "out.webp").status == 0
    assert read_metadata("out.webp")["styles"][0] == {"style": "Été [1].style", "weight": 2, "mask": None}


def test_weight_is_split_off_only_where_it_is_one(tmp_path):
    (file := tmp_path / "take:2").touch()
    assert split_weight("monet:0.5") == ("monet", 0.5)
    assert split_weight(r"C:\art\a.jpg") == (r"C:\art\a.jpg", 1)
    assert split_weight(str(file)) == (str(file), 1)


def test_styles_are_listed_with_credit(cli):
    assert "Claude Monet" in cli("styles", "list").out
    rows = map(json.loads, cli("styles", "list", "--json").out.splitlines())
    assert {row["name"]: row["artist"] for row in rows}["monet"] == "Claude Monet"


@pytest.mark.parametrize(("words", "expected"), [("stylize --style ho", "hokusai homer"), ("grid --str", "--strength")])
def test_shell_completion(cli, monkeypatch, words, expected):
    for name, value in {"_SFUMATO_COMPLETE": "complete_bash", "COMP_WORDS": f"sfumato {words}"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
    assert cli().out.split() == expected.split()


def test_missing_extra_names_its_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    for name in [name for name in sys.modules if name.startswith("sfumato.training")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("sfumato.training", raising=False)
    result = cli("train", "autoencoder", "--data", ".", "-o", "run")
    assert result.err == 'Error: this command needs the train extra: pip install "sfumato[train]"\n'
