"""Selection between the current recipe and the format-1 recipe of the same name. It imports no format-1 network."""

from pathlib import Path

from sfumato.storage.model_directory import read_settings
from sfumato.storage.paint_model import is_hybrid_model
from sfumato.training.checkpoint import read_checkpoint
from sfumato.training.migrations import FORMAT1_SUFFIX


def select_recipe(name: str, initial_model: str | None, run_directory: Path | None) -> str:
    """Return the bundled recipe for `name`, relative to assets/recipes. A checkpoint overrides `initial_model`."""
    if name not in ("style", "paint"):
        is_format1 = name in ("finisher", "decoder")
    elif run_directory and (path := run_directory / "checkpoint.pt").exists():
        is_format1 = read_checkpoint(path)["settings"]["task"] == name + FORMAT1_SUFFIX
    else:
        is_format1 = bool(initial_model and (_is_local_model if name == "style" else is_hybrid_model)(initial_model))
    return f"format1/{name}" if is_format1 else name


def _is_local_model(source: str) -> bool:
    match read_settings(source):
        case {"task": "style", "model": {"style": {"denoiser": {"kind": "local"}}}}:
            return True
    return False
