"""Contact sheets."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from sfumato.media.text import strip_accents  # Pillow's own font has none

GAP = 4


def build_contact_sheet(
    rows: Sequence[Sequence[Image.Image | None]], side: int, labels: Sequence[str] = ()
) -> Image.Image:
    """Return square cells on white. `None` leaves a cell empty. `labels` are drawn over the cells in reading order."""
    pitch, remaining = side + GAP, iter(labels)
    sheet = Image.new("RGB", (pitch * max(map(len, rows)) - GAP, pitch * len(rows) - GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            if image is not None:
                sheet.paste(ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS), (x * pitch, y * pitch))
            draw.text((x * pitch + 6, y * pitch + 4), next(remaining, ""), "white", font, stroke_width=2, stroke_fill=0)
    return sheet


def build_labelled_rows(rows: dict[str, list[Image.Image]], side: int) -> Image.Image:
    return build_contact_sheet(list(rows.values()), side, [label for label, row in rows.items() for _ in row])


def render_text_cell(text: str, side: int) -> Image.Image:
    """Return a white square with as much of `text` as fits."""
    cell, lines = Image.new("RGB", (side, side), "white"), textwrap.wrap(text, side // 9, max_lines=side // 22)
    ImageDraw.Draw(cell).multiline_text((8, 8), strip_accents("\n".join(lines)), "black", ImageFont.load_default(16))
    return cell


def build_table_sheet(rows: Sequence[Sequence[tuple[Image.Image, str]]]) -> Image.Image:
    """Return uncropped images of one size on white, each with its label underneath."""
    width, height = rows[0][0][0].size
    font_size = max(11, width // 24)
    labels = [
        [textwrap.wrap(label, max(4, round(1.8 * width / font_size)), max_lines=3) for _, label in row] for row in rows
    ]
    cell_width, cell_height = (
        width + GAP,
        height + 2 * GAP + (font_size + GAP) * max(len(each) for row in labels for each in row),
    )
    sheet = Image.new("RGB", (cell_width * max(map(len, rows)) - GAP, cell_height * len(rows)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(font_size)
    for y, row in enumerate(rows):
        for x, (image, _) in enumerate(row):
            sheet.paste(image, (x * cell_width, y * cell_height), image if image.mode == "RGBA" else None)
            draw.multiline_text(
                (x * cell_width + 2, y * cell_height + height + 2),
                strip_accents("\n".join(labels[y][x])),
                "black",
                font,
            )
    return sheet
