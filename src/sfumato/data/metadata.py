"""The metadata of a data directory: SemArt's tables, Hugging Face metadata, or a .txt beside each image."""

import csv
import html
import io
import logging
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from sfumato.errors import SfumatoError
from sfumato.media.discovery import list_visible_files, select_images
from sfumato.media.text import read_text

Record = dict[str, str]  # by column name, in lower case

SPLITS = {"train": ("train",), "val": ("val", "validation"), "test": ("test",)}
MAX_LISTED_NAMES = 50
RUN_ENTRIES = ("checkpoint.pt", "log.jsonl", "model", "samples", "tensorboard")
CACHE_ENTRIES = ("index.json", "shards", "texts")

log = logging.getLogger(__name__)


def list_training_images(directory: Path) -> list[Path]:
    """Return the images under `directory`, except those of a run or a cache inside it, and log the other files."""
    files = list_visible_files(directory)
    images = select_images(files, directory)
    runs = {path.parent for path in files if path.name == "checkpoint.pt"}
    caches = {path.parents[2] for path in files if path.name == "rows.json" and path.parents[1].name == "shards"}
    generated = {run / name for run in runs for name in RUN_ENTRIES}
    generated |= {cache / name for cache in caches for name in CACHE_ENTRIES}
    others = [
        path.relative_to(directory)
        for path in set(files).difference(images)
        if not _is_metadata(path) and generated.isdisjoint([path, *path.parents])
    ]
    report_excluded(f"Files in {directory} that are not images", others)
    return [path for path in images if path.parent not in generated]


def read_split(directory: Path, split: str) -> dict[Path, Record]:
    """Return the records of the images in `split`. A directory without splits serves as any split."""
    if split not in SPLITS:
        raise SfumatoError(f"the split must be one of {', '.join(SPLITS)}, got {split!r}")
    if any(directory.glob("semart_*.csv")):
        table = directory / f"semart_{split}.csv"
        if not table.is_file():
            raise SfumatoError(f"{directory} has SemArt's tables, but not {table.name}")
        records = _match_records({table: read_semart(table)}, list_training_images(directory))
    else:
        existing = [name for names in SPLITS.values() for name in names if (directory / name).is_dir()]
        if existing and not any(directory.glob("metadata.*")):
            if not (matches := [name for name in existing if name in SPLITS[split]]):
                raise SfumatoError(f"{directory} has no subdirectory {split}: give the directory of the split")
            directory /= matches[0]
        tables = [*sorted(directory.rglob("metadata.csv")), *sorted(directory.rglob("metadata.jsonl"))]
        records = read_records(directory, tables)
    return {path: _read_sidecar(path) | record for path, record in records.items()}


def read_records(directory: Path, tables: Iterable[Path]) -> dict[Path, Record]:
    """Return a record for every image under `directory`. It is empty if none of `tables` lists the image."""
    images = list_training_images(directory)
    return {path: {} for path in images} | _match_records({table: _read_table(table) for table in tables}, images)


def read_semart(table: Path) -> dict[Path, Record]:
    """Read a SemArt table: tab-separated ISO-8859-1 or UTF-8, with HTML entities and unbalanced quotes."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = table.read_text(encoding="latin-1")
    if not text.startswith("IMAGE_FILE\t"):
        raise SfumatoError(f"{table} must be tab-separated ISO-8859-1 or UTF-8, with IMAGE_FILE as its first column")
    header, *rows = _parse_rows(table, text, delimiter="\t", quoting=csv.QUOTE_NONE)
    records = _build_records(table, header, [[html.unescape(_unquote_cell(cell)) for cell in row] for row in rows])
    return {table.parent / "Images" / record.pop("image_file"): record for record in records}


def report_excluded(description: str, names: Collection[object]) -> None:
    """Log a warning with the count of `names` and the first `MAX_LISTED_NAMES`, if there are any."""
    if names:
        listed = ", ".join(repr(name) for name in sorted(map(str, names))[:MAX_LISTED_NAMES])
        suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
        log.warning("%s (%s): %s%s", description, f"{len(names):,}", listed, suffix)


def _is_metadata(path: Path) -> bool:
    return path.suffix == ".txt" or path.name.startswith(("metadata.", "semart_"))


def _read_table(table: Path) -> dict[Path, Record]:
    records = list(_read_jsonl(table) if table.suffix == ".jsonl" else _read_csv(table))
    if records and "file_name" not in records[0]:
        raise SfumatoError(f"{table} has no column file_name in its first line, only {', '.join(records[0])}")
    names = [record.pop("file_name", "").replace("\\", "/") for record in records]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    report_excluded(f"Images with several rows in {table}, of which the last is used", repeated)
    return {table.parent / name: record for name, record in zip(names, records, strict=True)}


def _read_jsonl(table: Path) -> Iterator[Record]:
    try:
        return map(_normalize_record, msgspec.json.Decoder(dict).decode_lines(read_text(table)))
    except msgspec.DecodeError as error:
        raise SfumatoError(f"{table} must have a JSON object on each line: {error}") from error


def _read_csv(table: Path) -> Iterator[Record]:
    """Excel separates by semicolons in locales with a decimal comma, and may state that in a line `sep=;`."""
    text = re.sub(r"\Asep=.\n", "", read_text(table))
    first_line = text.lstrip().partition("\n")[0][:4096]
    for delimiter in ",;\t":
        if "file_name" in (name.strip().lower() for name in next(csv.reader([first_line], delimiter=delimiter))):
            header, *rows = _parse_rows(table, text, delimiter=delimiter)
            return _build_records(table, header, rows)
    raise SfumatoError(f"{table} has no column file_name in its first line, {first_line[:200]!r}")


def _parse_rows(table: Path, text: str, **dialect: Any) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text), strict=True, **dialect)
    try:
        return [row for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise SfumatoError(
            f"{table}, line {reader.line_num}: a quote is not closed or not doubled ({error})"
        ) from error


def _build_records(table: Path, header: list[str], rows: list[list[str]]) -> Iterator[Record]:
    for row in rows:
        if any(row[len(header) :]):
            raise SfumatoError(f"{table}: the row of {row[0]!r} has more cells than the header: put its text in quotes")
        yield _normalize_record(dict.fromkeys(header) | dict(zip(header, row, strict=False)))


def _normalize_record(row: dict[str, Any]) -> Record:
    return {sys.intern(key.strip().lower()): _format_cell(value) for key, value in row.items()}


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value))
    return "" if value is None else str(value).strip()


def _unquote_cell(cell: str) -> str:
    """Remove the quoting that each save in Excel adds to a cell that contains a comma or a quote."""
    match = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return _unquote_cell(match[1].replace('""', '"')) if match and re.search('[,"]', match[1]) else cell


def _match_records(tables: dict[Path, dict[Path, Record]], images: list[Path]) -> dict[Path, Record]:
    existing, matched = {_normalize_path(path): path for path in images}, dict[Path, Record]()
    for table, records in tables.items():
        paths = {listed: existing.get(_normalize_path(listed)) for listed in records}
        report_excluded(f"Images in {table} that do not exist", [listed.name for listed in paths if not paths[listed]])
        matched |= {path: records[listed] for listed, path in paths.items() if path}
    return matched


def _normalize_path(path: Path) -> str:
    """File systems differ in their Unicode normalisation."""
    return unicodedata.normalize("NFKC", str(path))


def _read_sidecar(image: Path) -> Record:
    paths = [path for path in (image.with_suffix(".txt"), Path(f"{image}.txt")) if path.is_file()]
    return {"text": read_text(paths[0]).strip()} if paths else {}
