import json

import numpy as np
import pytest
import torch
from PIL import Image

from sfumato.evaluation import style
from sfumato.evaluation.text import ReferencePainting
from sfumato.experiments import artfusion
from sfumato.storage.style_model import StyleModel
from sfumato.training.tasks.cascade import CascadeTask

pytestmark = pytest.mark.usefixtures("low_resolution_features")

SMALL_BASE = ["model.side=8", "paintings.crop_size=8", "paintings.resolution_range=[8, 8]", "captions.variant_count=1"]
SMALL_BASE += ["train.batch_size=2"]
SMALL_STYLE = ["autoencoder=autoencoder", "model.vgg_stages=1", "model.denoiser.widths=[32]", "model.defaults.steps=1"]
SMALL_STYLE += [
    "model.resolution_range=[32, 32]",
    "paintings.crop_size=32",
    "photos.crop_size=32",
    "train.batch_size=2",
]


def format_overrides(overrides):
    return [argument for change in overrides for argument in ("--set", change)]


@pytest.fixture
def read_scores(tmp_path):
    return lambda: {name: x["value"] for name, x in json.loads((tmp_path / "out/scores.json").read_text()).items()}


@pytest.fixture
def pair_arguments(make_image_directory):
    """One photo and two paintings."""
    directories = (
        make_image_directory("photos", 1),
        make_image_directory("styles", 2, 1),
        make_image_directory("real", 2, 3),
    )
    return ["--contents", directories[0], "--styles", directories[1], "--reference", directories[2], "-o", "out"]


def test_each_width_trains_on_the_same_samples_and_is_scored(cli, captioned, read_scores, tmp_path, monkeypatch):
    examples, build_examples = [], CascadeTask.build_examples
    monkeypatch.setattr(CascadeTask, "build_examples", lambda *x: examples.append(build_examples(*x)) or examples[-1])
    data = captioned([{"text": "a harbour"}] * 2)
    command = ["experiment", "widths", "cascade-base", "--data", data, "--held-out", data, "-o", "out", "--steps", 2]
    assert "at least two different" in cli(*command, "--width", 8, "--width", 8).err
    assert cli(*command, "--width", 8, "--width", 16, "--sampling-steps", 1, *format_overrides(SMALL_BASE)).status == 0
    assert len(examples) == 4  # two steps at each width
    torch.testing.assert_close(examples[:2], examples[2:], rtol=0, atol=0)
    assert not torch.equal(examples[0][0], examples[1][0])
    assert 2 < read_scores()["parameters: width 16"] / read_scores()["parameters: width 8"] < 4
    assert read_scores()["FID through 64 px: width 8"] != read_scores()["FID through 64 px: width 16"]
    assert [torch.load(tmp_path / f"out/width-{width}/checkpoint.pt")["step"] for width in (8, 16)] == [2, 2]
    assert "not a stage of a cascade" in cli(*command[:2], "paint", *command[3:], "--overwrite").err


def test_the_refiner_has_each_width(cli, pair_arguments, make_image_directory, read_scores, tmp_path):
    widths = ["--width", 1, "--width", 4, "--steps", 1]
    assert (
        cli(
            "experiment",
            "refiner",
            "--data",
            make_image_directory("art", 2),
            *pair_arguments,
            *widths,
            *format_overrides(SMALL_STYLE),
        ).status
        == 0
    )
    configs = [StyleModel.load(tmp_path / f"out/width-{width}").config for width in (1, 4)]
    assert [x.denoiser.refined for x in configs] == [1, 4]
    assert {"content: width 1", "realism: width 4"} < read_scores().keys()


def test_outputs_converge_as_steps_are_added(cli, pair_arguments, read_scores):
    assert (
        cli("experiment", "steps", *pair_arguments, "--steps", 3, "--steps", 1, "--steps", 2, "--size", 64).status == 0
    )
    assert read_scores()["change to 3 steps: 1 steps"] > read_scores()["change to 3 steps: 2 steps"] > 0


def test_a_peer_that_returns_the_painting_has_no_style_loss(cli, pair_arguments, read_scores, tmp_path):
    (tmp_path / "[b]copy").mkdir()
    for painting in (tmp_path / "styles").iterdir():
        style.read_center_crop(painting).save(tmp_path / "[b]copy" / f"photos0_{painting.name}")
    assert "[b]copy" in cli("experiment", "style-loss", *pair_arguments, "--peer", "[b]copy").out
    assert read_scores()["mean/variance: [b]copy"] == read_scores()["content: the photo"] == 0
    assert read_scores()["mean/variance: the photo"] > 0 < read_scores()["content: [b]copy"]


def test_shuffling_moves_whole_tiles():
    tiles = np.arange(64, dtype=np.uint8).reshape(8, 8)
    shuffled = np.asarray(artfusion.shuffle_tiles(Image.fromarray(tiles.repeat(4, 0).repeat(4, 1)).convert("RGB")))[
        ..., 0
    ]
    assert (shuffled == shuffled[::4, ::4].repeat(4, 0).repeat(4, 1)).all()
    assert sorted(shuffled[::4, ::4].flat) == list(tiles.flat) != list(shuffled[::4, ::4].flat)


def test_each_round_paints_the_result_of_the_last(stylizer, pair_arguments, tmp_path):
    class BrighteningStylizer:
        runtime, encode_style = stylizer.runtime, staticmethod(lambda painting: painting)

        def __call__(self, image, *_, **__):
            return image.point(lambda level: level + 10)

    scores, sheet = artfusion.iterate_from_noise(BrighteningStylizer(), tmp_path / "photos")
    means = [np.asarray(sheet)[50:250, 260 * column : 260 * column + 250].mean() for column in range(1, 6)]
    noise = np.arange(256)
    assert means == pytest.approx([(noise + 10 * number).clip(max=255).mean() for number in (1, 2, 5, 10, 20)], abs=1)
    assert scores["style: round 20"].samples == "1 pairs"


def test_faces_counts_the_samples_classified_as_portraits(stylizer, make_image, example):
    cat = Image.open(example)

    class ConstantStylizer:
        runtime, preview = stylizer.runtime, staticmethod(lambda *_, **__: cat)

    paintings = [
        ReferencePainting(image, "", genre)
        for n in range(6)
        for image, genre in ((make_image(n), "landscape"), (cat.rotate(5 * n), "portrait"))
    ]
    scores, _ = artfusion.detect_portrait_leakage(ConstantStylizer(), paintings, 1)
    assert [score.value for score in scores.values()] == [100, 100, 0, 100]
