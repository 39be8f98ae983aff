"""Model-labelled tags for captions: subjects from linear probes on DINOv2 features, with the colour tags."""

import functools
import re
import tomllib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.data.cache import Column, compute_fingerprint
from sfumato.data.color_tags import COLOR_RANGES, FLAG_COUNT, detect_colors, format_color_tags
from sfumato.data.columns import wrap_encoder
from sfumato.data.datasets import Dataset
from sfumato.data.metadata import Record
from sfumato.device import Runtime
from sfumato.encoders import dino

TAG_COLUMN_NAME = "tag_features"
MIN_TITLE_COUNT = 500  # with fewer titled images, the probes are too unreliable to use
RIDGE_PENALTY = 3.0
BATCH_SIZE = 64


def build_tag_column(runtime: Runtime) -> Column:
    """Each row is the flags of `detect_colors`, DINOv2's class token and its mean patch token."""
    load_dino = functools.cache(lambda: runtime.move_module(dino.Dino()))

    def compute_features(images: Tensor) -> Tensor:
        tokens = load_dino()(images, 16)
        return torch.cat([detect_colors(images), F.normalize(tokens[:, 0]), F.normalize(tokens[:, 1:].mean(1))], 1)

    fingerprint = compute_fingerprint(dino.REPOSITORY, COLOR_RANGES)
    return Column(TAG_COLUMN_NAME, fingerprint, wrap_encoder(runtime, compute_features), 2**21)


def add_tags(dataset: Dataset, records: dict[str, Record]) -> dict[str, Record]:
    """Return `records` with the columns `subject_tags`, `color_tags` and `tone_tags`. `dataset` has the tag column."""
    rows = {key: row for row, key in enumerate(dataset.keys)}
    rngs = [np.random.default_rng(0)] * BATCH_SIZE
    batches = (batch.tolist() for batch in torch.tensor(list(rows.values())).split(BATCH_SIZE))
    loaded = (dataset.load_rows(batch, rngs[: len(batch)]) for batch in batches)
    features = torch.cat([dataset.encode_columns(columns)[TAG_COLUMN_NAME] for columns in loaded])
    subjects = predict_subjects(features[:, FLAG_COUNT:], [records[key].get("title", "") for key in rows])
    return {
        key: records[key] | {"subject_tags": ";".join(tags)} | format_color_tags(flags)
        for key, tags, flags in zip(rows, subjects, features[:, :FLAG_COUNT].tolist(), strict=True)
    }


def predict_subjects(features: Tensor, titles: list[str]) -> list[list[str]]:
    """Fit a ridge probe per subject to the words of `titles`, and tag the images that it ranks highest."""
    has_title = torch.tensor(list(map(bool, titles)))
    if has_title.sum() < MIN_TITLE_COUNT:
        return [[] for _ in titles]
    subjects = tomllib.loads(Path(__file__).with_name("subjects.toml").read_text("utf-8"))
    patterns = [re.compile(rf"\b({pattern})\b", re.IGNORECASE) for pattern, _ in subjects.values()]
    matches = torch.tensor([[bool(pattern.search(title)) for pattern in patterns] for title in titles])
    x = F.pad(features - features.mean(0), (0, 1), value=1.0).double()
    gram = x[has_title].T @ x[has_title] + RIDGE_PENALTY * torch.eye(x.shape[1])
    scores = x @ torch.linalg.solve(gram, x[has_title].T @ matches[has_title].double())
    ranks = scores.argsort(0, descending=True).argsort(0)
    limits = matches.sum(0) * torch.tensor([multiple for _, multiple in subjects.values()]) / has_title.float().mean()
    is_tagged = (ranks < limits) | (matches & (ranks < 4 * limits))
    return [[name for name, tagged in zip(subjects, row, strict=True) if tagged] for row in is_tagged.tolist()]
