"""Text agreement: how often a genre classifier, fitted to real paintings, predicts the genre of the prompt."""

import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from sfumato.device import Runtime
from sfumato.encoders import dino
from sfumato.evaluation.feature_extractors import disable_tf32
from sfumato.evaluation.metrics import fit_logistic_regression
from sfumato.evaluation.report import Score
from sfumato.extras import require_extra
from sfumato.media.tensors import to_tensor

SENTENCES: dict[str, list[str]] = tomllib.loads(Path(__file__).with_name("sentences.toml").read_text("utf-8"))
SEEDS_PER_SENTENCE = 4
MIN_EXAMPLES = 5  # per genre
FOLD_COUNT = 5


def select_genres(labels: Sequence[str]) -> list[str]:
    """Return the genres that have sentences and `MIN_EXAMPLES` of `labels`, or none if fewer than two do."""
    counts = Counter(labels)
    genres = [genre for genre in SENTENCES if counts[genre] >= MIN_EXAMPLES]
    return genres if len(genres) > 1 else []


class GenreClassifier:
    """Logistic regression on DINOv2 class tokens, fitted to the `examples` (image, genre) that are in `genres`."""

    def __init__(self, genres: list[str], examples: Sequence[tuple[Image.Image, str]], runtime: Runtime) -> None:
        require_extra("evaluate", "the genre classifier")
        self.genres, self._runtime, self._dino = genres, runtime, runtime.move_module(dino.Dino())
        selected = [(image, index) for index, name in enumerate(genres) for image, genre in examples if genre == name]
        features = self._extract_features([image for image, _ in selected])
        labels = torch.tensor([label for _, label in selected])
        self._classify, predictions = fit_logistic_regression(features, labels), torch.empty_like(labels)
        for fold in range(FOLD_COUNT):
            held_out = torch.arange(len(labels)) % FOLD_COUNT == fold
            predictions[held_out] = fit_logistic_regression(features[~held_out], labels[~held_out])(features[held_out])
        self._validation_score = _score_accuracy(predictions, labels, "paintings, cross-validated")

    def score_agreement(self, generate: Callable[[list[str]], list[Image.Image]]) -> dict[str, Score]:
        """Return the accuracy, overall and by genre, on the images that `generate` returns for `SENTENCES`."""
        prompts = [(text, i) for i, genre in enumerate(self.genres) for text in SENTENCES[genre] * SEEDS_PER_SENTENCE]
        labels = torch.tensor([label for _, label in prompts])
        predictions = self._classify(self._extract_features(generate([text for text, _ in prompts])))
        scores = {"agreement": _score_accuracy(predictions, labels)}
        for index, genre in enumerate(self.genres):
            scores[f"agreement, {genre}"] = _score_accuracy(predictions[labels == index], labels[labels == index])
        return scores | {"agreement, real paintings": self._validation_score}

    def score_genre_percentage(self, images: Sequence[Image.Image], genre: str) -> Score:
        """Return the percentage of `images` that are classified as `genre`."""
        matches = self._classify(self._extract_features(images)) == self.genres.index(genre)
        return Score(100 * float(matches.float().mean()), f"%, {dino.REPOSITORY}", f"{len(images)} images")

    @disable_tf32()
    def _extract_features(self, images: Sequence[Image.Image]) -> Tensor:
        return torch.cat([self._dino(self._runtime.move_tensor(to_tensor(image)), 16)[:, 0].cpu() for image in images])


def _score_accuracy(predictions: Tensor, labels: Tensor, sample_name: str = "images") -> Score:
    """Return the balanced accuracy in percent: the mean of the recalls of the classes."""
    recalls = torch.stack([(predictions[labels == label] == label).float().mean() for label in labels.unique()])
    return Score(
        100 * float(recalls.mean()), f"balanced accuracy in %, {dino.REPOSITORY}", f"{len(labels)} {sample_name}"
    )
