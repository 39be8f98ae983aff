from pathlib import Path
from typing import Annotated

import typer

from sfumato.app.cli import common


def import_(
    checkpoint: Annotated[Path, typer.Argument(help="A .ckpt file of ArtFusion's release.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model directory to create.")],
    head_width: Annotated[int, typer.Option(help="The attention head width, which a checkpoint omits.")] = 64,
    overwrite: common.Overwrite = False,
) -> None:
    """Convert the ArtFusion authors' checkpoint into a model directory."""
    from sfumato.storage.convert_artfusion import import_checkpoint

    typer.echo(import_checkpoint(checkpoint, out, head_width, overwrite))
