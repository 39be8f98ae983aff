"""Recipes, caches and checkpoints of format 1.

format1-runs.tar.xz holds the recipes of versions 0.1.0 and 0.6.0, and runs that each version trained for one step
on the synthetic images in art/, with the overrides below. The runs `artfusion` and `cascade` lack their model/.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from sfumato import SfumatoError
from sfumato.encoders.t5 import TextEncoder
from sfumato.storage.autoencoders import open_autoencoder
from sfumato.storage.paint_model import read_default_sampling
from sfumato.training.recipes import load_recipe
from sfumato.training.runs import prepare_cache, train_model

COMMON = ["train.batch=2", "train.weight_decay=0", "model.defaults.steps=1"]
ARTFUSION = [*COMMON, "paintings.crop=32", "paintings.sides=[32, 40]", "photos.crop=32", "photos.sides=[32, 40]"]
ARTFUSION += ["model.style_stages=1", "model.denoiser.embedding=8", "autoencoder=0.1.0/autoencoder"]
ARTFUSION += ["model.denoiser.widths=[32]", "model.denoiser.sinusoids=8"]
CASCADE = [*COMMON, "model.side=8", "paintings.crop=8", "paintings.sides=[8, 8]", "model.denoiser.width=8"]
CASCADE += ["model.denoiser.multipliers=[1, 2]", "model.denoiser.blocks=[0, 0]", "model.text.encoder=t5"]
CASCADE += ["model.denoiser.attention=[false, false]", "model.denoiser.heads=1", "model.denoiser.head_width=8"]
STYLE = [*ARTFUSION[:-2], "model.denoiser.widths=[4, 4]", "model.denoiser.blocks=[1, 1, 1]"]
FINISHER = [*COMMON, "paintings.crop=64", "paintings.sides=[64, 64]", "photos.crop=64", "photos.sides=[64, 64]"]
FINISHER += ["photos.count=1", "model.finisher.widths=[4, 4]", "stylizer=0.6.0/style"]
RESUMABLE_RUNS = [
    ("0.1.0/artfusion", "artfusion-small", ARTFUSION),
    ("0.6.0/artfusion", "0.6.0/recipes/artfusion-small.toml", ARTFUSION),
    ("0.6.0/cascade", "0.6.0/recipes/cascade-base.toml", CASCADE),
]


@pytest.fixture(autouse=True)
def extract_fixtures(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format1-runs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("run", "recipe", "overrides"), RESUMABLE_RUNS)
def test_a_run_resumes_with_its_weights_optimizer_state_and_cache(run, recipe, overrides):
    run, recipe = Path(run), load_recipe(recipe, overrides)
    expected, cached = torch.load(run / "checkpoint.pt"), set(run.glob("cache/**/*.npy"))
    train_model(recipe, Path("art"), run, steps=1, device="cpu")
    actual = torch.load(run / "checkpoint.pt")
    assert (actual["format"], actual["step"]) == (2, 1)
    torch.testing.assert_close([actual["network"], actual["ema"]], expected["parts"][:2], atol=0, rtol=0)
    optimizer_states = (
        [x["state"] for x in optimizers] for optimizers in (actual["optimizers"], expected["parts"][2:])
    )
    torch.testing.assert_close(*optimizer_states, atol=0, rtol=0)
    assert set(run.glob("cache/**/*.npy")) == cached
    assert json.loads((run / "cache" / "index.json").read_text())["format"] == 2
    assert "2 steps" in (train_model(recipe, Path("art"), run, steps=2, device="cpu") / "README.md").read_text()


@pytest.mark.parametrize(
    ("run", "options", "overrides"),
    [("0.1.0/style", [], STYLE), ("0.6.0/style", [], STYLE), ("0.6.0/finisher", ["--photos", "art"], FINISHER)],
)
def test_a_run_of_a_format1_network_resumes(run, options, overrides, cli):
    expected = torch.load(f"{run}/checkpoint.pt")["parts"]
    options = [*options, *(f"--set={override}" for override in overrides), "--data", "art", "--device", "cpu"]
    result = cli("train", Path(run).name, *options, "--steps", 2, "-o", run)
    assert result.status == 0, result.err
    actual = torch.load(f"{run}/checkpoint.pt")
    assert {int(state["step"]) for state in actual["optimizers"][0]["state"].values()} == {2}
    torch.testing.assert_close(actual["network"], expected[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("version", ["0.1.0", "0.6.0"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batch_size=4", "train.batch_size = 2, not 4"),
        ("train.ema=0.5", "train.ema_decay = 0.999, not 0.5"),
        ("paintings.top=0.5", "paintings.max_top_fraction = 1.0, not 0.5"),
        ("model.style_resolution=64", "model.style_resolution = 256, not 64"),
        ("autoencoder=autoencoder", "add --set autoencoder="),
    ],
)
def test_renamed_and_added_keys_are_checked_on_resuming(version, override, message):
    with pytest.raises(SfumatoError, match=message):
        train_model(load_recipe("artfusion-small", [*ARTFUSION, override]), Path("art"), Path(version, "artfusion"))


@pytest.mark.parametrize(("run", "recipe", "overrides"), RESUMABLE_RUNS)
def test_a_cache_opens_unchanged_without_its_source(run, recipe, overrides, monkeypatch):
    cache = Path(run, "cache")
    shutil.rmtree("art")
    monkeypatch.setattr(TextEncoder, "encode", None)
    files = {path: path.read_bytes() for path in cache.rglob("*.*")}
    dataset = prepare_cache(load_recipe(recipe, overrides), cache, cache, device="cpu")["paintings"]
    assert {len(column.unique(dim=0)) for column in dataset.read_samples(range(3)).values()} <= {1, 3}
    assert dataset.image_count == 3
    assert {path: path.read_bytes() for path in cache.rglob("*.*")} == files


@pytest.mark.parametrize("run", ["0.1.0/autoencoder", "0.6.0/autoencoder"])
def test_a_retired_run_points_to_its_model_and_is_left_unchanged(run):
    checkpoint = Path(run, "checkpoint.pt").read_bytes()
    with pytest.raises(SfumatoError, match=r"retired network.*model, which still opens") as error:
        train_model(load_recipe("style"), Path("art"), Path(run))
    assert "upgrade" not in str(error.value)
    assert Path(run, "checkpoint.pt").read_bytes() == checkpoint
    assert open_autoencoder(run).encode(torch.zeros(1, 3, 16, 16)).shape == (1, 4, 2, 2)


def test_recipe_files_load_or_name_their_replacement():
    for name in ("artfusion-paper", "artfusion-small"):
        assert (
            load_recipe(f"0.1.0/recipes/{name}.toml") == load_recipe(f"0.6.0/recipes/{name}.toml") == load_recipe(name)
        )
    for name in ("t2c-paper-base", "t2c-paper-upscaler"):
        assert load_recipe(f"0.6.0/recipes/{name}.toml") == load_recipe(name)
    assert load_recipe("0.6.0/recipes/cascade-upscaler.toml").max_augmentation == 0.08
    for name in ("style", "finisher", "decoder"):
        assert load_recipe(f"0.6.0/recipes/{name}.toml") == load_recipe(f"format1/{name}")
    old_defaults = [f"model.defaults.{x}" for x in ("guidance=3.5", "autoguidance=1", "focus=2", "guided_fraction=1")]
    assert load_recipe("0.6.0/recipes/paint.toml") == load_recipe("format1/paint", old_defaults)
    assert load_recipe("format1/paint").model.defaults == read_default_sampling("paint")
    with pytest.raises(SfumatoError, match="copy of the recipe 'autoencoder'"):
        load_recipe("0.6.0/recipes/autoencoder.toml")


def test_the_overrides_in_the_manual_of_0_6_0_still_apply():
    old = ["batch", "micro_batch", "muon_rate", "decay_share", "ema", "balance", "finetune_rate", "finetune_views"]
    train = load_recipe("style", [f"train.{key}=1" for key in old]).train
    assert (train.batch_size, train.micro_batch_size, train.muon_lr, train.lr_decay_fraction) == (1, 1, 1, 1)
    assert (train.ema_decay, train.balance_column, train.finetune_lr_scale, train.finetune_crop_count) == (1, "1", 1, 1)
    assert load_recipe("style", ["model.denoiser.widths=[96, 192]"]).model.denoiser.widths == (96, 192, 192)
    assert load_recipe("one-pass", ["stylizer=mine"]).teacher == "mine"
    assert load_recipe("paint", ["captions.wordings=2"]).captions.variant_count == 2
