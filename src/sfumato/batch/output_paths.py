"""The one rule that maps inputs (files or prompts) to output paths."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sfumato.errors import SfumatoError
from sfumato.media.files import compute_digest, hash_file, is_file_name
from sfumato.media.writing import read_metadata

SOURCE_KEY = "source"  # the metadata key of `compute_source_id`


class OutputName(NamedTuple):
    """The default path of the output for `source`. A name collision inserts an index between the two parts."""

    source: Path | str  # an input file or a prompt
    prefix: str  # relative to the output directory
    suffix: str


def assign_output_paths(names: Sequence[OutputName], out: str | None, separator: str = "-") -> list[Path]:
    """Return a distinct path for each of `names`. A source keeps the path of its existing output.

    Args:
        out: a file name, for one output, or else the output directory. None is the current directory.
        separator: precedes the index of a colliding name, from 2 up.

    Raises:
        SfumatoError: `out` is a file name and there are several outputs.
    """
    if out and is_file_name(out):
        if len(names) > 1:
            raise SfumatoError(f"{len(names)} outputs cannot go to the one file {out}: give a directory")
        return [Path(out)]

    def format_path(name: OutputName, index: int) -> Path:
        return Path(out or ".") / (name.prefix + f"{separator}{index}" * (index > 1) + name.suffix)

    groups = defaultdict(list)
    for name in names:  # casefolded, because most desktop file systems ignore case
        groups[name.prefix.casefold(), name.suffix.casefold()].append(name)
    paths: dict[OutputName, Path] = {}
    for group in groups.values():
        owners: dict[int, str] = {}
        for name in {name.prefix: name for name in group}.values():
            for index in itertools.count(1):
                if owner := read_metadata(format_path(name, index)).get(SOURCE_KEY):
                    owners[index] = str(owner)
                elif index > len(group):
                    break
        paths |= {name: format_path(name, index) for name, index in _assign_indices(group, owners).items()}
    return [paths[name] for name in names]


def _assign_indices(group: list[OutputName], owners: dict[int, str]) -> dict[OutputName, int]:
    """Match sources to the `owners` of existing outputs by name and content, then by name, then take free indices."""
    indices, unclaimed = {}, dict(owners)
    compare_contents = bool(owners) and len(group) + len(owners) > 2
    for get_id in [compute_source_id] * compare_contents + [_hash_name]:
        for name in (name for name in group if name not in indices):
            source_id = get_id(name.source)
            if index := next((index for index, owner in unclaimed.items() if owner.startswith(source_id)), None):
                indices[name] = index
                del unclaimed[index]
    free = (index for index in range(1, len(group) + len(owners) + 1) if index not in owners)
    return {name: indices.get(name) or next(free) for name in group}


def compute_source_id(source: Path | str) -> str:
    """Return hashes of a file's name and content, or of a prompt. Unlike a name, they are safe to publish."""
    readable = isinstance(source, Path) and source.is_file() and os.access(source, os.R_OK)
    return _hash_name(source) + (hash_file(Path(source)) if readable else "")


def _hash_name(source: Path | str) -> str:
    return compute_digest([(source.name if isinstance(source, Path) else source).encode(errors="surrogatepass")]) + "-"


def check_not_input(target: Path, inputs: Iterable[object]) -> None:
    """Refuse a `target` that is one of the files among `inputs`, under any name, even with `overwrite`."""
    for source in inputs:
        if isinstance(source, Path) and target.exists() and source.exists() and target.samefile(source):
            raise SfumatoError(f"the output {target} is its own input {source}: choose another output path")


def truncate_utf8(text: str, max_bytes: int) -> str:
    """Return the longest prefix of `text` that takes at most `max_bytes` in a file name."""
    while len(text.encode(errors="replace")) > max_bytes:
        text = text[:-1]
    return text
