"""Style transfer from files to files, on the batch runner."""

import json
from collections.abc import Iterable, Iterator, Sequence

from PIL import Image

from sfumato.batch.file_jobs import Job, check_file_job
from sfumato.batch.runner import Outcome, Render, run_jobs
from sfumato.media.animation import Animation, check_animation_output, is_animation, read_animation, write_animation
from sfumato.media.formats import check_output_size, has_video_extra, is_video
from sfumato.media.reading import read_image
from sfumato.media.writing import METADATA_KEY
from sfumato.pipelines.style_transfer import StyleTransfer
from sfumato.progress import ProgressCallback, ignore_progress


def stylize_files(
    transfer: StyleTransfer, jobs: Sequence[Job], overwrite: bool, progress: ProgressCallback = ignore_progress
) -> Iterator[Outcome]:
    """Apply `transfer` to the file of each job, and yield the outcomes in order, as `run_jobs` does."""

    def load_job(job: Job) -> Render:
        check_file_job(job, overwrite)
        if is_video(job.source):
            from sfumato.pipelines.video import paint_video

            return lambda metadata, progress: paint_video(
                transfer, job, json.dumps(transfer.metadata | metadata), overwrite, progress
            )
        if is_animation(job.source):
            animation = read_animation(job.source)
            return lambda metadata, progress: _paint_animation(transfer, animation, job, metadata, overwrite, progress)
        photo = read_image(job.source)
        check_output_size(job.target, transfer.get_sizes(photo.size)[0])
        return lambda _, progress: transfer(photo, progress=progress)

    fingerprint = transfer.fingerprint
    return run_jobs(jobs, lambda _: fingerprint, load_job, overwrite, progress)


def _paint_animation(
    transfer: StyleTransfer,
    animation: Animation,
    job: Job,
    metadata: dict[str, str],
    overwrite: bool,
    progress: ProgressCallback,
) -> None:
    """Write every frame of `animation`. Timed frames follow the optical flow if the video extra is installed."""
    output_sizes = [transfer.get_sizes(frame.size)[0] for frame in animation.frames]
    check_animation_output(job.target, output_sizes)
    check_output_size(job.target, max(output_sizes, key=max))
    paintings: Iterable[Image.Image] = map(transfer, animation.frames)
    if animation.durations_ms and has_video_extra():
        from sfumato.pipelines.video import paint_frames

        paintings = paint_frames(transfer, animation.frames)
    frames = []
    for painting in paintings:
        frames.append(painting)
        progress(1 / len(output_sizes))
    frames[0].info[METADATA_KEY] = json.dumps(transfer.metadata | metadata)
    write_animation(animation._replace(frames=frames), job.target, overwrite)
