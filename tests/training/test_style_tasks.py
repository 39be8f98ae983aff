import msgspec
import pytest
import torch
from safetensors.torch import load_file

from sfumato import SfumatoError, Stylizer
from sfumato.data.prepare import prepare_datasets
from sfumato.device import Runtime
from sfumato.encoders.autoencoders import hash_encoder_weights
from sfumato.ops.content_condition import extract_content
from sfumato.pipelines.style_sampling import sample_style_latents
from sfumato.rng import PerSampleGenerator
from sfumato.storage.autoencoders import open_autoencoder
from sfumato.training.recipes import load_recipe
from sfumato.training.task import Batch
from sfumato.training.tasks.artfusion import ArtFusionTask
from sfumato.training.tasks.one_step import Controls, OneStepTask
from sfumato.training.tasks.style import build_attention_masks

CPU = Runtime(torch.device("cpu"))
FROZEN = "train.finetune_lr_scale=0"


def test_attention_masks_hide_the_neighborhood_and_leave_every_position_some_tokens():
    masks = torch.stack(build_attention_masks(8, torch.device("cpu"))).view(5, 8, 8, 8, 8) == 0
    assert masks.flatten(3).any(3).all()
    assert not masks[:, 2, 3, 0:5, 1:6].any()
    assert masks[:, 0, 0, 7, 0].tolist() == [True, False, False, False, True]
    assert masks[:, 0, 0, 0, 7].tolist() == [True, True, True, True, False]


def test_the_distillation_teacher_samples_as_the_pipeline_does(get_tiny_overrides):
    torch.manual_seed(0)
    task = OneStepTask(load_recipe("one-pass", [*get_tiny_overrides("one-pass"), "teacher_steps=4"]), CPU)
    controls = Controls(*torch.tensor([[0.3, 0.7], [0.6, 1.5], [2.0, 5.0]]))
    noise, content = torch.randn(2, 4, 8, 8), extract_content(torch.randn(2, 3, 64, 64), controls.detail).content
    style = task.teacher.style_encoder(torch.randn(1, 4, 4, 4))
    repeated = type(style)(*(torch.cat([x, x]) for x in style))
    actual = task.sample_teacher(noise, content, repeated, controls, PerSampleGenerator([0, 1]))
    for index in (0, 1):
        values = {name: x[index].item() for name, x in controls._asdict().items()}
        config = msgspec.structs.replace(task.teacher_model.config.defaults, steps=4, **values)
        inputs = content[index, None], [(style, 1.0)], config, noise[index, None].clone
        torch.testing.assert_close(
            actual[index], sample_style_latents(task.teacher_model, CPU, *inputs)[0], atol=1e-3, rtol=0
        )


def test_one_pass_trains_every_parameter_and_exports_a_complete_model(
    run_training, read_log, read_state, tiny_teacher, make_image, make_image_directory
):
    overrides = "loss.dino_adversarial=0.3", "train.lr_decay_fraction=0", "train.weight_decay=0", "train.seed=1"
    validation = make_image_directory("held", 1, 70)
    before = read_state(model := run_training("run", *overrides, recipe="one-pass", steps=1))[0]
    teacher = load_file(tiny_teacher / "denoiser.safetensors")
    torch.testing.assert_close({key: before[f"student.denoiser.{key}"].half() for key in teacher}, teacher)
    after = read_state(run_training("run", *overrides, recipe="one-pass", steps=3, validation=validation))[0]
    unchanged = {key for key in before if torch.equal(before[key], after[key])}
    assert unchanged == {"warmup_steps", "student.denoiser.null_token", "student.denoiser.null_vector"}
    warmup, distillation = read_log(model)
    assert "decoder_imitation" in warmup
    assert distillation["validation"]["moments"] > 0
    assert all(distillation[name] > 0 for name in ("moments", "pixel_discriminator", "dino_discriminator"))
    stylizer = Stylizer.from_pretrained(model)
    assert stylizer(make_image(), make_image(1)).tobytes() != stylizer(make_image(), make_image(1), steps=2).tobytes()

    tuned = run_training("tuned", FROZEN, recipe="one-pass", steps=1, initial_model=str(model))
    torch.testing.assert_close(*(load_file(path / "one_step.safetensors") for path in (tuned, model)))
    assert "decoder_imitation" not in read_log(tuned)[0]
    with pytest.raises(SfumatoError, match="requires --photos"):
        run_training("other", recipe="one-pass", photos=None)


def test_the_autoencoder_learns_the_teachers_latents_and_the_pixels(run_training, read_log, tmp_path):
    overrides = "train.learning_rate=0.01", "train.batch_size=2", "loss.adversarial=0", "loss.perceptual=0"
    model = run_training("run", *overrides, recipe="autoencoder", steps=25, validation=tmp_path / "art")
    before, after = (line["validation"] for line in read_log(model))
    assert all(after[name] < 0.9 * before[name] for name in ("latent", "l1"))
    assert open_autoencoder(str(model)).encode(torch.zeros(1, 3, 16, 24)).shape == (1, 4, 2, 3)


def test_tuning_only_the_decoder_keeps_the_latent_space(run_training, read_log, tiny_teacher):
    model = run_training("run", "loss.latent=0", recipe="autoencoder", steps=1, initial_model=str(tiny_teacher))
    actual, initial = (open_autoencoder(str(path)) for path in (model, tiny_teacher))
    assert hash_encoder_weights(actual) == hash_encoder_weights(initial)
    assert not torch.equal(actual.decoder.conv_out.weight, initial.decoder.conv_out.weight)
    assert read_log(model)[0].keys() == {"step", "seconds", "l1", "perceptual", "discriminator"}


def test_super_resolution_beats_bilinear_enlargement_and_joins_its_base_model(
    run_training, read_log, tmp_path, make_image
):
    options = {"recipe": "super-resolution", "validation": tmp_path / "art"}
    model = run_training("run", "train.learning_rate=0.01", "loss.adversarial=0", steps=40, **options)
    bilinear, trained = (line["validation"]["l1"] for line in read_log(model))  # the initial residual is zero
    assert trained < 0.97 * bilinear
    stylizer = Stylizer.from_pretrained(model)
    assert stylizer.model.super_resolution.config.widths == (8, 8)
    assert stylizer(make_image(), make_image(1), size=256).width == 256
    tuned = run_training("tuned", FROZEN, recipe="super-resolution", steps=1, initial_model=str(model))
    torch.testing.assert_close(*(load_file(path / "super_resolution.safetensors") for path in (tuned, model)))


def test_the_paper_recipe_trains_without_a_cache_on_a_kl_f16_checkpoint(
    run_training, tmp_path, f16_checkpoint, make_image
):
    overrides = "train.micro_batch_size=2", "dropout.content_only=0.5", f"autoencoder={f16_checkpoint}"
    model = run_training("run", *overrides, recipe="artfusion-paper", steps=2, photos=tmp_path / "photos")
    assert load_file(model / "denoiser.safetensors")["out.weight"].any()
    assert not (model.parent / "cache").exists()
    assert Stylizer.from_pretrained(model)(make_image(), make_image(1), steps=2).size == (96, 64)
    with pytest.raises(SfumatoError, match="autoencoder=PATH"):
        run_training("other", recipe="artfusion-paper")


def test_artfusion_drops_conditions_at_the_papers_rates_and_uses_photos_without_style(
    make_image_directory, tmp_path, get_tiny_overrides
):
    task = ArtFusionTask(load_recipe("artfusion-small", get_tiny_overrides("artfusion-small")), CPU)
    directories = {"paintings": make_image_directory("art", 2), "photos": make_image_directory("photos", 1, 50)}
    datasets = prepare_datasets(task.dataset_specs, directories, tmp_path / "cache")
    latents, content, _, has_style = task.build_examples(Batch.load(datasets, range(2000)))
    has_content = content.flatten(1).any(1)
    assert [has_style.float().mean(), has_content.float().mean()] == pytest.approx([0.9, 0.5], abs=0.03)
    assert (has_content | has_style).all()
    assert torch.equal((latents == datasets["photos"].read_samples(range(1))["latent"]).flatten(1).all(1), ~has_style)
