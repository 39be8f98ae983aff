import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from sfumato import Painter, SfumatoError
from sfumato.data.captions import CaptionConfig, generate_caption_variants
from sfumato.data.tags import predict_subjects
from sfumato.device import Runtime
from sfumato.diffusion.processes import AUGMENTATION_PROCESS
from sfumato.encoders.t5 import TextEncoder
from sfumato.media.tensors import from_uint8
from sfumato.rng import PerSampleGenerator
from sfumato.training.recipes import load_recipe
from sfumato.training.runs import prepare_cache, train_model
from sfumato.training.task import Batch
from sfumato.training.tasks.cascade import CascadeTask
from sfumato.training.tasks.paint import crop_with_framing

CPU = Runtime(torch.device("cpu"))
LATENT = ["model.denoiser.latent_size=4", "model.denoiser.widths=[16, 64, 64]", "model.denoiser.mlp_widths=[16, 16]"]
LATENT += ["model.denoiser.depths=[1, 1, 1]", "model.denoiser.embedding_dim=32", "paintings.crop_size=32"]
NARROW = ["model.denoiser.width=8", "model.denoiser.heads=1", "model.denoiser.head_width=8"]
PAPER = [*NARROW, "model.denoiser.blocks=[1, 0, 0, 0]", "model.defaults.steps=2", "train.batch_size=2"]
BASE = ["model.side=8", "paintings.crop_size=8", "paintings.resolution_range=[8, 8]"]
SHALLOW = ["model.denoiser.width=16", "model.denoiser.multipliers=[1, 1, 1]", "model.denoiser.blocks=[0, 0, 0]"]
SHALLOW += ["model.process.shift=-4"]  # text matters only at high noise


@pytest.fixture
def colors(tmp_path):
    (directory := tmp_path / "colors").mkdir()
    for color in ("red", "blue"):
        Image.new("RGB", (60, 40), color).save(directory / f"{color}.png")
        (directory / f"{color}.txt").write_text(color)
    return directory


@pytest.fixture
def load_tiny_recipe(paint_fixtures):
    text = [f"model.text.encoder={paint_fixtures / 't5'}", "model.text.tokens=12"]
    return lambda name, *overrides: load_recipe(name, [*text, "captions.variant_count=1", *overrides])


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("paint", [*LATENT, "loss.repa_weight=0", "tags=false"]), ("cascade-base", [*NARROW, *BASE, *SHALLOW])],
)
def test_model_learns_to_follow_its_captions(load_tiny_recipe, colors, tmp_path, name, overrides):
    schedule = ["train.batch_size=16", "train.warmup_steps=0", "train.ema_decay=0.5", "model.defaults.steps=4"]
    recipe = load_tiny_recipe(name, *overrides, *schedule, "train.learning_rate=0.01", "train.muon_lr=0.01")
    painter = Painter.from_pretrained(train_model(recipe, colors, tmp_path / "run", steps=100, device="cpu"), "cpu")
    means = [np.asarray(image).mean((0, 1)) for image in painter.batch(["red", "blue"] * 2, guidance=2)]
    assert [red > blue + 50 for red, _, blue in means] == [True, False] * 2
    assert [blue > red + 50 for red, _, blue in means] == [False, True] * 2


def test_fine_tuning_starts_from_the_model_and_uses_repa_and_tags(load_tiny_recipe, tiny_paint_model, colors, tmp_path):
    sizes = [
        "model.denoiser.widths=[8, 64, 64]",
        "model.denoiser.mlp_widths=[8, 8]",
        "model.denoiser.embedding_dim=384",
    ]
    recipe = load_tiny_recipe("paint", *LATENT, *sizes, f"autoencoder={tiny_paint_model}", "train.batch_size=2")
    tuned = train_model(recipe, colors, tmp_path / "run", steps=2, initial_model=str(tiny_paint_model), device="cpu")
    before, after = (Painter.from_pretrained(x).model.first.network.conv_out.weight for x in (tiny_paint_model, tuned))
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)
    assert "repa" in (tmp_path / "run" / "log.jsonl").read_text()
    records = prepare_cache(recipe, tmp_path / "run" / "cache", tmp_path, device="cpu")["paintings"].records.values()
    assert all(record["text"] in record["color_tags"].split(";") for record in records)
    assert {(record["source_width"], record["source_height"]) for record in records} == {("60", "40")}


def test_fine_tuning_a_model_of_format_1_is_refused(load_tiny_recipe, paint_fixtures, colors, tmp_path):
    recipe = load_tiny_recipe("paint", *LATENT, "tags=false")
    with pytest.raises(SfumatoError, match="format1/paint"):
        train_model(recipe, colors, tmp_path / "run", steps=1, initial_model=str(paint_fixtures / "latent"))


def test_framing_describes_the_crop():
    ramp = (torch.arange(64) + 0.5) / 64
    coordinates = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), torch.zeros(64, 64)])
    records = [{"source_width": "48", "source_height": "32", "genre": genre} for genre in ("", "portrait")] * 50
    crops, framing = crop_with_framing(coordinates.expand(100, -1, -1, -1), records, 32, PerSampleGenerator(range(100)))
    width, height = 2 * (crops[:, :2, 24, 24] - crops[:, :2, 8, 8]).abs().T
    sharpness = (48 * width * 32 * height).sqrt() / 32
    expected = torch.stack([1.5 * width / height, (width * height).sqrt(), sharpness.clamp(max=1)], 1).log()
    torch.testing.assert_close(framing, expected, atol=0.02, rtol=0)
    assert framing[1::2, 1].min() < math.log(0.55) < framing[::2, 1].min()


def test_subject_probes_tag_untitled_images_and_reach_the_captions():
    classes = torch.arange(1000) % 10
    features = torch.eye(10)[classes] + 0.05 * torch.randn(1000, 10, generator=torch.Generator().manual_seed(0))
    titles = ["" if index >= 700 else "Study of Kitten" if index % 10 == 3 else "Opus" for index in range(1000)]
    tags = predict_subjects(features, titles)
    assert [bool(each) for each in tags] == (classes == 3).tolist()
    record = {"text": "untitled", "subject_tags": ";".join(tags[993]), "tone_tags": "golden"}
    variants = " ".join(generate_caption_variants(record, CaptionConfig(variant_count=20)))
    assert "a cat" in variants
    assert "golden" in variants


def test_paper_stages_train_separately_and_sample_together(load_tiny_recipe, colors, tmp_path):
    large = ["model.side=32", "paintings.crop_size=32", "paintings.resolution_range=[32, 32]", "train.cache=false"]
    base, upscaler = (
        train_model(load_tiny_recipe(f"t2c-paper-{stage}", *PAPER, *sizes), colors, tmp_path / stage, steps=1)
        for stage, sizes in (("base", BASE), ("upscaler", large))
    )
    assert Painter.from_pretrained(base)("red").size == (8, 8)
    joined = Painter.from_pretrained(base, upscaler=upscaler)
    joined.model.save(tmp_path / "both", "card")
    assert Painter.from_pretrained(tmp_path / "both")("red").tobytes() == joined("red").tobytes()
    assert joined("red").size == (32, 32)
    with pytest.raises(SfumatoError, match="only an upscaler"):
        Painter.from_pretrained(upscaler)("red")
    with pytest.raises(SfumatoError, match="takes 8 x 8 px"):
        joined.upscale(colors / "red.png")
    with pytest.raises(SfumatoError, match="base of 64 px"):
        Painter.from_pretrained(base, upscaler="cascade")


def test_text_dropout_and_augmentation_match_the_conditions(load_tiny_recipe, colors, tmp_path):
    recipe = load_tiny_recipe("t2c-paper-upscaler", "model.side=16", "paintings.crop_size=16", "train.cache=true")
    batch = Batch.load(prepare_cache(recipe, colors, tmp_path / "cache", device="cpu"), range(1000))
    *_, text, _, condition, log_snr = CascadeTask(recipe, CPU).build_examples(batch)
    assert (~text.flatten(1).any(1)).float().mean() == pytest.approx(0.1, abs=0.03)
    assert (log_snr > AUGMENTATION_PROCESS.get_level(0.3).time).float().mean() == pytest.approx(0.3, abs=0.05)
    alpha, sigma = (each.sigmoid().sqrt().view(-1, 1, 1, 1) for each in (log_snr, -log_snr))
    noise = (condition - alpha * from_uint8(batch.read_columns()["pixels"])) / sigma
    assert noise.std() == pytest.approx(1, abs=0.02)


def test_cached_captions_follow_edits_and_outlast_their_directory(load_tiny_recipe, captioned, tmp_path, monkeypatch):
    recipe, cache = load_tiny_recipe("cascade-base"), tmp_path / "cache"
    directory = captioned([{"text": "a cat", "squashed": True}])
    cat, dog = TextEncoder(recipe.model.text, CPU).encode(["a cat", "a large dog"])

    def assert_first_sample(data, expected_text, is_squashed):
        columns = prepare_cache(recipe, data, cache, device="cpu")["paintings"].read_samples(range(1))
        torch.testing.assert_close(columns["text"][0], expected_text, atol=2e-3, rtol=0)
        assert columns["squashed"].item() == is_squashed

    assert_first_sample(directory, cat, True)
    (directory / "metadata.jsonl").write_text(json.dumps({"file_name": "art0.png", "text": "A LARGE DOG"}))
    assert_first_sample(cache, dog, False)
    shutil.rmtree(directory)
    monkeypatch.setattr(TextEncoder, "encode", None)
    assert_first_sample(cache, dog, False)
