"""Jobs whose inputs are image and video files: discovery, default names, and checks that need no model."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sfumato.batch.output_paths import OutputName, assign_output_paths, check_not_input, truncate_utf8
from sfumato.errors import SfumatoError
from sfumato.media.animation import check_animation_output, get_default_suffix
from sfumato.media.atomic_write import check_writable_path
from sfumato.media.discovery import list_visible_files, select_images
from sfumato.media.formats import VIDEO_OUTPUTS, is_video, require_video
from sfumato.media.reading import open_image
from sfumato.media.writing import check_output_path, read_metadata

NAME_MARKER = "-painted"
MAX_STEM_BYTES = 240

log = logging.getLogger(__name__)


class Job(NamedTuple):
    source: Path
    target: Path


def plan_file_jobs(contents: Sequence[Path], out: str | None, style_labels: Sequence[str]) -> list[Job]:
    """Return a job for each file of `contents` and each image in its directories, named STEM-painted-LABELS."""
    sources, label = _find_sources(contents, Path(out or ".")), format_style_label(style_labels)
    names = []
    for source, relative_path in sources.items():
        stem = truncate_utf8(relative_path.stem, MAX_STEM_BYTES - len(f"{NAME_MARKER}{label}".encode(errors="replace")))
        suffix = get_default_suffix(source)
        names.append(OutputName(source, str(relative_path.with_name(stem + NAME_MARKER)), f"-{label}{suffix}"))
    return list(map(Job, sources, assign_output_paths(names, out)))


def format_style_label(style_labels: Sequence[str]) -> str:
    """Return the part of a file name that names the styles."""
    return truncate_utf8("+".join(style_labels)[:60], 120)


def check_file_job(job: Job, overwrite: bool) -> None:
    """Refuse a job that the file headers show to be impossible. An output with a fingerprint is left to the runner."""
    check_not_input(job.target, [job.source])
    overwrite = overwrite or "fingerprint" in read_metadata(job.target)
    if not is_video(job.source):
        with open_image(job.source) as file:
            frame_count = len(file.frame_indices)
        if frame_count > 1:
            check_animation_output(job.target)
        check_output_path(job.target, overwrite)
    elif job.target.suffix.lower() in VIDEO_OUTPUTS:
        require_video()
        check_writable_path(job.target, overwrite)
    else:
        raise SfumatoError(f"{job.target}: a video is written as {', '.join(VIDEO_OUTPUTS)}")


def _find_sources(contents: Sequence[Path], output_directory: Path) -> dict[Path, Path]:
    """Map each input file to its path relative to `output_directory`.

    Earlier outputs are excluded, unless they are the only inputs and a second run would not find the new outputs.
    """
    sources: dict[Path, Path] = {}
    for content in contents:
        if content.is_dir():
            files = list_visible_files(content)
            images = select_images(files, content)
            sources |= {path: path.relative_to(content) for path in images}
            if skipped := {*files} - {*images} - {*contents}:
                log.warning("Skipped files that are not images (%d), such as %s", len(skipped), min(skipped))
        elif content.exists():
            sources[content] = Path(content.name)
        else:
            raise SfumatoError(f"{content}: no such file")
    originals = {path: relative for path, relative in sources.items() if "styles" not in read_metadata(path)}
    if not originals:
        if any(output_directory.resolve().is_relative_to(path.resolve()) for path in contents if path.is_dir()):
            raise SfumatoError("there is nothing but earlier outputs to paint")
        return sources
    if outputs := sources.keys() - originals.keys():
        log.warning("Earlier outputs are not painted again (%d), such as %s", len(outputs), min(outputs))
    return originals
