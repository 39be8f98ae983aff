"""Options that several commands share."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from sfumato.storage.catalog import BUILT_IN, SUFFIX

Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps.", show_default="the fastest")]
MODEL_HELP = "A bundled model's name, a model directory or a hub id."
Model = Annotated[str, typer.Option(help=MODEL_HELP)]
OUT_HELP = "A file, a directory, or - for a PNG on standard output."
Out = Annotated[str | None, typer.Option("--out", "-o", help=OUT_HELP, show_default="the current directory")]
Json = Annotated[bool, typer.Option("--json", help="Print a JSON object on each line.")]
Sampler = Annotated[str | None, typer.Option(metavar="ddim|ancestral|dpm++", show_default="the model's")]
Eta = Annotated[float | None, typer.Option(help="Fresh noise in each ddim step, 0 to 1.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")]
Seed = Annotated[int, typer.Option(help="Another seed gives another image.")]
Quality = Annotated[str, typer.Option(metavar="fast|best", help="best is slower, and may download a network.")]
Steps = Annotated[int | None, typer.Option(help="Denoising steps; 0 only recolours.", show_default="the model's")]
ContentScale = Annotated[
    float | None, typer.Option(help="How closely to follow the photo.", show_default="the model's")
]
StyleScale = Annotated[float | None, typer.Option(help="How closely to follow the style.", show_default="the model's")]
Detail = Annotated[
    float | None, typer.Option(help="How much of the photo's fine detail is kept, 0 to 1.", show_default="the model's")
]

Guidance = Annotated[float | None, typer.Option(help="How closely to follow the text.", show_default="the model's")]
PaintQuality = Annotated[str, typer.Option(metavar="fast|best", help="best takes twice the steps.")]
PaintSteps = Annotated[int | None, typer.Option(help="Denoising steps in each stage.", show_default="the model's")]
Upscaler = Annotated[str | None, typer.Option(metavar="MODEL", help="Take a cascade's second stage from this model.")]

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A TOML file, or a bundled recipe such as style or paint.")
]
Photos = Annotated[Path | None, typer.Option(help="A directory of photos, for the content-only case.")]
Validation = Annotated[Path | None, typer.Option(help="Other paintings, on which to report the loss.")]
Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a value of the recipe.")]


def import_torch() -> None:
    """Import torch with the garbage collector paused, and exempt its objects from all later collections.

    Traversing them during the import and again at exit takes about a third of the time of `python -c "import torch"`.
    """
    if "torch" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()


def complete_style(incomplete: str) -> list[str]:
    """Return the built-in names that start with `incomplete`. With none, the shell completes file names."""
    return sorted(path.stem for path in BUILT_IN.glob(f"*{SUFFIX}") if path.stem.startswith(incomplete))
