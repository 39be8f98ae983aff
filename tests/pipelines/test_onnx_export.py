from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from sfumato import Stylizer
from sfumato.device import Runtime
from sfumato.pipelines.onnx_export import export_onnx

FORMAT1_MODELS = Path(__file__).parents[1] / "storage" / "format1" / "style_fixtures"


@pytest.fixture(scope="module")
def model_directory(random_stylizer, tmp_path_factory):
    random_stylizer.model.save(directory := tmp_path_factory.mktemp("onnx") / "model", "card")
    export_onnx(directory, directory.with_suffix(".onnx"))
    return directory


@pytest.mark.parametrize(
    ("photo_size", "painting_size", "controls"),
    [
        ((128, 128), (128, 128), {}),
        ((224, 160), (256, 64), {"detail": 1.0, "content_scale": 0.3, "style_scale": 12.0}),
        ((128, 256), (64, 256), {"detail": 0.2, "content_scale": 3.0, "style_scale": 1.0}),
    ],
)
def test_onnx_runtime_matches_the_stylizer(model_directory, make_image, photo_size, painting_size, controls):
    photo, painting = make_image(0, photo_size), make_image(1, painting_size)
    stylizer = Stylizer(Stylizer.from_pretrained(model_directory, "cpu").model, Runtime(torch.device("cpu")))
    session = onnxruntime.InferenceSession(model_directory.with_suffix(".onnx"))
    metadata = session.get_modelmeta().custom_metadata_map
    noise = torch.randn(4, photo.height // 8, photo.width // 8, generator=torch.Generator().manual_seed(7))
    inputs = {"photo": np.asarray(photo), "painting": np.asarray(painting), "noise": noise.numpy()}
    for name in ("detail", "content_scale", "style_scale"):
        inputs[name] = np.array(controls.get(name, float(metadata[name])), np.float32)
    (actual,) = session.run(["image"], inputs)
    brush = 512 / np.sqrt(np.prod(photo_size))  # makes the canvas the photo's size
    expected, other_seed = (np.asarray(stylizer(photo, painting, seed=x, brush=brush, **controls), int) for x in (7, 8))
    assert np.abs(actual - expected).max() <= 1 < np.abs(actual - other_seed).max()


def test_the_file_holds_no_source_paths(model_directory):
    assert b"one_step_stylizer.py" not in model_directory.with_suffix(".onnx").read_bytes()


@pytest.mark.parametrize("name", ["artfusion-0.6.0", "finisher-0.6.0"])
def test_a_model_without_a_one_step_network_is_refused(cli, tmp_path, name):
    result = cli("export", "onnx", "--model", FORMAT1_MODELS / name, "-o", "model.onnx")
    assert result.status == 1
    assert "one-step network" in result.err
    assert not (tmp_path / "model.onnx").exists()


def test_an_existing_file_is_kept(cli, model_directory, tmp_path):
    (tmp_path / "model.onnx").write_text("previous")
    assert "--overwrite" in cli("export", "onnx", "--model", model_directory, "-o", "model.onnx").err
    assert (tmp_path / "model.onnx").read_text() == "previous"
