"""Encode the paintings of the built-in styles with the bundled autoencoder.

usage: python tools/build_styles.py PAINTINGS    (the directory with the files that credits.toml names)

Each file keeps its other tensors, which imported ArtFusion models and models of format 1 read.
"""

import sys
from pathlib import Path

from sfumato import Style
from sfumato.device import Runtime
from sfumato.pipelines.style_encoding import encode_style_latents
from sfumato.storage.autoencoders import open_autoencoder
from sfumato.storage.catalog import BUILT_IN, SUFFIX, read_credits

RESOLUTION = 448

if len(sys.argv) != 2:
    sys.exit(__doc__)
autoencoder, runtime = open_autoencoder("autoencoder"), Runtime(Runtime.from_device("cpu").device)
for name, credit in read_credits().items():
    style, painting = Style.built_in(name), Style.from_image(Path(sys.argv[1]) / credit.file, name)
    style.tensors["latents"] = encode_style_latents(painting, autoencoder, RESOLUTION, runtime)[0].half()
    style.save(BUILT_IN / f"{name}{SUFFIX}", overwrite=True)
