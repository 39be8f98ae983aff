"""Prompt files, and the output paths of images that are painted from prompts."""

import csv
import io
import json
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from sfumato.batch.output_paths import OutputName, assign_output_paths
from sfumato.errors import SfumatoError
from sfumato.media.files import get_source_name
from sfumato.media.reading import ImageLike, read_opaque_image
from sfumato.media.text import read_text
from sfumato.media.writing import METADATA_KEY, read_metadata

MAX_IMAGE_COUNT = 100_000
MAX_SLUG_LENGTH = 60
DELIMITERS = ",;\t"
HEADERS = ("prompt", "prompts")

log = logging.getLogger(__name__)


class PaintJob(NamedTuple):
    source: str  # the prompt
    seed: int
    target: Path
    is_base: bool = False  # write the output of a cascade's first stage


def read_prompts(path: Path) -> list[str]:
    """Return the column `prompt` of a table with that header, and otherwise a prompt for each row or line.

    Quotes span lines only in a table with a header, or in a .csv or .tsv file. Empty prompts are skipped.
    """
    try:
        cells = _read_cells(path, read_text(path).lstrip("\n"))
    except csv.Error as error:
        raise SfumatoError(f"{path} is not valid CSV ({error}): fix its quotes, or use a .txt file") from error
    if not (prompts := [" ".join(cell.split()) for cell in cells if cell.strip()]):
        raise SfumatoError(f"{path} holds no prompts")
    return prompts


def _read_cells(path: Path, text: str) -> list[str]:
    lines, is_table = text.split("\n"), path.suffix.lower() in (".csv", ".tsv")
    if lines[0].strip().lower() in HEADERS:  # one column
        del lines[0]
    else:
        for delimiter in DELIMITERS:
            header = [cell.strip().lower() for cell in next(csv.reader(lines[:1], delimiter=delimiter))]
            if indices := [index for index, name in enumerate(header) if name in HEADERS]:
                if ignored := [name for name in header if name and name not in HEADERS]:
                    log.warning("Only the column prompt of %s is read, not: %s", path, ", ".join(ignored))
                _, *rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
                return [row[indices[0]] for row in rows if len(row) > indices[0]]
    lines = [line.rstrip(f"{DELIMITERS} ") for line in lines]  # Excel ends rows with delimiters for empty columns
    if is_table:
        return [",".join(row) for row in csv.reader((f"{line}\n" for line in lines), strict=True)]
    return [next(csv.reader([line]))[0] if re.fullmatch(r'"([^"]|"")+"', line) else line for line in lines]


def read_stored_prompt(image: ImageLike) -> str:
    """Return the prompt in the metadata of a file or a PIL image that a `Painter` made."""
    if isinstance(image, str | os.PathLike):
        metadata = read_metadata(image)
    else:
        metadata = json.loads(image.info.get(METADATA_KEY, "{}")) if isinstance(image, Image.Image) else {}
    if not isinstance(prompt := metadata.get("prompt"), str):
        read_opaque_image(image)  # an unreadable file is reported as such
        raise SfumatoError(f"{get_source_name(image)} has no stored prompt: say what to paint")
    return prompt


def slugify(prompt: str) -> str:
    """Return ASCII letters, digits and single hyphens only, which are a valid file name on every system."""
    ascii_text = unicodedata.normalize("NFKD", prompt).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall("[a-z0-9]+", ascii_text))[:MAX_SLUG_LENGTH].rstrip("-") or "painting"


def plan_paintings(
    prompts: Sequence[str], count: int, seed: int, out: str | None, label: str = "", save_base: bool = False
) -> list[PaintJob]:
    """Return `count` jobs for each distinct prompt, with seeds from `seed` up, named PROMPT`label`-SEED.png.

    With `save_base`, each is followed by a job for its base image, whose name ends in -base.
    """
    if not 0 < (total := len(prompts) * count) <= MAX_IMAGE_COUNT:
        raise SfumatoError(f"the image count must be from 1 to {MAX_IMAGE_COUNT:,}, got {total:,}")
    pairs = [(prompt, each) for prompt in dict.fromkeys(prompts) for each in range(seed, seed + count)]
    names = [OutputName(prompt, slugify(prompt) + label, f"-{each}.png") for prompt, each in pairs]
    jobs = []
    for pair, path in zip(pairs, assign_output_paths(names, out, "_"), strict=True):
        jobs.append(PaintJob(*pair, path))
        if save_base:
            jobs.append(PaintJob(*pair, path.with_stem(f"{path.stem}-base"), is_base=True))
    return jobs
