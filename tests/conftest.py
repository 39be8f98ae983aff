import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from safetensors.torch import load_file, save_file

from sfumato import Painter, Stylizer
from sfumato.app.cli import main

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

# Parallel workers, and the subprocesses that they start, divide the cores between them.
if worker_count := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    thread_count = max(1, (os.cpu_count() or 1) // worker_count)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    torch.set_num_threads(thread_count)


def draw_image(seed=0, size=(96, 64)):
    """Smooth patches of colour with hard edges and some noise."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 256, (4, 5, 3), dtype=np.uint8))
    smooth, hard = (np.asarray(patches.resize(size, resampling)) for resampling in (Image.BICUBIC, Image.NEAREST))
    return Image.fromarray((smooth / 2 + hard / 2 + random.normal(0, 4, hard.shape)).clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="session")
def make_image():
    return draw_image


@pytest.fixture(scope="session")
def mean_absolute_error():
    """The mean absolute difference of two images, in levels of 255."""
    return lambda first, second: np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.fixture
def make_image_directory(tmp_path):
    def make(name, count, first_seed=0):
        (tmp_path / name).mkdir()
        for index in range(count):
            draw_image(first_seed + index).save(tmp_path / name / f"{name}{index}.png")
        return tmp_path / name

    return make


@pytest.fixture(scope="session")
def example():
    return Path(__file__).parents[1] / "examples" / "cat.jpg"


@pytest.fixture(scope="session")
def stylizer():
    return Stylizer.from_pretrained(device="cpu")


@pytest.fixture(scope="session")
def multi_step_stylizer():
    return Stylizer.from_pretrained("style", "cpu")


@pytest.fixture(scope="session")
def painter():
    return Painter.from_pretrained(device="cpu")


@pytest.fixture(scope="session")
def cascade():
    return Painter.from_pretrained("cascade", "cpu")


@pytest.fixture
def captioned(make_image_directory):
    """Makes a Hugging Face image folder from a record for each image."""

    def make(records, name="art"):
        directory = make_image_directory(name, len(records))
        rows = [{"file_name": f"{name}{index}.png", **record} for index, record in enumerate(records)]
        (directory / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return directory

    return make


@pytest.fixture(scope="session")
def shared():
    if "SFUMATO_SHARED" not in os.environ:
        pytest.skip("set SFUMATO_SHARED to the directory that holds reference/parity and data/semart")
    return Path(os.environ["SFUMATO_SHARED"])


@pytest.fixture(scope="session")
def parity(shared):
    """Loads a fixture made by ArtFusion's own code, in float32."""
    directory = shared / "reference" / "parity"

    def load(name):
        tensors = load_file(directory / f"{name}.safetensors")
        return {key: value.float() if value.is_floating_point() else value for key, value in tensors.items()}

    load.directory = directory
    return load


@pytest.fixture(scope="session")
def f16_checkpoint(parity, tmp_path_factory):
    path = tmp_path_factory.mktemp("f16") / "kl-f16.safetensors"
    save_file(parity("vae_tiny_encoder_weights") | parity("vae_tiny_decoder_weights"), path)
    return path


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, in an empty directory. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sfumato", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def low_resolution_features(monkeypatch):
    """Runs the networks of the scores at 96 px, for speed."""
    from sfumato.evaluation import feature_extractors

    resize = feature_extractors._resize_to_batch
    monkeypatch.setattr(feature_extractors, "_resize_to_batch", lambda images, _, runtime: resize(images, 96, runtime))


@pytest.fixture
def count_tiles(monkeypatch):
    """Returns a list that gains, at each `apply_tiled` call in the given modules, the number of tiles."""
    from sfumato.ops.tiling import apply_tiled

    tile_counts = []

    def apply_and_count(function, *arguments):
        calls = []
        outputs = apply_tiled(lambda *inputs: calls.append(None) or function(*inputs), *arguments)
        tile_counts.append(len(calls))
        return outputs

    def patch(*modules):
        for module in modules:
            monkeypatch.setattr(module, "apply_tiled", apply_and_count)
        return tile_counts

    return patch


@pytest.fixture(scope="session")
def paint_fixtures(tmp_path_factory):
    """A tiny T5, and tiny text models with their outputs, all written by version 0.6.0."""
    directory = tmp_path_factory.mktemp("paint-0.6.0")
    shutil.unpack_archive(Path(__file__).parent / "storage" / "format1" / "paint-0.6.0.zip", directory)
    for path in directory.glob("*/config.json"):
        path.write_text(path.read_text().replace('"encoder": "t5"', f'"encoder": {json.dumps(str(directory / "t5"))}'))
    return directory


@pytest.fixture(scope="session")
def tiny_paint_model(paint_fixtures, tmp_path_factory):
    """The directory of a 32 px text model with random weights. Its T5 knows a few words, and every letter."""
    from sfumato.config import parse_config
    from sfumato.models.autoencoder import DecoderConfig, DistilledAutoencoder, DistilledAutoencoderConfig
    from sfumato.storage.paint_model import LatentConfig, LatentStage, PaintModel, build_paint_denoiser

    values = {
        "text": {"encoder": str(paint_fixtures / "t5"), "tokens": 12, "fold": True},
        "denoiser": {"latent_size": 4, "widths": [8, 64, 64], "mlp_widths": [8, 8], "depths": [1, 1, 1]},
        "process": {},
        "defaults": {"steps": 2, "sampler": "ddim", "low_frequency_weight": 0.5},
    }
    config, directory = parse_config(values, LatentConfig, "test"), tmp_path_factory.mktemp("tiny-paint")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        autoencoder_config = DistilledAutoencoderConfig(encoder_widths=(4, 4, 4), decoder=DecoderConfig((8, 8, 8)))
        stage = LatentStage(config, build_paint_denoiser(config), DistilledAutoencoder(autoencoder_config))
        for parameter in [*stage.network.parameters(), *stage.autoencoder.parameters()]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    PaintModel(stage).save(directory, "card")
    return directory


@pytest.fixture(scope="session")
def random_stylizer():
    """A narrow style model with a one-step network, in float32. Every weight is random and not zero."""
    from sfumato.device import Runtime
    from sfumato.diffusion.processes import Flow
    from sfumato.models.autoencoder import DecoderConfig, DistilledAutoencoder, DistilledAutoencoderConfig
    from sfumato.models.one_step_stylizer import OneStepConfig, OneStepStylizer
    from sfumato.models.style_denoiser import StyleDenoiser, StyleDenoiserConfig
    from sfumato.storage.style_model import SamplingConfig, StyleConfig, StyleModel

    torch.manual_seed(0)
    decoder, denoiser = DecoderConfig((8, 8, 8), (1, 1, 1)), StyleDenoiserConfig((16, 64, 16), (1, 1), 1, (1, 1), 16)
    networks = (
        DistilledAutoencoder(DistilledAutoencoderConfig(encoder_widths=(8, 8, 8), decoder=decoder)),
        StyleDenoiser(denoiser),
        OneStepStylizer(denoiser, OneStepConfig(decoder)),
    )
    for network in networks:
        for parameter in network.requires_grad_(False).parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    defaults = SamplingConfig(steps=1, content_scale=1.0, detail=0.5)
    config = StyleConfig(denoiser, Flow(), 5, 128, (512, 768), 0.15, defaults)
    return Stylizer(StyleModel(config, *networks), Runtime(torch.device("cpu")))
