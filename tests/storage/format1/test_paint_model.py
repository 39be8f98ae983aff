import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from sfumato import Painter
from sfumato.device import Runtime
from sfumato.storage.paint_model import PaintModel, read_default_sampling

PROMPTS = ["a red harbour at dusk", "blue flowers", "snow"]


def compute_max_error(model, expected_path):
    actual = np.concatenate(Painter(model, Runtime(torch.device("cpu"))).batch(PROMPTS, seed=3), 1)
    return np.abs(actual.astype(int) - np.asarray(Image.open(expected_path))).max()


@pytest.mark.parametrize("name", ["latent", "cascade"])
def test_model_of_0_6_0_reproduces_its_images_before_and_after_saving(paint_fixtures, tmp_path, name):
    PaintModel.load(paint_fixtures / name).save(tmp_path, "card")
    for directory in (paint_fixtures / name, tmp_path):
        assert compute_max_error(PaintModel.load(directory), paint_fixtures / f"{name}.png") <= 1
        assert read_default_sampling(directory).steps == 3


@pytest.mark.parametrize("setting", ["autoguidance", "inverse_temperature", "lexicon_weight", "low_frequency_damping"])
def test_each_stored_setting_affects_the_expected_images(paint_fixtures, setting):
    model = PaintModel.load(paint_fixtures / "latent").with_settings(lambda _: {setting: 0.0})
    assert compute_max_error(model, paint_fixtures / "latent.png") > 1


def test_format_1_model_accepts_the_current_controls(paint_fixtures):
    painter = Painter.from_pretrained(paint_fixtures / "latent", "cpu")
    image = painter("snow")
    assert painter("snow", negative_prompt="red") != image != painter("snow", image=image)


def test_current_model_imports_neither_the_hybrid_denoiser_nor_transformers(tiny_paint_model):
    script = "import sys, sfumato; sfumato.Painter.from_pretrained(sys.argv[1])('snow'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tiny_paint_model], text=True).split()
    assert "sfumato.models.paint_denoiser" in modules
    assert not [name for name in modules if name.startswith(("transformers", "sfumato.storage.format1."))]
