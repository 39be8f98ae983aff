"""`sfumato export`."""

from pathlib import Path
from typing import Annotated

import typer

from sfumato.app.cli import common
from sfumato.storage.catalog import DEFAULT_MODEL

app = typer.Typer(help="Export a model to another runtime.")


@app.command("onnx")
def export_to_onnx(
    output_path: Annotated[Path, typer.Option("--out", "-o", help="The .onnx file to create.")],
    model: common.Model = DEFAULT_MODEL,
    overwrite: common.Overwrite = False,
) -> None:
    """Write a one-step style model as one ONNX graph, from a photo and a painting to an image."""
    from sfumato.pipelines.onnx_export import export_onnx

    export_onnx(model, output_path, overwrite)
    typer.echo(output_path)
