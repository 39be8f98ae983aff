import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from sfumato import Layer, SfumatoError, Stylizer, blend_grid, guidance_grid, import_checkpoint
from sfumato.ops.content_condition import normalize_latents
from sfumato.storage.style_model import StyleModel
from sfumato.training.recipes import load_recipe

SMALL = {"brush": 4, "steps": 3}  # the release crashes at 3 steps


@pytest.fixture(scope="module")
def tensors(parity):
    vae = parity("vae_tiny_encoder_weights") | parity("vae_tiny_decoder_weights")
    return parity("unet_tiny_weights") | {
        "first_stage_model." + key.removeprefix("first_stage_model."): value for key, value in vae.items()
    }


@pytest.fixture(scope="module")
def imported(tensors, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    torch.save({"state_dict": tensors, "epoch": 3, "optimizer_states": [{"state": {}}]}, directory / "a.ckpt")
    return Stylizer.from_pretrained(import_checkpoint(directory / "a.ckpt", directory / "model", 16), "cpu")


def test_an_imported_model_predicts_what_the_authors_averaged_weights_do(imported, parity):
    io, settings = parity("unet_tiny_io"), imported.check()
    actual = imported.model.denoiser(
        io["z_t"], io["t"], normalize_latents(io["content_latent"]), io["style"], torch.tensor([True] * 2)
    )
    torch.testing.assert_close(actual, io["eps_full"], atol=1e-4, rtol=0)
    assert (settings.content_scale, settings.style_scale, settings.steps) == (0.6, 3, 10)


def test_the_papers_controls_work_on_it(imported, make_image, mean_absolute_error):
    photo, half = make_image(), Image.new("L", (96, 64))
    half.paste(255, (48, 0, 96, 64))
    alone = imported(photo, "monet", **SMALL)
    assert mean_absolute_error(imported(photo, ["monet", "self"], **SMALL), alone) > 0
    assert (
        mean_absolute_error(imported(photo, Layer("monet", mask=half), **SMALL), Image.composite(alone, photo, half))
        == 0
    )
    assert np.asarray(imported(Image.new("RGB", (64, 64), "white"), "monet", **SMALL)).any()
    assert imported.preview("monet", size=40, steps=1).size == (40, 40)
    assert guidance_grid(imported, photo, "monet", [1], [1, 3], size=50, **SMALL).width == 104
    assert blend_grid(imported, photo, ["monet", "klee"], 2, size=50, **SMALL).width == 104
    with pytest.raises(SfumatoError, match="this model cannot paint in tiles"):
        imported(photo, "monet", size=3000, brush=0)


@pytest.mark.parametrize(
    "key",
    [
        "model_ema.diffusion_modeloutconvweight",
        "model_ema.diffusion_modelmiddle_block1qkvbias",
        "first_stage_model.decoder.conv_out.bias",
    ],
)
def test_a_missing_key_is_named_and_nothing_is_written(cli, tensors, tmp_path, key):
    assert key in tensors
    torch.save({name: value for name, value in tensors.items() if name != key}, "a.ckpt")
    result = cli("import", "a.ckpt", "-o", "model", "--head-width", 16)
    assert (result.status, key.removeprefix("first_stage_model.") in result.err) == (1, True)
    assert not (tmp_path / "model").exists()


def test_a_checkpoint_without_weights_or_of_another_kind_is_refused(cli, tmp_path):
    torch.save({"state_dict": {}, "rate": Fraction(1, 3)}, "objects.ckpt")
    (tmp_path / "page.ckpt").write_text("<html>Sign in to download</html>")
    assert cli("import", "objects.ckpt", "-o", "model").status == 1
    assert "not a checkpoint of plain tensors" in cli("import", "page.ckpt", "-o", "model").err


def test_a_full_size_file_with_the_listed_keys_imports(cli, shared, parity, tmp_path):
    rows = [
        row.split("\t") for row in (shared / "reference" / "artfusion-checkpoint-keys.tsv").read_text().splitlines()[1:]
    ]
    state = {
        key: torch.tensor(0.5, dtype=getattr(torch, dtype)).expand(json.loads(shape)) for key, shape, dtype in rows
    }
    torch.save({"state_dict": state | {"betas": parity("unet_tiny_weights")["betas"]}}, "full.ckpt")
    assert cli("import", "full.ckpt", "-o", "model").status == 0
    model = StyleModel.load(tmp_path / "model")
    assert model.config == load_recipe("artfusion-paper").model
    assert all((each == 0.5).all() for net in (model.denoiser, model.autoencoder) for each in net.parameters())
    assert "--overwrite" in cli("import", "full.ckpt", "-o", "model").err
