"""Paint the images in the docs, at default settings and with seeds from 0. None is selected by eye.

usage: python tools/gallery.py [NAME...]
"""

import sys
from pathlib import Path

from PIL import Image, ImageFilter, ImageOps

from sfumato import Layer, Painter, Stylizer, blend_grid, guidance_grid
from sfumato.media.contact_sheet import build_contact_sheet, build_table_sheet
from sfumato.media.reading import read_image
from sfumato.pipelines.video import paint_frames
from sfumato.storage.catalog import read_credits

ROOT = Path(__file__).parents[1]
PROMPTS = (
    "poplars by a river, in the manner of Monet",
    "a portrait of an old man by Rembrandt",
    "a vase of flowers",
    "the Grand Canal in Venice",
    "a stormy sea",
    "an ukiyo-e print",
)

stylizer, style_names = Stylizer.from_pretrained(), list(read_credits())
photos = {path.stem: read_image(path) for path in sorted((ROOT / "examples").glob("*.jpg"))}


def build_square_sheet(cells, column_count, side=300):
    images, labels = zip(*cells, strict=True)
    rows = [images[start : start + column_count] for start in range(0, len(images), column_count)]
    return build_contact_sheet(rows, side, labels)


def resize_cells(cells, size):
    return [(image.resize(size, Image.LANCZOS), label) for image, label in cells]


def render_overview():
    photo, style = photos["coffee"], stylizer.imagine_style(PROMPTS[0])
    cells = [(photo, "photo"), (style.source, "painting (generated)"), (stylizer(photo, style), "result")]
    cells += [(stylizer(photo, name), f"built-in style {name}") for name in style_names[:3]]
    rows = cells, zip(stylizer.painter.batch(PROMPTS), PROMPTS, strict=True)
    return build_table_sheet([[(ImageOps.fit(image, (240, 240)), label) for image, label in row] for row in rows])


def render_styles(model=stylizer):
    return build_square_sheet([(model(photos["cat"], name), name) for name in style_names], 4)


def render_diffusion():
    return render_styles(Stylizer.from_pretrained("style"))


def render_controls():
    ranges = {"style_scale": (1, 3, 5, 8), "detail": (0, 0.25, 0.5, 1), "strength": (0, 0.3, 0.6, 1), "seed": range(4)}
    settings = [(name, value) for name, values in ranges.items() for value in values]
    cells = [(stylizer(photos["coffee"], "van-gogh", **{name: value}), f"{name} {value}") for name, value in settings]
    return build_square_sheet(cells, 4)


def render_qualities():
    variants = {"default": {}, "steps 4": {"steps": 4}, "quality best": {"quality": "best"}}
    cells = [(stylizer(photos["cat"], "kirchner", **options), name) for name, options in variants.items()]
    return build_square_sheet(cells, 3, 420)


def render_previews():
    return build_square_sheet([(stylizer.preview(name), name) for name in style_names[:6]], 6, 200)


def render_masks():
    photo = photos["rocket"]
    mask = Image.linear_gradient("L").point(lambda level: 255 * (level < 150)).filter(ImageFilter.GaussianBlur(12))
    cells = [
        (mask.convert("RGB"), "the mask"),
        (stylizer(photo, Layer("van-gogh", mask=mask)), "van-gogh, masked"),
        (stylizer(photo, ["ink", Layer("van-gogh", mask=mask)]), "over ink"),
    ]
    return build_table_sheet([resize_cells(cells, (400, 267))])


def render_guidance():
    return guidance_grid(stylizer, photos["coffee"], "kirchner", size=240)


def render_blend():
    return blend_grid(stylizer, photos["cat"], ["kirchner", "ink", "monet", "marc"], 4, size=300)


def render_brush():
    cells = [(stylizer(photos["coffee"], "monet", size=3600, brush=brush), f"brush {brush}") for brush in (0.5, 1, 2)]
    crops = [(image.crop((1900, 1400, 2320, 1680)), "at 100%") for image, _ in cells]
    return build_table_sheet([resize_cells(cells, (420, 280)), crops])


def render_batch():
    images = stylizer.batch(list(photos.values()), [Layer("marc", 2), "klee"])
    return build_square_sheet(list(zip(images, (f"{name}-painted-marc+klee.png" for name in photos), strict=True)), 4)


def render_video():
    frames = [photos["coffee"].crop((4 * index, 0, 400 + 4 * index, 400)) for index in range(49)]
    rows = {
        "video": list(paint_frames(stylizer.prepare("kirchner"), frames))[::16],
        "painted alone": stylizer.batch(frames[::16], "kirchner"),
    }
    cells = [(image, f"{name}, frame {16 * index}") for name, row in rows.items() for index, image in enumerate(row)]
    return build_square_sheet(cells, 4)


def render_paint():
    rows = [zip(stylizer.painter.batch(PROMPTS, seed=6 * row), PROMPTS, strict=True) for row in range(3)]
    return build_table_sheet([resize_cells(row, (200, 200)) for row in rows])


def render_cascade():
    results = list(Painter.from_pretrained("cascade").stream(PROMPTS, range(len(PROMPTS))))
    cells = [(result.base_image, "64 px") for result in results] + [(result.image, "256 px") for result in results]
    return build_square_sheet(cells, 6, 200)


def render_prompted():
    cells = []
    for prompt in ("an ukiyo-e print", "a garden in summer by Renoir"):
        style = stylizer.imagine_style(prompt)
        cells += [(style.source, prompt), (stylizer(photos["cat"], style), "as a style")]
    return build_square_sheet(cells, 4)


renderers = {name.removeprefix("render_"): value for name, value in globals().items() if name.startswith("render_")}
for name in sys.argv[1:] or renderers:
    renderers[name]().save(ROOT / "docs" / "images" / f"{name}.jpg", quality=84)
