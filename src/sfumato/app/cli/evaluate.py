"""`sfumato evaluate`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sfumato.app.cli import common
from sfumato.storage.catalog import DEFAULT_MODEL

if TYPE_CHECKING:
    from sfumato.evaluation.report import Report

app = typer.Typer(help="Score a model, or another tool's outputs.")
OutputDirectory = Annotated[Path, typer.Option("--out", "-o", help="The directory for scores.json and sheet.jpg.")]
Contents = Annotated[Path, typer.Option(help="A directory of photos. Each is paired with each painting.")]
Styles = Annotated[Path, typer.Option(help="A directory of paintings.")]
Reference = Annotated[Path, typer.Option(help="A directory of real paintings, for the realism score.")]
Split = Annotated[str, typer.Option(metavar="test|val|train", help="If the data has splits.")]
FidWeights = Annotated[Path | None, typer.Option(help="The standard FID weights, inception-2015-12-05, as a file.")]


@app.command("style")
def evaluate_style(
    contents: Contents,
    styles: Styles,
    reference: Reference,
    output_directory: OutputDirectory,
    outputs: Annotated[Path | None, typer.Option(help="Score these PHOTO_PAINTING files and no model.")] = None,
    probe_photos: Annotated[
        Path | None,
        typer.Option(help="A directory of other photos, for the painted fraction (higher is better)."),
    ] = None,
    model: common.Model = DEFAULT_MODEL,
    content_scale: common.ContentScale = None,
    style_scale: common.StyleScale = None,
    detail: common.Detail = None,
    quality: common.Quality = "fast",
    steps: common.Steps = None,
    seed: common.Seed = 0,
    fid_weights: FidWeights = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Content, style and realism scores (lower is better), and a contact sheet."""
    from sfumato.evaluation.style import StyleScorer, build_directory_system, build_model_system
    from sfumato.pipelines.stylizer import Stylizer

    if outputs:
        system = build_directory_system(outputs, contents, styles)
    else:
        system = build_model_system(
            Stylizer.from_pretrained(model, device),
            content_scale=content_scale,
            style_scale=style_scale,
            detail=detail,
            quality=quality,
            steps=steps,
            seed=seed,
        )
    run_evaluation(
        lambda: StyleScorer(contents, styles, reference, device, fid_weights, probe_photos)(system),
        output_directory,
        overwrite,
    )


@app.command("paint")
def evaluate_paint(
    data: Annotated[Path, typer.Option(help="Captioned paintings that the model was not trained on.")],
    output_directory: OutputDirectory,
    model: common.Model = "paint",
    upscaler: common.Upscaler = None,
    stage: Annotated[
        str, typer.Option(metavar="whole|base|upscaler", help="The stage of a cascade to score.")
    ] = "whole",
    split: Split = "test",
    columns: Annotated[list[str] | None, typer.Option("--column", help="A metadata column of prompts.")] = None,
    count: Annotated[int | None, typer.Option("-n", min=2, help="Use only the first N paintings.")] = None,
    guidance: common.Guidance = None,
    quality: common.PaintQuality = "fast",
    steps: common.PaintSteps = None,
    seed: common.Seed = 0,
    fid_weights: FidWeights = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """FID, KID and text agreement, and a sheet of texts, real paintings and results."""
    from sfumato.evaluation.text import PaintScorer
    from sfumato.pipelines.text_to_image import Options, Painter

    painter = Painter.from_pretrained(model, device, upscaler)
    painter.resolve_options(**(options := Options(guidance=guidance, quality=quality, steps=steps, seed=seed)))
    run_evaluation(
        lambda: PaintScorer(data, split, columns or (), count, device, fid_weights)(painter, stage, **options),
        output_directory,
        overwrite,
    )


def run_evaluation(evaluate: "Callable[[], Report]", output_directory: Path, overwrite: bool) -> None:
    """Evaluate, write the report, and print its table."""
    import rich
    from rich.table import Table
    from rich.text import Text

    from sfumato.device import configure_allocator
    from sfumato.evaluation.report import write_report

    configure_allocator()
    table = Table("Score", "Value", "Measure", "Samples", box=None, pad_edge=False)
    for name, score in write_report(evaluate, output_directory, overwrite).items():
        table.add_row(Text(name), f"{score.value:.3f}", score.measure, score.samples)
    rich.print(table)
