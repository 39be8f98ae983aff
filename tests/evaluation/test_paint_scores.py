import json

import pytest
import torch
from PIL import Image

from sfumato.device import Runtime
from sfumato.evaluation import agreement
from sfumato.evaluation.metrics import fit_logistic_regression
from sfumato.evaluation.text import PaintScorer

pytestmark = pytest.mark.usefixtures("low_resolution_features")


def test_logistic_regression_balances_the_classes():
    labels = (torch.arange(4400) < 400).long()
    features = torch.randn(4400, 1, generator=torch.Generator().manual_seed(0)) + 2 * labels[:, None]
    assert fit_logistic_regression(features, labels)(torch.tensor([[0.8], [1.2]])).tolist() == [0, 1]


def test_agreement_is_the_balanced_accuracy(monkeypatch, make_image, example):
    monkeypatch.setattr(agreement, "SENTENCES", {"landscape": ["hills"], "portrait": ["a face"]})
    monkeypatch.setattr(agreement, "SEEDS_PER_SENTENCE", 1)
    cat = Image.open(example)
    examples = [pair for n in range(5) for pair in ((make_image(n), "landscape"), (cat.rotate(5 * n), "portrait"))]
    classifier = agreement.GenreClassifier(["landscape", "portrait"], examples, Runtime.from_device("cpu"))
    for images, expected in (([make_image(9), cat], 100), ([cat, cat], 50), ([cat, make_image(9)], 0)):
        assert classifier.score_agreement(lambda _, images=images: images)["agreement"].value == expected


def test_identical_sets_have_zero_fid(captioned, make_image):
    scorer = PaintScorer(captioned([{"text": "a"}] * 2), device="cpu")
    assert scorer.score_distances(scorer.images, 64)["FID through 64 px"].value == pytest.approx(0, abs=1e-3)
    assert scorer.score_distances([make_image(7), make_image(8)], 64)["FID through 64 px"].value > 10


@pytest.mark.parametrize(
    ("stage", "columns", "distances"),
    [("whole", 4, ["64 px", "224 px"]), ("base", 3, ["64 px"]), ("upscaler", 4, ["224 px", "224 px, bicubic"])],
)
def test_each_stage_is_scored_with_figure_3(cli, captioned, tmp_path, stage, columns, distances):
    data = captioned([{"text": "a harbour"}] * 3)
    result = cli(
        "evaluate", "paint", "--data", data, "--model", "cascade", "--stage", stage, "--steps", 1, "-n", 2, "-o", "out"
    )
    assert "FID through" in result.out
    scores = json.loads((tmp_path / "out" / "scores.json").read_text())
    assert list(scores) == [f"{measure} through {x}" for x in distances for measure in ("FID", "KID")]
    assert Image.open(tmp_path / "out" / "sheet.jpg").size == (columns * 260 - 4, 2 * 260 - 4)
