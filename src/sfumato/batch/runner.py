"""Runs jobs that each write one file. It overlaps I/O with inference, isolates failures, and resumes."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeVar

from PIL import Image

from sfumato.batch.output_paths import SOURCE_KEY, check_not_input, compute_source_id
from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import check_writable_path, remove_partial_files
from sfumato.media.files import compute_digest
from sfumato.media.writing import METADATA_KEY, read_metadata, write_image
from sfumato.progress import ProgressCallback, ignore_progress


class JobLike(Protocol):
    @property
    def source(self) -> Path | str:
        """The input file or the prompt."""

    @property
    def target(self) -> Path: ...


class Outcome(NamedTuple):
    source: Path | str
    target: Path
    status: Literal["painted", "kept", "failed"]  # kept: an earlier run wrote this output from the same inputs
    problem: str | None = None


JobT = TypeVar("JobT", bound=JobLike)
# Takes the metadata that identifies the output. Returns an image, or None if it wrote the target with that metadata.
Render = Callable[[dict[str, str], ProgressCallback], Image.Image | None]


class _Cancelled(BaseException):
    """Carries the exception of a progress callback past the handlers for failed jobs."""


def run_jobs(
    jobs: Sequence[JobT],
    get_fingerprint: Callable[[JobT], str],
    load_job: Callable[[JobT], Render],
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Iterator[Outcome]:
    """Yield an outcome for each job, in order. An exception in a job becomes its outcome.

    Args:
        get_fingerprint: returns a hash of everything but `job.source` that determines the output.
        load_job: reads the inputs, one job ahead on another thread, and returns the function that runs the model.
            It is not called for an output that is up to date.
        overwrite: replace existing outputs, including those that are up to date.
        progress: receives 1 in total for each job. An exception from it stops the batch.
    """

    def read_job(job: JobT) -> tuple[Render, dict[str, str]] | None:
        source_id = compute_source_id(job.source)
        content_hash = source_id.partition("-")[2] or source_id  # a renamed input gives the same output
        fingerprint = compute_digest([get_fingerprint(job).encode(), content_hash.encode()])
        check_not_input(job.target, [job.source])
        if not overwrite and (existing := read_metadata(job.target).get("fingerprint")):
            if existing == fingerprint:
                return None
            raise SfumatoError(
                f"{job.target} was made from another input or with other settings: pass --overwrite to replace it"
            )
        check_writable_path(job.target, overwrite)
        return load_job(job), {"fingerprint": fingerprint, SOURCE_KEY: source_id}

    def report_progress(fraction: float) -> None:
        try:
            progress(fraction)
        except Exception as error:
            raise _Cancelled(error) from None

    remove_partial_files(*{job.target.parent for job in jobs})  # also where every output is up to date
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        reads = [reader.submit(read_job, job) for job in jobs[:1]]
        writes: list[Future[Outcome]] = []
        for index, job in enumerate(jobs):
            reads += [reader.submit(read_job, next_job) for next_job in jobs[index + 1 : index + 2]]
            result: Image.Image | Outcome = Outcome(job.source, job.target, "kept")
            try:
                if loaded := reads.pop(0).result():
                    result = _render_job(job, *loaded, report_progress)
            except _Cancelled as cancelled:
                raise cancelled.args[0] from None
            except Exception as error:
                result = _describe_failure(job, error)
            if writes:
                yield writes.pop().result()
            writes.append(writer.submit(_write_result, job, result, overwrite))
        yield from (write.result() for write in writes)


def _render_job(
    job: JobLike, render: Render, metadata: dict[str, str], progress: ProgressCallback
) -> Image.Image | Outcome:
    image = render(metadata, progress)
    if image is None:
        return Outcome(job.source, job.target, "painted")
    image.info[METADATA_KEY] = json.dumps(json.loads(image.info.get(METADATA_KEY, "{}")) | metadata)
    return image


def _write_result(job: JobLike, result: Image.Image | Outcome, overwrite: bool) -> Outcome:
    if isinstance(result, Outcome):
        return result
    try:
        write_image(result, job.target, overwrite)
    except Exception as error:
        return _describe_failure(job, error)
    return Outcome(job.source, job.target, "painted")


def _describe_failure(job: JobLike, error: Exception) -> Outcome:
    problem = str(error) if isinstance(error, SfumatoError | OSError) else f"{type(error).__name__}: {error}"
    is_named = str(job.source) in problem or str(job.target) in problem
    return Outcome(job.source, job.target, "failed", problem if is_named else f"{job.source}: {problem}")
