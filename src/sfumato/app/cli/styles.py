import json
from pathlib import Path
from typing import Annotated

import typer

from sfumato.app.cli import common
from sfumato.app.cli.output import Output, escape_controls
from sfumato.errors import SfumatoError
from sfumato.storage.catalog import DEFAULT_MODEL, SUFFIX, read_credits

app = typer.Typer(help="List the built-in styles, preview one, or save your own.")


@app.command("list")
def list_styles(as_json: common.Json = False) -> None:
    """Show the built-in styles, and the paintings that they come from."""
    import rich
    from rich.table import Column, Table

    table = Table(Column("Name", no_wrap=True), "Look", "Painting", box=None, pad_edge=False)
    for name, credit in read_credits().items():
        table.add_row(name, credit.look, f"{credit.artist}, {credit.title}")
        if as_json:
            typer.echo(json.dumps({"name": name, "look": credit.look, "artist": credit.artist, "title": credit.title}))
    if not as_json:
        rich.print(table)


@app.command()
def save(
    painting: Annotated[str, typer.Argument(help="An image, or a style that was saved with another model.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A .style file or a directory.")] = None,
    model: common.Model = DEFAULT_MODEL,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Save a painting as a style file, which holds it at a reduced size."""
    from sfumato.media.atomic_write import check_writable_path
    from sfumato.pipelines.stylizer import Stylizer

    if str(out) == "-":
        raise SfumatoError("a style cannot be written to standard output: give -o a file or a directory")
    if out is None or out.is_dir() or not out.suffix:
        out = (out or Path()) / (Path(painting).stem + SUFFIX)
    check_writable_path(out, overwrite)
    Stylizer.from_pretrained(model, device).encode_style(painting).save(out, overwrite)
    typer.echo(escape_controls(out))


@app.command()
def preview(
    style: Annotated[str, typer.Argument(help="A painting, a saved style or a built-in name.")],
    out: common.Out = None,
    size: Annotated[int, typer.Option(metavar="PX", help="The side of the square.")] = 512,
    steps: Annotated[int, typer.Option(help="Denoising steps.")] = 10,
    seed: common.Seed = 0,
    model: common.Model = DEFAULT_MODEL,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Paint a sample from a style alone, with no photo."""
    from sfumato.batch.output_paths import check_not_input
    from sfumato.media.files import resolve_output_path
    from sfumato.media.writing import check_output_path, write_image

    with Output(out, as_json) as output:
        target = resolve_output_path(output.path, f"{Path(style).stem}-preview.png")
        check_not_input(target, [Path(style)])
        check_output_path(target, overwrite)

        from sfumato.pipelines.stylizer import Stylizer

        image = Stylizer.from_pretrained(model, device).preview(style, size=size, seed=seed, steps=steps)
        write_image(image, target, overwrite)
        output.report_file(style, target)
