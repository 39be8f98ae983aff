"""Datasets: rows of columns, read from the cache or computed from image files."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sfumato.data.cache import Column, map_array, read_shard_rows
from sfumato.data.crops import CropConfig, find_image_error, read_training_image, report_skipped_images, sample_crop
from sfumato.errors import SfumatoError

Columns = dict[str, Tensor]  # by column name, each [batch, ...] on the CPU


class Dataset(ABC):
    """An endless, shuffled and repeatable stream of rows, addressed by sample index.

    Args:
        keys: the image of each row.
        groups: the group of each row. A row's probability is proportional to its group's size ** -0.5.
    """

    def __init__(self, keys: Sequence[str], groups: Sequence[str], seed: int) -> None:
        if not groups:
            raise SfumatoError("none of the images can be used for training")
        group_sizes = Counter(groups)
        self.keys, self.groups, self.seed = keys, groups, seed
        self.row_count, self.image_count = len(keys), len(set(keys))
        self._weights = np.array([group_sizes[group] for group in groups]) ** -0.5
        self._get_epoch = functools.lru_cache(4)(self._shuffle_epoch)

    @abstractmethod
    def load_rows(self, rows: Sequence[int], rngs: Sequence[np.random.Generator]) -> Columns:
        """Read `rows`, each with its own generator. This runs in background threads, so it runs no network."""

    def encode_columns(self, loaded: Columns) -> Columns:
        """Complete the result of `load_rows`, by running the encoders of a dataset that has no cache."""
        return loaded

    def load_samples(self, indices: range) -> Columns:
        """Call `load_rows` for the samples `indices` of the stream."""
        rows = [int(self._get_epoch(index // self.row_count)[index % self.row_count]) for index in indices]
        return self.load_rows(rows, [np.random.default_rng([self.seed, index, 1]) for index in indices])

    def read_samples(self, indices: range) -> Columns:
        """Load and encode the samples `indices` of the stream."""
        return self.encode_columns(self.load_samples(indices))

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Systematic sampling: with equal weights, every row occurs exactly once."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self.row_count)
        ends = self._weights[order].cumsum()
        points = (np.arange(self.row_count) + rng.uniform(0.01, 0.99)) * ends[-1] / self.row_count
        return rng.permutation(order[np.searchsorted(ends, points)])


class CachedDataset(Dataset):
    def __init__(self, shards: Sequence[Path], columns: Sequence[Column], groups: dict[str, str], seed: int) -> None:
        digests = {shard: rows for shard in shards if (rows := read_shard_rows(shard).digests)}
        keys = [digest for rows in digests.values() for digest in rows]
        super().__init__(keys, [groups.get(digest, "") for digest in keys], seed)
        self._arrays = {column.name: [map_array(shard / column.filename) for shard in digests] for column in columns}
        self._starts = np.cumsum([0, *map(len, digests.values())])

    def load_rows(self, rows: Sequence[int], rngs: Sequence[np.random.Generator]) -> Columns:
        shards, loaded = np.searchsorted(self._starts, rows, side="right") - 1, {}
        for name, arrays in self._arrays.items():
            parts = [arrays[shard][row - self._starts[shard]] for shard, row in zip(shards, rows, strict=True)]
            values = torch.from_numpy(np.stack(parts))
            loaded[name] = values.float() if values.is_floating_point() else values
        return loaded


class UncachedDataset(Dataset):
    """Takes a new crop of an image file for each sample."""

    def __init__(self, groups: dict[Path, str], crops: CropConfig, columns: Sequence[Column], seed: int) -> None:
        errors = {path: find_image_error(path) for path in groups}
        report_skipped_images([error for error in errors.values() if error])
        self._paths = [path for path, error in errors.items() if not error]
        super().__init__(list(map(str, self._paths)), [groups[path] for path in self._paths], seed)
        self._crops, self._columns = crops, columns

    def load_rows(self, rows: Sequence[int], rngs: Sequence[np.random.Generator]) -> Columns:
        images = (read_training_image(self._paths[row]) for row in rows)
        crops = [sample_crop(image, self._crops, rng) for image, rng in zip(images, rngs, strict=True)]
        return {"pixels": torch.from_numpy(np.stack(crops))}

    def encode_columns(self, loaded: Columns) -> Columns:
        return {column.name: column.compute(loaded["pixels"]).cpu() for column in self._columns}
