"""Labelled sheets that show what the controls do, as in the figures of the ArtFusion paper."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Unpack

from PIL import Image, ImageOps

from sfumato.errors import SfumatoError
from sfumato.media.contact_sheet import build_table_sheet
from sfumato.media.files import get_source_name
from sfumato.media.reading import MAX_PIXELS, ImageLike, read_image
from sfumato.pipelines.masks import Layer, Styles, as_layers
from sfumato.pipelines.options import Options
from sfumato.pipelines.stylizer import Stylizer
from sfumato.progress import ProgressCallback, ignore_progress, scale_progress

CONTENT_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
STYLE_SCALES = (0.15, 0.5, 1.0, 3.0, 5.0)
STEP_COUNTS = (1, 2, 5, 10, 50)
CELL_SIZE = 384  # the longer side, unless `size` is given
MAX_CELL_COUNT = 400
MAX_PHOTO_SIZE = 2048  # the longer side at which a styles grid holds its photos in memory


class Cell(NamedTuple):
    photo: Image.Image
    layers: list[Layer]  # with none, the cell shows the photo
    options: Options  # those that the grid varies
    label: str


def guidance_grid(
    stylizer: Stylizer,
    photo: ImageLike,
    style: Styles,
    content_scales: Sequence[float] = CONTENT_SCALES,
    style_scales: Sequence[float] = STYLE_SCALES,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[Options],
) -> Image.Image:
    """Return a sheet with a row for each content scale and a column for each style scale (figures 1, 4 and 15)."""
    image, layers = read_image(photo), stylizer.encode_layers(style)
    rows = [
        [
            Cell(image, layers, Options(content_scale=x, style_scale=y), f"content {x:g}, style {y:g}")
            for y in style_scales
        ]
        for x in content_scales
    ]
    return _render_sheet(stylizer, rows, options, progress)


def blend_grid(
    stylizer: Stylizer,
    photo: ImageLike,
    styles: Styles,
    count: int = 5,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[Options],
) -> Image.Image:
    """Return `count` cells from one style to another (figure 10), or a square with four in its corners (figure 16)."""
    named_layers = as_layers(styles)
    if len(named_layers) not in (2, 4) or any(layer.weight != 1 or layer.mask is not None for layer in named_layers):
        raise SfumatoError("a blend grid takes two or four styles, without weights or masks")
    if not 2 <= count <= MAX_CELL_COUNT**0.5:
        raise SfumatoError(f"a blend grid has from 2 to {MAX_CELL_COUNT**0.5:.0f} cells along a side, not {count}")
    image, layers = read_image(photo), stylizer.encode_layers(named_layers)
    fractions = [index / (count - 1) for index in range(count)]

    def build_cell(x: float, y: float) -> Cell:
        weights = ((1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y)[: len(layers)]
        label = " + ".join(f"{w:.0%} {layer.label}" for layer, w in zip(named_layers, weights, strict=True) if w)
        return Cell(image, [replace(layer, weight=w) for layer, w in zip(layers, weights, strict=True)], {}, label)

    rows = [[build_cell(x, y) for x in fractions] for y in (fractions if len(layers) == 4 else [0.0])]
    return _render_sheet(stylizer, rows, options, progress)


def steps_grid(
    stylizer: Stylizer,
    photo: ImageLike,
    style: Styles,
    counts: Sequence[int] = STEP_COUNTS,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[Options],
) -> Image.Image:
    """Return a sheet with a column for each number of denoising steps (figure 13)."""
    image, layers = read_image(photo), stylizer.encode_layers(style)
    row = [Cell(image, layers, Options(steps=count), f"{count} step{'s' * (count != 1)}") for count in counts]
    return _render_sheet(stylizer, [row], options, progress)


def styles_grid(
    stylizer: Stylizer,
    photos: Sequence[ImageLike],
    styles: Styles,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[Options],
) -> Image.Image:
    """Return a sheet with a row for each photo: the photo itself, and then a column for each style alone."""
    named_layers, rows = as_layers(styles), []
    if isinstance(photos, str | bytes) or not isinstance(photos, Sequence):
        raise SfumatoError("a styles grid takes a list of photos")
    _check_cell_count(len(photos) * (1 + len(named_layers)))
    layers = stylizer.encode_layers(named_layers)
    for photo in photos:
        image = read_image(photo)
        image.thumbnail((max(MAX_PHOTO_SIZE, options.get("size") or 0),) * 2)
        cells = [Cell(image, [layer], {}, named.label) for layer, named in zip(layers, named_layers, strict=True)]
        rows.append([Cell(image, [], {}, get_source_name(photo)), *cells])
    return _render_sheet(stylizer, rows, options, progress)


def _check_cell_count(cell_count: int) -> None:
    if not 0 < cell_count <= MAX_CELL_COUNT:
        raise SfumatoError(f"a grid has from 1 to {MAX_CELL_COUNT} cells, not {cell_count}")


def _render_sheet(
    stylizer: Stylizer, rows: list[list[Cell]], options: Options, progress: ProgressCallback
) -> Image.Image:
    """Each cell is painted as its photo alone would be, and then reduced."""
    cells = [cell for row in rows for cell in row]
    _check_cell_count(len(cells))
    if varied := [name for name in cells[0].options if options.get(name) is not None]:
        raise SfumatoError(f"this grid varies {varied[0].replace('_', ' ')}, so it cannot also be fixed")
    options = options | Options(size=options.get("size") or CELL_SIZE)

    def get_cell_size(cell: Cell) -> tuple[int, int]:
        return stylizer.check(**(options | cell.options)).get_output_size(cell.photo.size)

    width, height = map(max, zip(*map(get_cell_size, cells), strict=True))
    if len(cells) * width * height > MAX_PIXELS:
        raise SfumatoError(f"the sheet would be past the limit of {MAX_PIXELS // 10**6} megapixels")

    def paint_cell(cell: Cell) -> tuple[Image.Image, str]:
        if cell.layers:
            transfer = stylizer.prepare(cell.layers, **(options | cell.options | Options(size=None)))
            image = transfer(cell.photo, get_cell_size(cell), scale_progress(progress, 1 / len(cells)))
        else:
            image = cell.photo.resize(get_cell_size(cell), Image.Resampling.LANCZOS)
            progress(1 / len(cells))
        return ImageOps.pad(image, (width, height), color="white"), cell.label

    sheet = build_table_sheet([list(map(paint_cell, row)) for row in rows])
    if dpi := options.get("dpi"):
        sheet.info["dpi"] = (dpi, dpi)
    return sheet
