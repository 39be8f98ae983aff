"""`--settings-from`: the settings in an earlier output become the defaults of a command."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from sfumato import __version__
from sfumato.errors import SfumatoError

STYLES_KEY = "sfumato.stored_styles"
NUMERIC_KEYS = ("seed", "size", "dpi", "brush", "strength", "steps", "eta", "content_scale", "style_scale", "detail")

log = logging.getLogger(__name__)


@dataclass
class StyleChoice:
    """One style, from the command line or from an output's metadata. `seed` is that of a stored `prompt`."""

    style: str
    weight: float = 1.0
    mask: str | None = None
    crop: tuple[float, float, float, float] | None = None
    prompt: str | None = None
    seed: int | None = None

    def get_label(self) -> str:
        if self.prompt is None:
            return Path(self.style).stem
        from sfumato.pipelines.prompts import slugify

        return slugify(self.prompt)

    def locate_files(self, output: Path | None) -> "StyleChoice":
        return replace(self, style=_locate_file(self.style, output), mask=self.mask and _locate_file(self.mask, output))


def _locate_file(stored_name: str, output: Path | None) -> str:
    """Look in the current directory, then beside `output`. Metadata is untrusted, so it cannot name a directory."""
    name = Path(stored_name).name
    sibling = (output.parent if output else Path()) / name
    is_found = sibling.is_file() or (sibling / "config.json").is_file()
    return str(sibling) if is_found and not Path(name).exists() else name


def _load_defaults(context: typer.Context, path: Path | None) -> Path | None:
    if path is None or context.resilient_parsing:
        return path
    from sfumato.config import parse_config
    from sfumato.media.writing import read_metadata

    metadata = read_metadata(path)
    if not metadata.get("styles") or "brush" not in metadata:
        raise SfumatoError(f"{path} holds no settings of `sfumato stylize`")
    if metadata.get("version") != __version__:
        log.warning("%s is from Sfumato %r, so its settings may give another image now", path, metadata.get("version"))
    context.meta[STYLES_KEY] = parse_config(metadata["styles"], list[StyleChoice], f"the settings in {path}")
    keys = (*NUMERIC_KEYS, "quality", "keep_color", "sampler")
    context.default_map = {key: str(metadata[key]) for key in keys if metadata.get(key) is not None} | {
        key: _locate_file(str(metadata[key]), path) for key in ("model", "detail_mask") if metadata.get(key)
    }
    return path


SETTINGS_HELP = "Repeat the styles and settings stored in this output. Other options override them."
SettingsFrom = Annotated[
    Path | None, typer.Option(metavar="OUTPUT", help=SETTINGS_HELP, is_eager=True, callback=_load_defaults, exists=True)
]
