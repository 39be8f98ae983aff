"""File names and hashes."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path


def get_source_name(source: object) -> str:
    """Return the file name of a path, without directories, so that published metadata does not reveal them."""
    return Path(source).name if isinstance(source, str | os.PathLike) else "image"


def is_file_name(out: str) -> bool:
    """Return whether `out` names a file: it has a suffix and is not an existing directory."""
    return bool(Path(out).suffix) and not out.endswith(("/", "\\")) and not Path(out).is_dir()


def resolve_output_path(out: str | None, name: str) -> Path:
    """Return `out` if it names a file, and otherwise `name` in the directory `out`."""
    return Path(out) if out and is_file_name(out) else Path(out or ".") / name


def compute_digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.hexdigest()[:20]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]
