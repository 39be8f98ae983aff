import json

import pytest
import torch
from safetensors.torch import save_file

from sfumato import SfumatoError, Style, Stylizer
from sfumato.storage.catalog import read_credits
from sfumato.storage.model_directory import FORMAT
from sfumato.storage.style_file import open_style
from sfumato.storage.style_model import StyleModel


@pytest.fixture
def model_copy(random_stylizer, tmp_path):
    random_stylizer.model.save(tmp_path / "model", "card")
    return tmp_path / "model"


def test_a_saved_model_paints_the_same(random_stylizer, model_copy, make_image, mean_absolute_error):
    loaded = Stylizer(StyleModel.load(model_copy), random_stylizer.runtime)
    for steps in (1, 2):
        actual, expected = (model(make_image(), "monet", steps=steps, brush=8) for model in (loaded, random_stylizer))
        assert mean_absolute_error(actual, expected) < 1


def test_a_later_format_is_refused(model_copy):
    (model_copy / "config.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(SfumatoError, match="upgrade Sfumato"):
        StyleModel.load(model_copy)


def test_damaged_and_missing_weights_are_named(model_copy):
    weights = model_copy / "one_step.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(SfumatoError, match=r"one_step\.safetensors is damaged"):
        StyleModel.load(model_copy)
    weights.unlink()
    with pytest.raises(SfumatoError, match=r"one_step\.safetensors is missing"):
        StyleModel.load(model_copy)


def test_a_painting_and_its_saved_style_paint_alike_without_vgg(
    random_stylizer, make_image, mean_absolute_error, tmp_path, monkeypatch
):
    stylizer = random_stylizer
    monkeypatch.setattr("sfumato.pipelines.style_encoding._load_vgg", None)
    stylizer.encode_style(make_image(1)).save(tmp_path / "mine.style")
    actual, expected = (stylizer(make_image(), style, brush=4) for style in (tmp_path / "mine.style", make_image(1)))
    assert mean_absolute_error(actual, expected) == 0


def test_foreign_and_later_style_files_are_refused(tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "a.style")
    with pytest.raises(SfumatoError, match="not a saved style"):
        Style.load(tmp_path / "a.style")
    save_file({"x": torch.ones(1)}, tmp_path / "b.style", {"sfumato_style": "2"})
    with pytest.raises(SfumatoError, match="upgrade Sfumato"):
        Style.load(tmp_path / "b.style")


def test_built_in_styles_hold_latents_and_no_image():
    styles = list(map(Style.built_in, read_credits()))
    assert len(styles) == 16
    assert all(style.source is None and style.tensors["latents"].shape[0] == 4 for style in styles)


def test_a_file_takes_precedence_over_a_built_in_name(make_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_image().save("monet", "PNG")
    assert open_style("monet").source is not None
