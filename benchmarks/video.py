"""Time video at 512 px, and compare its warping error with that of painting each frame alone with one seed."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from timing import SFUMATO, build_parser, time_command

from sfumato import Stylizer
from sfumato.evaluation.flicker import compute_warping_error
from sfumato.media.formats import is_video
from sfumato.media.reading import read_opaque_image
from sfumato.media.video import open_video
from sfumato.pipelines.video import paint_frames
from sfumato.storage.catalog import DEFAULT_MODEL

PAN_SPEED = 2.5  # pixels per frame

parser = build_parser(__doc__)
parser.add_argument("source", type=Path, help="a video, or a photo to pan across")
parser.add_argument("--frames", type=int, default=49, help="for the API")
parser.add_argument("--style", default="monet")
parser.add_argument("--model", default=DEFAULT_MODEL)
arguments = parser.parse_args()


def read_frames(source, count):
    if is_video(source):
        with open_video(source) as video:
            frames = itertools.islice(video.read_frames(), count)
            return [ImageOps.contain(frame.image.convert("RGB"), (512, 512)) for frame in frames]
    photo = ImageOps.fit(read_opaque_image(source), (513 + round(PAN_SPEED * count), 512))
    return [photo.resize((512, 512), Image.LANCZOS, (x, 0, x + 512, 512)) for x in PAN_SPEED * np.arange(count)]


transfer = Stylizer.from_pretrained(arguments.model, arguments.device).prepare(arguments.style)
frames = read_frames(arguments.source, arguments.frames)
independent = list(map(transfer, frames))  # also the warm-up
start_time = time.perf_counter()
coherent = list(paint_frames(transfer, frames))
print(f"API, {frames[0].width} x {frames[0].height}: {len(frames) / (time.perf_counter() - start_time):.1f} frames/s")
errors = [compute_warping_error(map(np.asarray, frames), map(np.asarray, x)) for x in (coherent, independent, frames)]
print("Warping error {:.2f}; frame by frame {:.2f}; of the source {:.2f}".format(*errors), flush=True)
if is_video(arguments.source):
    with tempfile.TemporaryDirectory() as directory, open_video(arguments.source) as video:
        options = ["--style", arguments.style, "--size", 512, "--model", arguments.model, "--device", arguments.device]
        seconds = time_command("CLI", *SFUMATO, "stylize", arguments.source, *options, "-o", f"{directory}/")
        print(
            f"CLI: {sum(1 for _ in video.read_frames()) / seconds:.1f} frames/s, with start-up, decoding and encoding"
        )
