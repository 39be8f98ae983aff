"""The built-in styles, and the default model's name. It imports no torch, so that listing them is quick."""

import tomllib
from pathlib import Path

from sfumato.config import Config, parse_config

BUILT_IN = Path(__file__).parents[1] / "assets" / "styles"
SUFFIX = ".style"
DEFAULT_MODEL = "one-pass"


class Credit(Config, frozen=True):
    look: str
    title: str
    artist: str
    collection: str  # where the image came from
    file: str  # its name in the training catalog


def read_credits() -> dict[str, Credit]:
    path = BUILT_IN / "credits.toml"
    return parse_config(tomllib.loads(path.read_text(encoding="utf-8")), dict[str, Credit], path)
