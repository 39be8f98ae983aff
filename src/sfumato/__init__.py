"""Paintings from small diffusion models."""

import importlib
from typing import TYPE_CHECKING, Any

from sfumato.errors import SfumatoError

if TYPE_CHECKING:
    from sfumato.media.writing import write_image
    from sfumato.pipelines.grids import blend_grid, guidance_grid, steps_grid, styles_grid
    from sfumato.pipelines.masks import Layer
    from sfumato.pipelines.stylizer import Stylizer
    from sfumato.pipelines.text_to_image import Painter
    from sfumato.storage.convert_artfusion import import_checkpoint
    from sfumato.storage.style_file import Style

__version__ = "0.7.0"
__all__ = [
    "Layer",
    "Painter",
    "SfumatoError",
    "Style",
    "Stylizer",
    "blend_grid",
    "guidance_grid",
    "import_checkpoint",
    "steps_grid",
    "styles_grid",
    "write_image",
]

# Imported on first use, so that `sfumato --help` does not wait for torch.
_MODULES = {
    "Layer": "pipelines.masks",
    "Painter": "pipelines.text_to_image",
    "Style": "storage.style_file",
    "Stylizer": "pipelines.stylizer",
    "blend_grid": "pipelines.grids",
    "guidance_grid": "pipelines.grids",
    "import_checkpoint": "storage.convert_artfusion",
    "steps_grid": "pipelines.grids",
    "styles_grid": "pipelines.grids",
    "write_image": "media.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sfumato' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sfumato.{_MODULES[name]}"), name)
