"""Text-to-image into files, on the batch runner."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import torch

from sfumato.batch.runner import Outcome, Render, run_jobs
from sfumato.media.files import compute_digest, hash_file
from sfumato.pipelines.paint_options import PaintRequest
from sfumato.pipelines.prompts import PaintJob
from sfumato.pipelines.text_to_image import Options, Painter, PaintResult
from sfumato.progress import ProgressCallback


def paint_files(
    painter: Painter, jobs: Sequence[PaintJob], options: Options, overwrite: bool, progress: ProgressCallback
) -> Iterator[Outcome]:
    """Paint the prompt of each job, and yield the outcomes in order, as `run_jobs` does."""
    request = painter.resolve_options(**options | Options(seed=max(job.seed for job in jobs)))

    @functools.lru_cache(1)  # the job for a base image follows the job for its final image
    def paint(prompt: str, seed: int, progress: ProgressCallback) -> PaintResult:
        return next(painter.generate(request, [prompt], [seed], progress))

    def load_job(job: PaintJob) -> Render:
        return lambda _, progress: paint(job.source, job.seed, progress)[job.is_base]

    fingerprint = compute_fingerprint(painter, request)
    return run_jobs(jobs, lambda job: f"{fingerprint} {job.seed} {job.is_base}", load_job, overwrite, progress)


def upscale_files(
    painter: Painter, path: Path, prompt: str | None, jobs: Sequence[PaintJob], options: Options, overwrite: bool
) -> Iterator[Outcome]:
    """Upscale the image at `path` with the seed of each job."""

    def load_job(job: PaintJob) -> Render:
        return lambda *_: painter.upscale(path, prompt, **options | Options(seed=job.seed))

    fingerprint = f"{compute_fingerprint(painter, painter.resolve_options(**options))} {hash_file(path)} {prompt}"
    return run_jobs(jobs, lambda job: f"{fingerprint} {job.seed}", load_job, overwrite)


def compute_fingerprint(painter: Painter, request: PaintRequest) -> str:
    """Return a hash of all but the prompt and the seed that determines an image."""
    settings = [painter.build_metadata(request, None, 0) | {"model": None}, [x.config for x in request.model.stages]]
    parts = [msgspec.json.encode(settings), *(image.tobytes() for image in (request.image, request.mask) if image)]
    for network in request.model.get_networks().values():  # training changes every tensor, so one row of each suffices
        parts += [torch.atleast_2d(tensor)[0].cpu().numpy().tobytes() for tensor in network.state_dict().values()]
    if request.needs_repaint:
        parts.append(painter.stylizer.prepare(request.style or "self").fingerprint.encode())
    return compute_digest(parts)
