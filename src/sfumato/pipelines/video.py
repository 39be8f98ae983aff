"""Style transfer for videos and animations."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from sfumato.batch.file_jobs import Job
from sfumato.media.formats import check_output_size
from sfumato.media.sizes import Size
from sfumato.media.video import TimedFrame, open_video
from sfumato.media.video_writing import write_video
from sfumato.ops.keyframe_propagation import KeyFramePropagator
from sfumato.pipelines.style_transfer import StyleTransfer, resize_and_flatten_alpha
from sfumato.progress import ProgressCallback


def paint_frames(
    transfer: StyleTransfer, frames: Iterable[Image.Image], size: Size | None = None
) -> Iterator[Image.Image]:
    """Yield temporally coherent paintings for a stream of frames of one size. `size` overrides the output size."""
    frames = iter(frames)
    first = next(frames)
    (output_size, canvas_size), pending = transfer.get_sizes(first.size), deque[Image.Image]()

    def generate_canvases() -> Iterator[np.ndarray]:
        for frame in itertools.chain([first], frames):
            pending.append(frame)
            yield np.asarray(resize_and_flatten_alpha(frame, canvas_size))

    propagator = KeyFramePropagator(
        lambda canvas, offset: np.asarray(transfer.paint(Image.fromarray(canvas), noise_offset=tuple(offset))),
        transfer.compute_weight_maps(canvas_size)[:, 0, 0].contiguous().numpy(),
        transfer.request.seed,
    )
    for canvas in propagator.paint_frames(generate_canvases()):
        painting = Image.fromarray(canvas).resize(size or output_size, Image.Resampling.LANCZOS)
        yield transfer.composite(painting, pending.popleft())


def paint_video(transfer: StyleTransfer, job: Job, comment: str, overwrite: bool, progress: ProgressCallback) -> None:
    """Write the painted `job.source` to `job.target`. A resized video gets even sides, which 4:2:0 chroma needs."""
    with open_video(job.source) as video:
        frames, pending = video.read_frames(), deque[TimedFrame]()
        first = next(frames)
        size = transfer.get_sizes(first.image.size)[0]
        if size != first.image.size:
            size = max(2, size[0] // 2 * 2), max(2, size[1] // 2 * 2)
        check_output_size(job.target, size)

        def generate_images() -> Iterator[Image.Image]:
            for index, frame in enumerate(itertools.chain([first], frames)):
                pending.append(frame)
                progress(1 / video.estimated_frame_count if index < video.estimated_frame_count else 0)
                yield frame.image

        paintings = paint_frames(transfer, generate_images(), size)
        timed_paintings = (pending.popleft()._replace(image=painting) for painting in paintings)
        write_video(video, timed_paintings, job.target, comment, overwrite)
