import threading

import filelock
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sfumato import SfumatoError, Stylizer
from sfumato.data.datasets import CachedDataset
from sfumato.device import Runtime
from sfumato.training.tasks.style import StyleTask

FROZEN = ["train.learning_rate=0", "train.muon_lr=0"]


def test_training_lowers_the_loss_and_writes_the_run_directory(
    run_training, read_log, make_image_directory, make_image
):
    model = run_training("run", "train.learning_rate=0.02", steps=20, validation=make_image_directory("held", 16, 70))
    before, after = (line["validation"]["denoising"] for line in read_log(model))
    assert after < 0.9 * before
    assert [path.name for path in (model.parent / "samples").iterdir()] == ["0000020.jpg"]
    assert all(text in (model / "README.md").read_text() for text in ("20 steps", f"{after:.4f}"))
    events = EventAccumulator(str(model.parent / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("training/denoising")] == list(range(1, 21))
    assert [event.value for event in events.Scalars("validation/denoising")] == pytest.approx([before, after])
    assert events.Images("samples")
    assert Stylizer.from_pretrained(model)(make_image(), make_image(1)).size == (96, 64)


def test_validation_uses_the_same_noise_each_time(run_training, read_log, make_image_directory):
    before, after = read_log(run_training("run", *FROZEN, steps=1, validation=make_image_directory("held", 1, 70)))
    assert before["validation"] == after["validation"]


def test_a_resumed_adversarial_run_reaches_the_same_weights(run_training, read_log, read_state):
    overrides = "train.lr_decay_fraction=0", "decoder_warmup_steps=0", "train.batch_size=1"
    expected = run_training("uninterrupted", *overrides, recipe="one-pass", steps=2)
    for steps in (1, 2):
        actual = run_training("resumed", *overrides, recipe="one-pass", steps=steps)
    assert [line["step"] for line in read_log(actual)] == [1, 2]
    torch.testing.assert_close(read_state(actual), read_state(expected), atol=0, rtol=0)


def test_a_time_budget_includes_earlier_starts(run_training, read_log):
    expected = read_log(run_training("run", minutes=0.001))
    assert read_log(run_training("run", minutes=0.001)) == expected


def test_gradient_accumulation_gives_the_same_losses(run_training, read_log, tmp_path):
    whole, accumulated = (
        read_log(
            run_training(
                f"run{size}",
                f"train.micro_batch_size={size}",
                "photo_fraction=0.5",
                steps=2,
                photos=tmp_path / "photos",
            )
        )[0]
        for size in (64, 3)
    )
    tolerance = 1e-5 if Runtime.from_device("cpu").dtype == torch.float32 else 1e-3
    assert accumulated["denoising"] == pytest.approx(whole["denoising"], rel=tolerance)


def test_the_next_batch_is_loaded_while_a_step_runs(run_training, monkeypatch):
    load_samples, compute_losses, next_loaded = CachedDataset.load_samples, StyleTask.compute_losses, threading.Event()

    def record_load(self, indices):
        if indices.start == 4:
            next_loaded.set()
        return load_samples(self, indices)

    def wait_for_next_batch(*arguments):
        assert next_loaded.wait(timeout=60)
        return compute_losses(*arguments)

    monkeypatch.setattr(CachedDataset, "load_samples", record_load)
    monkeypatch.setattr(StyleTask, "compute_losses", wait_for_next_batch)
    run_training("run", steps=1)


def test_fine_tuning_starts_from_the_given_weights_with_more_crops(run_training, tiny_teacher):
    options = {"steps": 1, "initial_model": str(tiny_teacher)}
    model = run_training("run", "train.finetune_lr_scale=0", "train.finetune_crop_count=18", **options)
    torch.testing.assert_close(*(load_file(path / "denoiser.safetensors") for path in (model, tiny_teacher)))
    assert "6 images, 18 crops" in (model / "README.md").read_text()
    with pytest.raises(SfumatoError, match="does not fit"):
        run_training("wider", "model.denoiser.embedding_dim=16", **options)
    with pytest.raises(SfumatoError, match="--set autoencoder="):
        run_training("other", "autoencoder=autoencoder", **options)


def test_a_checkpoint_survives_other_settings_other_runs_and_divergence(run_training, monkeypatch):
    path = run_training("run", steps=1).parent / "checkpoint.pt"
    expected = path.read_bytes()
    with pytest.raises(SfumatoError, match=r"train\.batch_size = 4, not 8"):
        run_training("run", "train.batch_size=8", steps=2)
    with pytest.raises(SfumatoError, match="another autoencoder"):
        run_training("run", "autoencoder=autoencoder", steps=2)
    with filelock.FileLock(path.with_name(".lock")), pytest.raises(SfumatoError, match="another run"):
        run_training("run", steps=2)
    monkeypatch.setattr("torch.nn.functional.mse_loss", lambda prediction, _: prediction.sum() * torch.nan)
    with pytest.raises(SfumatoError, match="diverged"):
        run_training("run", steps=2)
    assert path.read_bytes() == expected


def test_an_unusable_checkpoint_is_explained(run_training):
    path = run_training("run", steps=1).parent / "checkpoint.pt"
    checkpoint = torch.load(path)
    cases = {
        "format 3, newer than 2: upgrade": checkpoint | {"format": 3},
        "train.removed = 1, not unset": checkpoint | {"settings": checkpoint["settings"] | {"train.removed": 1}},
        "other layers": checkpoint | {"network": {}},
        "damaged": [],
    }
    for message, contents in cases.items():
        torch.save(contents, path)
        with pytest.raises(SfumatoError, match=message):
            run_training("run", steps=2)


def test_the_commands_prepare_a_cache_and_train_from_it(cli, make_image_directory, get_tiny_overrides):
    options = [word for override in get_tiny_overrides("style") for word in ("--set", override)]
    prepared = cli("prepare", "style", "--data", make_image_directory("art", 3), "-o", "cache", *options)
    assert prepared.out == "cache: 3 crops of 3 images (paintings)\n"
    assert cli("train", "style", "--data", "cache", "--steps", 1, "-o", "run", *options).out.strip().endswith("model")
    assert cli("stylize", "art/art0.png", "--style", "art/art1.png", "--model", "run", "-o", "out.png").status == 0
