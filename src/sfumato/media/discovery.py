"""Finds the image files in a directory tree."""

from contextlib import suppress
from pathlib import Path

from PIL import Image

from sfumato.errors import SfumatoError
from sfumato.media.formats import IMAGE_INPUTS
from sfumato.media.image_file import PILLOW_FORMATS


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, sorted, without hidden ones. A linked directory is listed once."""
    if not directory.is_dir():
        raise SfumatoError(f"{directory} is not a directory")
    files, pending, links = [], [directory], list[Path]()
    visited = set(directory.resolve().parents)  # a link to an ancestor would add unrelated files
    while pending or links:
        current = pending.pop() if pending else links.pop(0)  # links last, so that files keep their direct paths
        if current.resolve() not in visited:
            visited.add(current.resolve())
            for path in sorted(current.glob("[!.]*")):
                if path.is_dir():
                    (links if path.is_symlink() else pending).append(path)
                elif path.is_file():
                    files.append(path)
    return sorted(files)


def select_images(files: list[Path], directory: Path) -> list[Path]:
    """Return the `files` that have an image's suffix or header. If there are none, the error names `directory`."""
    images = [path for path in files if path.suffix.lower() in IMAGE_INPUTS or _has_image_header(path)]
    if not images:
        raise SfumatoError(f"{directory} holds no images")
    return images


def find_images(directory: Path) -> list[Path]:
    return select_images(list_visible_files(directory), directory)


def _has_image_header(path: Path) -> bool:
    """TIFF is left out: under another suffix it is a camera's raw file, of which only the thumbnail is readable."""
    with suppress(Exception), Image.open(path, formats=PILLOW_FORMATS):
        return True
    return False
