import json

import pytest
import torch

from sfumato.models.autoencoder import DecoderConfig, DistilledAutoencoder, DistilledAutoencoderConfig
from sfumato.storage.style_model import StyleModel, build_denoiser
from sfumato.training.recipes import load_recipe
from sfumato.training.runs import train_model

PAINTINGS = ["paintings.crop_size=32", "paintings.resolution_range=[48, 64]"]
PHOTOS = ["photos.crop_size=32", "photos.resolution_range=[48, 64]", "photos.crop_count=1"]
COMMON = [*PAINTINGS, "train.batch_size=4", "train.warmup_steps=0", "train.finetune_crop_count=0"]
RESOLUTIONS = ["model.resolution_range=[32, 64]", "model.style_resolution=32", "model.defaults.steps=1"]
IMMEDIATE_ADVERSARY = ["loss.adversarial_start_step=0", "loss.adversarial_ramp_steps=0"]
ARTFUSION = [*PHOTOS, *RESOLUTIONS, "model.denoiser.widths=[64]", "model.denoiser.embedding=8", "model.vgg_stages=1"]
TINY_OVERRIDES = {
    "style": [
        *PHOTOS,
        *RESOLUTIONS,
        "model.denoiser.widths=[8, 64, 8]",
        "model.denoiser.down_depths=[1, 1]",
        "model.denoiser.up_depths=[1, 1]",
        "model.denoiser.embedding_dim=8",
    ],
    "one-pass": [
        *PHOTOS,
        *IMMEDIATE_ADVERSARY,
        "model.one_step.decoder.widths=[8, 8, 8]",
        "loss.dino_adversarial=0",
        "decoder_warmup_steps=1",
        "teacher_steps=2",
        "train.batch_size=2",
    ],
    "autoencoder": [*IMMEDIATE_ADVERSARY, "model.encoder_widths=[4, 4, 4]", "model.decoder.widths=[8, 8, 8]"],
    "super-resolution": [*IMMEDIATE_ADVERSARY, "model.widths=[8, 8]", "model.depth=1", "loss.perceptual=0"],
    "artfusion-small": ARTFUSION,
    "artfusion-paper": ARTFUSION,
}


@pytest.fixture(autouse=True)
def limit_validation_to_one_epoch(monkeypatch):
    monkeypatch.setattr("sfumato.training.task.VALIDATION_EPOCH_LIMIT", 1)


@pytest.fixture(scope="session")
def tiny_teacher(tmp_path_factory):
    """The directory of a style model with random weights, which is also a source of a tiny autoencoder."""
    directory, config = tmp_path_factory.mktemp("teacher"), load_recipe("style", COMMON + TINY_OVERRIDES["style"]).model
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        autoencoder_config = DistilledAutoencoderConfig(encoder_widths=(4, 4, 4), decoder=DecoderConfig((8, 8, 8)))
        model = StyleModel(config, DistilledAutoencoder(autoencoder_config), build_denoiser(config))
        for parameter in [*model.denoiser.parameters(), *model.autoencoder.parameters()]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    model.save(directory, "card")
    return directory


@pytest.fixture(scope="session")
def get_tiny_overrides(tiny_teacher):
    """Returns the `--set` values that shrink a bundled recipe."""
    keys = {
        "style": "autoencoder",
        "artfusion-small": "autoencoder",
        "one-pass": "teacher",
        "super-resolution": "base_model",
    }
    return lambda name: [*COMMON, *TINY_OVERRIDES[name], *([f"{keys[name]}={tiny_teacher}"] if name in keys else [])]


@pytest.fixture
def run_training(make_image_directory, tmp_path, get_tiny_overrides):
    """Trains a shrunk recipe on six images into tmp_path / name, and returns the model directory."""
    paintings, photos = make_image_directory("art", 6), make_image_directory("photos", 2, 50)

    def run(name, *overrides, recipe="style", **options):
        options = {"device": "cpu"} | ({"photos": photos} if recipe == "one-pass" else {}) | options
        loaded = load_recipe(recipe, [*get_tiny_overrides(recipe), *overrides])
        return train_model(loaded, paintings, tmp_path / name, **options)

    return run


@pytest.fixture(scope="session")
def read_log():
    return lambda model: [json.loads(line) for line in (model.parent / "log.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def read_state():
    """Returns the float32 weights and their moving average from the checkpoint beside a model directory."""
    return lambda model: [torch.load(model.parent / "checkpoint.pt")[key] for key in ("network", "ema")]
