"""Time a recipe's preparation and training, with their peak memory, on generated images.

To see how memory grows with the data, compare two values of --images, with a small --image-size.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from timing import SFUMATO, build_parser, print_timing, time_command

from sfumato.training.recipes import load_recipe

CAPTION_COUNT = 1000  # distinct ones, which bounds the time of T5

parser = build_parser(__doc__)
parser.add_argument("recipe")
parser.add_argument("--images", type=int, default=32)
parser.add_argument("--image-size", type=int, default=512)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
arguments = parser.parse_args()


def write_dataset(directory):
    directory.mkdir()
    rng = np.random.default_rng(0)
    with (directory / "metadata.jsonl").open("w") as metadata:
        for index in range(arguments.images):
            image = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
            image.resize((arguments.image_size,) * 2).save(directory / f"{index}.jpg")
            print(json.dumps({"file_name": f"{index}.jpg", "text": f"study {index % CAPTION_COUNT}"}), file=metadata)


recipe = load_recipe(arguments.recipe, arguments.overrides)
options = [arguments.recipe, "--device", arguments.device, *(f"--set={x}" for x in arguments.overrides)]
with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    write_dataset(images := directory / "images")
    data = ["--data", images, *(["--photos", images] if getattr(recipe, "photos", None) else [])]
    if recipe.train.cache:
        time_command(f"prepare, {arguments.images} images", *SFUMATO, "prepare", *options, *data, "-o", f"{name}/cache")
        data = ["--data", directory / "cache"]
    short, long = (
        time_command(
            f"train --steps {steps}", *SFUMATO, "train", *options, *data, "-o", f"{name}/{steps}", "--steps", steps
        )
        for steps in (1, 1 + arguments.steps)
    )
    print_timing(f"one step of {recipe.train.batch_size} samples, by difference", (long - short) / arguments.steps)
