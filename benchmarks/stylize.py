"""Time style transfer through the API and the command line.

A peer's command is given the paths of the photo and of a 512 px painting, and prints its seconds after warm-up last.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from PIL import Image, ImageOps
from timing import SFUMATO, build_parser, compare_with_peer, time_command, time_function

from sfumato import Layer, Stylizer
from sfumato.media.reading import read_opaque_image
from sfumato.storage.catalog import DEFAULT_MODEL

CASES = ("api", "blend", "mask", "best", "cli", "finest", "directory")

parser = build_parser(__doc__)
parser.add_argument("photo")
parser.add_argument("painting")
parser.add_argument("--model", default=DEFAULT_MODEL)
parser.add_argument("--size", type=int, nargs=2, default=(512, 512), metavar=("WIDTH", "HEIGHT"))
parser.add_argument("--cases", nargs="+", choices=CASES, default=("api", "blend", "mask", "cli", "directory"))
parser.add_argument("--repeats", type=int, default=5, help="of each API call; a command has half as many")
parser.add_argument("--peer", action="append", default=[], metavar="COMMAND", help="compared with the case api")
arguments = parser.parse_args()

stylizer, cases = Stylizer.from_pretrained(arguments.model, arguments.device), arguments.cases
print(stylizer.runtime, "{} x {}".format(*arguments.size))
photo = ImageOps.fit(read_opaque_image(arguments.photo), arguments.size)
painting = ImageOps.fit(read_opaque_image(arguments.painting), (512, 512))
style, klee = map(stylizer.encode_style, (painting, "klee"))


def time_call(name, style, **options):
    return time_function(f"API, {name}", partial(stylizer, photo, style, **options), arguments.repeats)


with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    photo.save(photo_path := directory / "photo.jpg", quality=95)
    painting.save(painting_path := directory / "painting.png")
    command = [*SFUMATO, "stylize", "-o", f"{directory}/out/", "--model", arguments.model, "--device", arguments.device]
    time_cli = partial(time_command, repeat_count=(arguments.repeats + 1) // 2)
    if "api" in cases:
        timings = {name: time_call(name, x) for name, x in (("encoded style", style), ("new style", painting))}
        for peer in arguments.peer:
            compare_with_peer(peer, photo_path, painting_path, timings=timings)
    if "blend" in cases:
        time_call("a blend of two styles", [style, klee])
    if "mask" in cases:
        time_call("two styles and a mask", [Layer(style, mask=Image.linear_gradient("L")), klee])
    if "best" in cases:
        time_call("best quality", style, quality="best")
    if "cli" in cases:
        time_cli("python -c 'import torch'", sys.executable, "-c", "import torch")
        time_cli("CLI, built-in style", *command, photo_path, "--overwrite", "--style", "monet")
        time_cli("CLI, new style", *command, photo_path, "--overwrite", "--style", painting_path)
    if "finest" in cases:
        time_cli("CLI, brush 0", *command, photo_path, "--overwrite", "--style", "monet", "--brush", 0)
    if "directory" in cases:
        (photos := directory / "photos").mkdir()
        for index in range(10):
            photo.save(photos / f"{index}.jpg")
        for label in ("CLI, a directory of ten", "CLI, the same directory, all skipped"):
            time_command(label, *command, photos, "--style", "monet")
