"""The cache of crops, latents and features.

    CACHE/index.json                         the directories that were prepared, and their shards
    CACHE/shards/KEY/rows.json               the image of each row, and the images that were skipped
    CACHE/shards/KEY/COLUMN-FINGERPRINT.npy  one row per crop

KEY hashes the images' bytes and the crop settings, and FINGERPRINT hashes the encoder. A changed image, setting or
encoder therefore selects another file, and no entry can be stale.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sfumato.config import Config
from sfumato.data.crops import (
    CropConfig,
    find_image_error,
    get_crop_count,
    read_training_image,
    report_skipped_images,
    sample_crop,
)
from sfumato.data.migrations import to_format1_crop_config
from sfumato.errors import SfumatoError
from sfumato.media import files
from sfumato.media.atomic_write import atomic_write, write_bytes

SHARD_FORMAT = 1  # part of every key: a new value invalidates all shards
MEAN_SHARD_IMAGE_COUNT = 256


@dataclass(frozen=True)
class Column:
    """An array that is computed from each crop."""

    name: str
    fingerprint: str
    compute: Callable[[Tensor], Tensor]  # from bytes [batch, height, width, 3]
    batch_pixels: int = 2**17

    @property
    def filename(self) -> str:
        return f"{self.name}-{self.fingerprint}.npy"


class ShardRows(Config, frozen=True):
    digests: list[str]  # of each row's image
    skipped: list[str]


def compute_fingerprint(*parts: object) -> str:
    return files.compute_digest([msgspec.json.encode(parts)])


def fill_cache(cache: Path, images: dict[str, Path], crops: CropConfig, columns: Sequence[Column]) -> list[str]:
    """Compute the entries that `cache` lacks for `images` (paths by digest), and return the keys of their shards."""
    keys, errors = [], list[str]()
    with tqdm(total=len(images), desc="Preparing", unit=" images", disable=None) as bar:
        for digests in split_into_shards(sorted(images), MEAN_SHARD_IMAGE_COUNT):
            keys.append(compute_fingerprint(SHARD_FORMAT, to_format1_crop_config(msgspec.to_builtins(crops)), digests))
            shard, members = cache / "shards" / keys[-1], {digest: images[digest] for digest in digests}
            if not _is_complete(shard, members, columns):
                _fill_shard(shard, members, crops, columns)
            errors += [str(find_image_error(members[digest])) for digest in read_shard_rows(shard).skipped]
            bar.update(len(digests))
    report_skipped_images(errors)
    return keys


def read_shard_rows(shard: Path) -> ShardRows:
    try:
        return msgspec.json.decode((shard / "rows.json").read_bytes(), type=ShardRows)
    except msgspec.DecodeError as error:
        raise SfumatoError(f"{shard} is damaged: delete it, and it will be computed again") from error


def map_array(path: Path) -> np.ndarray:
    """Memory-map a .npy file. NumPy's own map keeps a file descriptor, and a cache has thousands of files."""
    try:
        header = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise SfumatoError(f"{path} is damaged: delete it, and it will be computed again") from error
    data = torch.from_file(str(path), shared=False, size=header.offset + header.nbytes, dtype=torch.uint8).numpy()
    return np.ndarray(header.shape, header.dtype, data, header.offset)


def write_array(path: Path, values: Tensor) -> None:
    """Write a .npy file, with floating-point values in float16."""
    with atomic_write(path) as file:
        np.save(file, (values.half() if values.is_floating_point() else values).contiguous().numpy())


def split_into_shards(digests: list[str], mean_size: int) -> Iterator[list[str]]:
    """Split at content-defined boundaries, so that a new digest changes only one shard."""
    start = 0
    for end, digest in enumerate(digests, 1):
        if int(digest[-6:], 16) % mean_size == 0 or end == len(digests):
            yield digests[start:end]
            start = end


def _is_complete(shard: Path, images: dict[str, Path], columns: Sequence[Column]) -> bool:
    """A skipped image is read again, since installing the HEIC extra can make it readable."""
    names = ["rows.json", *(column.filename for column in columns)]
    if not all((shard / name).exists() for name in names):
        return False
    return all(find_image_error(images[digest]) for digest in read_shard_rows(shard).skipped)


def _fill_shard(shard: Path, images: dict[str, Path], config: CropConfig, columns: Sequence[Column]) -> None:
    rows, crops = ShardRows([], []), []
    for digest, path in images.items():
        try:
            image = read_training_image(path)
        except SfumatoError:
            rows.skipped.append(digest)
            continue
        rng, count = np.random.default_rng(int(digest, 16)), get_crop_count(image, config)
        crops += [sample_crop(image, config, rng) for _ in range(count)]
        rows.digests.extend([digest] * count)
    if (shard / "rows.json").exists() and read_shard_rows(shard).digests != rows.digests:
        shutil.rmtree(shard)
    write_bytes(shard / "rows.json", msgspec.json.encode(rows))
    for column in columns:
        if crops and not (shard / column.filename).exists():
            batches = torch.from_numpy(np.stack(crops)).split(max(1, column.batch_pixels // config.crop_size**2))
            write_array(shard / column.filename, torch.cat([column.compute(batch).cpu() for batch in batches]))
