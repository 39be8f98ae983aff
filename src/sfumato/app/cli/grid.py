from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from sfumato.app.cli import common
from sfumato.app.cli.output import Output, show_progress
from sfumato.app.cli.style_arguments import StyleArguments, expand_style_arguments
from sfumato.errors import SfumatoError


class GridKind(StrEnum):
    guidance = "guidance"
    blend = "blend"
    steps = "steps"
    styles = "styles"


def _create_list_option(help: str, default: str) -> Any:
    return typer.Option(metavar="A,B,...", help=help, show_default=default)


@expand_style_arguments
def grid(
    arguments: StyleArguments,
    kind: Annotated[GridKind, typer.Argument(help="What varies from cell to cell.")],
    photos: Annotated[list[str], typer.Argument(metavar="PHOTO...", help="A photo, or several for styles.")],
    content_scales: Annotated[str | None, _create_list_option("guidance: the rows.", "0.25,0.5,1,2,4")] = None,
    style_scales: Annotated[str | None, _create_list_option("guidance: the columns.", "0.15,0.5,1,3,5")] = None,
    count: Annotated[int | None, typer.Option(help="blend: the cells along a side.", show_default="5")] = None,
    counts: Annotated[str | None, _create_list_option("steps: the step counts.", "1,2,5,10,50")] = None,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Paint a labelled sheet: content by style guidance, a blend, step counts, or photos by styles."""
    from sfumato.batch.file_jobs import format_style_label
    from sfumato.batch.output_paths import check_not_input, truncate_utf8
    from sfumato.media.files import resolve_output_path
    from sfumato.media.writing import check_output_path, write_image

    axes = [
        (GridKind.guidance, "content_scales", _parse_list(content_scales, float)),
        (GridKind.guidance, "style_scales", _parse_list(style_scales, float)),
        (GridKind.blend, "count", count),
        (GridKind.steps, "counts", _parse_list(counts, int)),
    ]
    if misplaced := [name for owner, name, value in axes if owner != kind and value is not None]:
        raise SfumatoError(f"--{misplaced[0].replace('_', '-')} does not belong to a {kind} grid")
    if len(photos) > 1 and kind != GridKind.styles:
        raise SfumatoError(f"a {kind} grid takes one photo, got {len(photos)}")
    options = arguments.build_options() | {name: value for _, name, value in axes if value is not None}
    label = format_style_label(arguments.get_labels())
    with Output(out, as_json) as output:
        paths = list(map(output.resolve_input, photos))
        target = resolve_output_path(output.path, f"{truncate_utf8(paths[0].stem, 110)}-{kind}-{label}.png")
        check_not_input(target, [*paths, *arguments.list_input_files()])
        check_output_path(target, overwrite)

        stylizer, layers = arguments.load_pipeline()
        from sfumato.pipelines import grids

        with show_progress(1) as progress:
            content = paths if kind == GridKind.styles else paths[0]
            sheet = getattr(grids, f"{kind}_grid")(stylizer, content, layers, progress=progress, **options)
        write_image(sheet, target, overwrite)
        output.report_file(paths[0], target)


def _parse_list(text: str | None, parse_number: Callable[[str], float]) -> object:
    try:
        return None if text is None else [parse_number(part) for part in text.replace(",", " ").split()]
    except ValueError as error:
        expected = "whole numbers" if parse_number is int else "numbers"
        raise SfumatoError(f"{text!r} is not a list of {expected}, such as 1,2,4") from error
