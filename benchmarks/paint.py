"""Time text-to-image generation through the API and the command line."""

import tempfile
from functools import partial

from timing import SFUMATO, build_parser, time_command, time_function

from sfumato import Painter

PROMPT = "a harbour at dusk, with fishing boats"

parser = build_parser(__doc__)
parser.add_argument("--model", default="paint")
arguments = parser.parse_args()

painter = Painter.from_pretrained(arguments.model, arguments.device)
print(painter.runtime)
time_function("API, one image", partial(painter, PROMPT), 3)
time_function("API, eight images", partial(painter.batch, [PROMPT] * 8), warm_up=partial(painter, PROMPT))
with tempfile.TemporaryDirectory() as directory:
    options = ["--model", arguments.model, "--device", arguments.device, "-o", f"{directory}/"]
    time_command("CLI, one image", *SFUMATO, "paint", PROMPT, *options)
