"""The T5 features of captions, and the dataset that adds them.

    CACHE/texts/KEY.npy   the concatenated token features of some captions
    CACHE/texts/KEY.json  the end offset of each caption

KEY hashes the captions and the encoder's settings, so recipes with the same captions share these files.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sfumato.data.cache import SHARD_FORMAT, compute_fingerprint, map_array, split_into_shards, write_array
from sfumato.data.captions import CaptionConfig, generate_caption_variants, get_caption
from sfumato.data.datasets import Columns, Dataset
from sfumato.data.metadata import Record
from sfumato.encoders.t5 import TextEncoder, pad_features
from sfumato.media.atomic_write import write_bytes

MEAN_SHARD_TEXT_COUNT = 2048

log = logging.getLogger(__name__)


class Captioning(NamedTuple):
    config: CaptionConfig
    encoder: TextEncoder


class CaptionedDataset(Dataset):
    """Adds the columns `text`, the features of a random caption variant, and `squashed`.

    Args:
        records: by the keys of `images`.
        cache: without one, T5 runs on every batch.
    """

    def __init__(self, images: Dataset, records: dict[str, Record], captioning: Captioning, cache: Path | None) -> None:
        super().__init__(images.keys, images.groups, images.seed)
        self._images, self.records, (self._config, self._encoder) = images, records, captioning
        used = [records[key] for key in set(self.keys)]
        _report_truncated([get_caption(record, self._config) for record in used], self._encoder)
        texts = (text for record in used for text in generate_caption_variants(record, self._config))
        self._look_up = cache_text_features(cache, texts, self._encoder) if cache else None

    def load_rows(self, rows: Sequence[int], rngs: Sequence[np.random.Generator]) -> Columns:
        variants = [rng.integers(self._config.variant_count) for rng in rngs]
        squashed = [self.records[self.keys[row]].get("squashed", "").lower() in ("true", "1") for row in rows]
        added = {"caption_ids": torch.tensor([rows, variants]).T, "squashed": torch.tensor(squashed)}
        if self._look_up:
            added["text"] = pad_features(self._look_up(self._get_texts(added["caption_ids"])))
        return self._images.load_rows(rows, rngs) | added

    def encode_columns(self, loaded: Columns) -> Columns:
        if "text" not in loaded:
            loaded = loaded | {"text": pad_features(self._encoder.encode(self._get_texts(loaded["caption_ids"])))}
        return loaded | self._images.encode_columns(loaded)

    def _get_texts(self, caption_ids: Tensor) -> list[str]:
        """Return the text for each (row, variant) pair."""
        pairs = caption_ids.tolist()
        return [generate_caption_variants(self.records[self.keys[row]], self._config)[index] for row, index in pairs]


def cache_text_features(
    cache: Path, texts: Iterable[str], encoder: TextEncoder
) -> Callable[[Sequence[str]], list[Tensor]]:
    """Encode those of `texts` that `cache` lacks, and return a function that looks up their features."""
    by_digest, arrays, shard_spans = {compute_fingerprint(text): text for text in texts}, list[np.ndarray](), []
    with tqdm(total=len(by_digest), desc="Encoding captions", unit=" captions", disable=None) as bar:
        for digests in split_into_shards(sorted(by_digest), MEAN_SHARD_TEXT_COUNT):
            path = cache / "texts" / f"{compute_fingerprint(SHARD_FORMAT, encoder.config, digests)}.npy"
            if not path.exists():
                features = encoder.encode([by_digest[digest] for digest in digests])
                write_bytes(path.with_suffix(".json"), msgspec.json.encode([*itertools.accumulate(map(len, features))]))
                write_array(path, torch.cat(features))
            ends = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=list[int])
            shard_spans.append(np.array([(len(arrays), *span) for span in itertools.pairwise([0, *ends])], np.int32))
            arrays.append(map_array(path))
            bar.update(len(digests))
    sorted_digests, spans = np.array(sorted(by_digest), "S"), np.concatenate(shard_spans)  # smaller than a dict

    def look_up(queries: Sequence[str]) -> list[Tensor]:
        indices = sorted_digests.searchsorted(np.array([compute_fingerprint(text) for text in queries], "S"))
        return [torch.tensor(arrays[shard][start:end]) for shard, start, end in spans[indices]]

    return look_up


def _report_truncated(captions: Sequence[str], encoder: TextEncoder) -> None:
    limit, size = encoder.config.tokens, MEAN_SHARD_TEXT_COUNT
    chunks = (captions[start : start + size] for start in range(0, len(captions), size))
    if count := sum(len(ids) > limit for chunk in chunks for ids in encoder.tokenize(chunk)):
        log.warning("%d captions are truncated to %d tokens (model.text.tokens)", count, limit)
