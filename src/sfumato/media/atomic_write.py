"""Atomic file writes: a file is replaced by a complete one or not at all."""

import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sfumato.errors import SfumatoError


class _CheckedFile(io.BufferedRandom):
    """Hides its descriptor. Pillow and NumPy would write to it directly, and can miss a short write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


def check_writable_path(path: Path, overwrite: bool) -> None:
    """Refuse a `path` that `atomic_write` would refuse. Call this before slow work."""
    if path.is_dir():
        raise SfumatoError(f"{path} is a directory, not a file")
    if path.exists():
        if not path.is_file():
            raise SfumatoError(f"{path} is not a regular file")
        if not overwrite:
            raise SfumatoError(f"{path} exists already: pass --overwrite to replace it")
        if not os.access(path, os.W_OK):
            raise SfumatoError(f"{path} is read-only")


@contextmanager
def atomic_write(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a hidden partial file, which becomes `path` if the block succeeds and is deleted otherwise.

    A symbolic link is followed, and a replaced file keeps its mode.

    Raises:
        SfumatoError: `check_writable_path` refuses `path`, or a write fails.
    """
    check_writable_path(path, overwrite)
    target = Path(os.path.realpath(path))
    partial_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_files(target.parent)
        with _lock_partial_file(partial_path, blocking=True):
            with _CheckedFile(io.FileIO(partial_path, "x+")) as file:
                with suppress(OSError):  # the target is new, or the file system has no modes
                    shutil.copymode(target, partial_path)
                yield file
                file.flush()
                os.fsync(file.raw.fileno())
            check_writable_path(path, overwrite)
            partial_path.replace(target)
    except OSError as error:
        raise SfumatoError(f"cannot write {path}: {error.strerror or error}") from error


def write_bytes(path: Path, data: bytes, overwrite: bool = True) -> None:
    with atomic_write(path, overwrite) as file:
        file.write(data)


def remove_partial_files(*directories: Path) -> None:
    """Delete the partial files of killed processes. Those of live writers are locked, and stay."""
    for directory in directories:
        for path in directory.glob(f".{'[0-9a-f]' * 32}.part*"):
            with suppress(OSError), _lock_partial_file(path.with_suffix(".part"), blocking=False):
                pass


@contextmanager
def _lock_partial_file(path: Path, blocking: bool) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies, and then delete `path` and the lock file."""
    from filelock import FileLock  # imports asyncio, which `--help` does not need

    lock_path = path.with_suffix(".part-lock")
    with FileLock(lock_path).acquire(blocking=blocking):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # on Windows, releasing the lock deletes it
                lock_path.unlink()
