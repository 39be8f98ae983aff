"""The recipes that train the networks of format 1, through the command line."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from sfumato import Painter, Stylizer
from sfumato.device import Runtime
from sfumato.encoders import dino
from sfumato.encoders.t5 import TextConfig, TextEncoder
from sfumato.storage.format1.motifs import MotifEmbedding
from sfumato.storage.model_directory import locate_weights
from sfumato.training.format1.paint import assign_motifs, fit_motifs
from sfumato.training.recipes import load_recipe

SCHEDULE = ["train.batch=2", "train.warmup_steps=0", "train.finetune_views=0"]
CROPS = ["paintings.crop=64", "paintings.sides=[64, 64]", "photos.crop=64", "photos.sides=[64, 64]", "photos.count=1"]


@pytest.fixture
def run_command(cli):
    def run(*arguments, overrides):
        result = cli(*arguments, "--device", "cpu", *(f"--set={override}" for override in [*SCHEDULE, *overrides]))
        assert result.status == 0, result.err

    return run


def measure_weight_change(initial_model, name):
    initial, trained = (load_file(locate_weights(source, name)) for source in (initial_model, "run"))
    assert initial.keys() == trained.keys()
    return max(float((initial[key] - trained[key]).abs().max()) for key in initial)


@pytest.mark.parametrize("is_source_removed", [False, True])
def test_style_fine_tunes_from_a_prepared_cache(run_command, make_image_directory, make_image, is_source_removed):
    paintings, photos = make_image_directory("paintings", 2), make_image_directory("photos", 2, 2)
    options = ["--from", "style"] * is_source_removed
    run_command("prepare", "style", "--data", paintings, "--photos", photos, *options, "-o", "cache", overrides=CROPS)
    if is_source_removed:
        shutil.rmtree(paintings)
    run_command("train", "style", "--data", "cache", "--from", "style", "--steps", 2, "-o", "run", overrides=CROPS)
    assert 0 < measure_weight_change("style", "denoiser") < 0.01
    assert Stylizer.from_pretrained("run/model", "cpu")(make_image(), make_image(1), steps=1).size == make_image().size


def test_finisher_fine_tunes_and_keeps_its_teacher(run_command, make_image_directory, make_image):
    data = ["--data", make_image_directory("paintings", 2), "--photos", make_image_directory("photos", 2, 2)]
    run_command("train", "finisher", *data, "--from", "one-pass", "--steps", 2, "-o", "run", overrides=CROPS)
    assert 0 < measure_weight_change("one-pass", "finisher") < 0.01
    assert measure_weight_change("style", "denoiser") == 0
    assert Stylizer.from_pretrained("run", "cpu")(make_image(), make_image(1)).size == make_image().size


def test_paint_fine_tunes_and_resumes_without_an_initial_model(run_command, captioned, paint_fixtures, monkeypatch):
    class RandomFeatures(torch.nn.Module):
        def forward(self, images, grid_size):
            return torch.randn(len(images), 1 + grid_size**2, dino.WIDTH)

    monkeypatch.setattr(dino, "Dino", RandomFeatures)
    records = [{"text": "red"}, {"text": "red", "subject_tags": "blue"}]
    initial_model, data = paint_fixtures / "latent", captioned(records)
    config = json.loads((initial_model / "config.json").read_text())["model"]["first"]
    size, encoder = 32 * config["grid"], config["text"]["encoder"]
    overrides = [f"model.denoiser.{key}={value}" for key, value in config["denoiser"].items()]
    overrides += [f"model.grid={config['grid']}", f"paintings.crop={size}", f"paintings.sides=[{size}, {size}]"]
    overrides += [f"autoencoder={initial_model}", f"model.text.encoder={encoder}", "model.defaults.steps=1"]
    for options in (["--from", initial_model, "--steps", 1], ["--steps", 2]):
        run_command("train", "paint", "--data", data, *options, "-o", "run", overrides=overrides)
    assert 0 < measure_weight_change(initial_model, "denoiser") < 0.01
    lexicon = load_file("run/model/lexicon.safetensors")
    token_ids = TextEncoder(TextConfig(encoder), Runtime.from_device("cpu")).tokenize(["red", "red blue"])
    assert lexicon["sizes"].sum() == 2
    assert lexicon["entries"][:, 0].tolist() == sorted(token for ids in token_ids for token in set(ids))
    assert min(Painter.from_pretrained("run", "cpu")("red").size) >= size


def test_decoder_changes_only_the_autoencoder(run_command, captioned, paint_fixtures):
    base_model, data = paint_fixtures / "latent", captioned([{"text": "red"}, {"text": "blue"}])
    overrides = [f"painter={base_model}", "polish.pool=2", "paintings.crop=32", "train.learning_rate=0.002"]
    run_command("train", "decoder", "--data", data, "--steps", 2, "-o", "run", overrides=overrides)
    assert 0 < measure_weight_change(base_model, "autoencoder") < 0.01
    assert measure_weight_change(base_model, "denoiser") == 0
    assert Painter.from_pretrained("run", "cpu")("red") != Painter.from_pretrained(base_model, "cpu")("red")


def test_a_current_initial_model_selects_the_current_recipe(tiny_paint_model, tiny_teacher):
    assert load_recipe("paint", initial_model=str(tiny_paint_model)) == load_recipe("paint")
    assert load_recipe("style", initial_model=str(tiny_teacher)) == load_recipe("style")


def test_motifs_separate_two_clusters():
    generator, embedding = torch.Generator().manual_seed(0), MotifEmbedding(2, 4, 4)
    centers = torch.randn(2, dino.WIDTH, generator=generator)
    features = centers.repeat(10, 1) + 0.1 * torch.randn(20, dino.WIDTH, generator=generator)
    fit_motifs(embedding, features, generator)
    assert assign_motifs(embedding, features).tolist() in ([0, 1] * 10, [1, 0] * 10)
