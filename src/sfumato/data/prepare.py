"""Builds the datasets of a task from directories of images, or from a cache of them."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from sfumato.config import Config
from sfumato.data.cache import Column, fill_cache, read_shard_rows
from sfumato.data.captions import get_caption, read_captioned_images
from sfumato.data.crops import CropConfig, read_size_columns
from sfumato.data.datasets import CachedDataset, Dataset, UncachedDataset
from sfumato.data.metadata import Record, read_records, report_excluded
from sfumato.data.migrations import migrate_index
from sfumato.data.tags import TAG_COLUMN_NAME, add_tags
from sfumato.data.texts import CaptionedDataset, Captioning
from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import write_bytes
from sfumato.media.files import hash_file

FORMAT = 2
MAX_CROP_COUNT = 64  # per image, when DatasetSpec.min_row_count raises it

Datasets = dict[str, Dataset]  # by role: paintings, photos, validation


class DatasetSpec(NamedTuple):
    """What a task needs from one directory."""

    crops: CropConfig
    columns: list[Column]
    captioning: Captioning | None = None
    required: bool = True
    split: str = "train"
    min_row_count: int = 0  # a small directory gets more crops per image


class IndexEntry(Config, frozen=True):
    directory: str
    crops: CropConfig
    shards: list[str]
    groups: dict[str, str]  # by digest
    records: dict[str, Record] = msgspec.field(default_factory=dict)  # by digest, if the recipe reads captions


class CacheIndex(Config, frozen=True):
    format: int
    datasets: dict[str, IndexEntry]  # by role


def prepare_datasets(
    specs: dict[str, DatasetSpec],
    directories: dict[str, Path],
    cache: Path | None,
    seed: int = 0,
    balance_column: str = "",
) -> Datasets:
    """Update `cache` from `directories`, and open it. Without a cache, each sample is cropped from its file.

    If `directories["paintings"]` is itself a cache, it is used instead, and checked against its source directories.
    If those no longer exist, it must hold all that `specs` need.
    """
    specs = specs | {"validation": specs["paintings"]._replace(required=False, split="val", min_row_count=0)}
    if unused := directories.keys() - specs.keys():
        raise SfumatoError(f"this recipe takes no --{unused.pop()}")
    stored: dict[str, IndexEntry] = {}
    if is_cache(source := directories["paintings"]):
        cache, stored = cache and source, _read_index(source).datasets
        sources = {role: Path(entry.directory) for role, entry in stored.items() if role in specs}
        given = {role: path for role, path in directories.items() if role != "paintings"}
        directories = {role: path for role, path in sources.items() if path.is_dir()} | given
    if missing := [role for role, spec in specs.items() if spec.required and role not in directories | stored]:
        raise SfumatoError(f"this recipe requires --{missing[0]} DIRECTORY")
    records = {role: _find_images(path, specs[role], balance_column) for role, path in directories.items()}
    if not cache:
        if absent := sorted(stored.keys() & specs.keys() - records.keys()):
            path = stored[absent[0]].directory
            raise SfumatoError(f"train.cache=false requires {path}, which does not exist: pass --set train.cache=true")
        return {role: _open_uncached(records[role], specs[role], seed, balance_column) for role in records}
    entries = stored | {
        role: _fill_entry(cache, directories[role], records[role], specs[role], balance_column) for role in records
    }
    if entries != stored:
        write_bytes(cache / "index.json", msgspec.json.encode(CacheIndex(FORMAT, entries)))
    return {role: _open_cached(cache, entry, specs[role], seed) for role, entry in entries.items() if role in specs}


def is_cache(directory: Path) -> bool:
    return any(directory.glob("shards/*/rows.json"))


def _find_images(directory: Path, spec: DatasetSpec, balance_column: str) -> dict[Path, Record]:
    if spec.captioning:
        records = read_captioned_images(directory, spec.split, spec.captioning.config)
        return records if spec.crops.resolution_range else {x: records[x] | read_size_columns(x) for x in records}
    return read_records(directory, directory.glob("metadata.jsonl") if balance_column else ())


def _fill_entry(
    cache: Path, directory: Path, records: dict[Path, Record], spec: DatasetSpec, balance_column: str
) -> IndexEntry:
    unreadable = {path for path in records if not os.access(path, os.R_OK)}
    report_excluded("Images without read permission", unreadable)
    images = {hash_file(path): path for path in records if path not in unreadable}
    report_excluded("Skipped duplicate files", records.keys() - unreadable - set(images.values()))
    crop_count = max(spec.crops.crop_count, min(MAX_CROP_COUNT, spec.min_row_count // max(1, len(images))))
    crops = msgspec.structs.replace(spec.crops, crop_count=crop_count)
    by_digest = {digest: records[path] for digest, path in images.items()}
    groups = {digest: group for digest, record in by_digest.items() if (group := record.get(balance_column.lower()))}
    shards = fill_cache(cache, images, crops, spec.columns)
    return IndexEntry(str(directory.resolve()), crops, shards, groups, by_digest if spec.captioning else {})


def _read_index(cache: Path) -> CacheIndex:
    try:
        index = msgspec.json.decode((cache / "index.json").read_bytes(), type=dict)
        if index["format"] > FORMAT:
            raise SfumatoError(f"{cache} has cache format {index['format']}, newer than {FORMAT}: upgrade Sfumato")
        return msgspec.convert(migrate_index(index) if index["format"] == 1 else index, CacheIndex)
    except (FileNotFoundError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise SfumatoError(f"{cache} is unfinished or damaged: run `sfumato prepare` again to complete it") from error


def _open_uncached(records: dict[Path, Record], spec: DatasetSpec, seed: int, balance_column: str) -> Dataset:
    groups = {path: record.get(balance_column.lower(), "") for path, record in records.items()}
    images = UncachedDataset(groups, spec.crops, spec.columns, seed)
    return _add_captions(images, {str(path): record for path, record in records.items()}, spec, None)


def _open_cached(cache: Path, entry: IndexEntry, spec: DatasetSpec, seed: int) -> Dataset:
    shards = [cache / "shards" / key for key in entry.shards]
    files = [shard / column.filename for shard in shards if read_shard_rows(shard).digests for column in spec.columns]
    expected = msgspec.structs.replace(spec.crops, crop_count=max(spec.crops.crop_count, entry.crops.crop_count))
    if entry.crops != expected or not all(file.exists() for file in files):
        raise SfumatoError(f"{cache} was made with other settings or encoders, and {entry.directory} does not exist")
    return _add_captions(CachedDataset(shards, spec.columns, entry.groups, seed), entry.records, spec, cache)


def _add_captions(images: Dataset, records: dict[str, Record], spec: DatasetSpec, cache: Path | None) -> Dataset:
    if not spec.captioning:
        return images
    if not all(get_caption(records.get(key, {}), spec.captioning.config) for key in images.keys):
        raise SfumatoError(f"{cache} lacks the captions that this recipe reads, and its source does not exist")
    if any(column.name == TAG_COLUMN_NAME for column in spec.columns):
        records = add_tags(images, records)
    return CaptionedDataset(images, records, spec.captioning, cache)
