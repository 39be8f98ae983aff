"""The options that `stylize` and `grid` share, and the layers and keyword arguments that they stand for."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from sfumato.app.cli import common
from sfumato.app.cli.stored_settings import STYLES_KEY, SettingsFrom, StyleChoice
from sfumato.errors import SfumatoError
from sfumato.storage.catalog import DEFAULT_MODEL

if TYPE_CHECKING:
    from sfumato.pipelines.masks import Layer
    from sfumato.pipelines.options import Options
    from sfumato.pipelines.stylizer import Stylizer

DEFAULT_PRINT_DPI = 300
UNITS_PER_INCH = {"in": 1.0, "cm": 2.54, "mm": 25.4}
ORDER_KEY = "sfumato.option_order"

STYLE_HELP = "A painting, a saved style, a built-in name, or self. Repeat it to blend."
CROP_HELP = "The part of the preceding style's painting to use, in fractions or percentages."
SIZE_HELP = "The longer side of the output or of a grid cell: pixels, or a length such as 30cm or 12in."
BRUSH_HELP = "The stroke size: 1 follows the image size, 2 is twice that, 0 the finest."


class OrderedCommand(TyperCommand):
    """Records the order of the options on the command line, which their values alone do not preserve."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[ORDER_KEY] = [parameter.name for parameter in self.make_parser(ctx).parse_args(list(args))[2]]
        return super().parse_args(ctx, args)


@dataclasses.dataclass
class StyleArguments:
    """Each field becomes a command-line option through `expand_style_arguments`."""

    context: typer.Context
    style: Annotated[
        list[str] | None, typer.Option(metavar="STYLE[:WEIGHT]", help=STYLE_HELP, autocompletion=common.complete_style)
    ] = None
    prompt: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Generate a painting, as a style.")] = None
    mask: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Where the preceding style acts.")] = None
    crop: Annotated[list[str] | None, typer.Option(metavar="L,T,R,B", help=CROP_HELP)] = None
    strength: Annotated[float, typer.Option(help="From 0, the photo, to 1, the full painting.")] = 1.0
    content_scale: common.ContentScale = None
    style_scale: common.StyleScale = None
    detail: common.Detail = None
    detail_mask: Annotated[Path | None, typer.Option(help="Keep more detail where this image is white.")] = None
    brush: Annotated[float, typer.Option(help=BRUSH_HELP)] = 1.0
    keep_color: Annotated[bool, typer.Option(help="Keep the photo's colours.")] = False
    size: Annotated[str | None, typer.Option(metavar="PX|LENGTH", help=SIZE_HELP)] = None
    dpi: Annotated[
        float | None, typer.Option(help="The print resolution.", show_default="the photo's; 300 with a length")
    ] = None
    quality: common.Quality = "fast"
    steps: common.Steps = None
    sampler: common.Sampler = None
    eta: common.Eta = None
    seed: common.Seed = 0
    model: common.Model = DEFAULT_MODEL
    device: common.Device = None
    settings_from: SettingsFrom = None

    @functools.cached_property
    def choices(self) -> list[StyleChoice]:
        """The styles in order, each with the `--mask` and `--crop` that follow it."""
        values = {name: iter(getattr(self, name) or ()) for name in ("style", "prompt", "mask", "crop")}
        style_count, choices = len(self.style or ()) + len(self.prompt or ()), list[StyleChoice]()
        order = [name for name in self.context.meta[ORDER_KEY] if name in values]
        if not order and STYLES_KEY in self.context.meta:
            return [choice.locate_files(self.settings_from) for choice in self.context.meta[STYLES_KEY]]
        if not style_count:
            raise SfumatoError("give a --style or a --prompt")
        for name in sorted(order, key=lambda name: style_count == 1 and name in ("mask", "crop")):
            value = str(next(values[name]))
            if name in ("style", "prompt"):
                choices.append(StyleChoice(*split_weight(value)) if name == "style" else StyleChoice("", prompt=value))
            elif not choices or getattr(choices[-1], name):
                raise SfumatoError(
                    f"--{name} {value} has no style of its own: put it directly after its --style or --prompt"
                )
            else:
                setattr(choices[-1], name, value if name == "mask" else parse_crop(value))
        return sorted(choices, key=lambda choice: choice.prompt is not None)

    def get_labels(self) -> list[str]:
        """Return the styles' names for use in file names. This loads no model, so a bad command fails at once."""
        return [choice.get_label() for choice in self.choices]

    def list_input_files(self) -> list[Path]:
        names = [self.detail_mask, *(name for choice in self.choices for name in (choice.style, choice.mask))]
        return [Path(name) for name in names if name]

    def build_options(self) -> "Options":
        """Return the keyword arguments for `Stylizer`."""
        size, dpi = parse_size(self.size, self.dpi)
        names = ("strength", "content_scale", "style_scale", "detail", "detail_mask", "brush", "keep_color", "quality")
        options: Any = {name: getattr(self, name) for name in (*names, "steps", "sampler", "eta", "seed")}
        return options | {"size": size, "dpi": dpi}  # type: ignore[no-any-return]

    def load_pipeline(self) -> tuple["Stylizer", list["Layer"]]:
        """Load the model, validate the options against it, and generate the styles that are prompts."""
        common.import_torch()
        from sfumato.device import configure_allocator
        from sfumato.pipelines.masks import Layer, as_layers
        from sfumato.pipelines.stylizer import Stylizer

        layers = as_layers([Layer(choice.style, choice.weight, choice.mask, choice.crop) for choice in self.choices])
        stylizer = Stylizer.from_pretrained(self.model, self.device)
        configure_allocator(64 << 20 if stylizer.model.is_local else None)  # a tile's tensors are below this size
        stylizer.check(**self.build_options())
        for index, choice in enumerate(self.choices):
            if choice.prompt is not None:
                style = stylizer.imagine_style(choice.prompt, self.seed if choice.seed is None else choice.seed)
                layers[index] = dataclasses.replace(layers[index], style=style)
        return stylizer, layers


def expand_style_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the first parameter of `command`, a `StyleArguments`, with a parameter for each of its fields."""
    shared = inspect.signature(StyleArguments).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    def run_command(**values: Any) -> None:
        command(StyleArguments(**{name: values.pop(name) for name in shared}), **values)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*shared.values(), *own)]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def split_weight(style: str) -> tuple[str, float]:
    """Split `STYLE:WEIGHT`, but only if WEIGHT is a number and the whole is not a file name."""
    name, _, weight = style.rpartition(":")
    try:
        return (name, float(weight)) if name and not Path(style).is_file() else (style, 1.0)
    except ValueError:
        return style, 1.0


def parse_crop(text: str) -> tuple[float, float, float, float]:
    try:
        edges = [float(part.strip().removesuffix("%")) / (100 if "%" in part else 1) for part in text.split(",")]
        left, top, right, bottom = edges
    except ValueError as error:
        raise SfumatoError(
            f"--crop takes left,top,right,bottom, as in 0,0,1,0.9 or 5%,5%,95%,95%; got {text}"
        ) from error
    return left, top, right, bottom


def parse_size(text: str | None, dpi: float | None) -> tuple[int | None, float | None]:
    """Return the size in pixels and the DPI. A length without `dpi` is at `DEFAULT_PRINT_DPI`."""
    if text is None:
        return None, dpi
    if pixels := re.fullmatch(r"\s*([-+]?\d{1,9})\s*(px)?\s*", text, re.IGNORECASE):
        return int(pixels[1]), dpi
    if length := re.fullmatch(r"\s*(\d{0,6}\.?\d{1,9})\s*(in|cm|mm)\s*", text.lower()):
        dpi = DEFAULT_PRINT_DPI if dpi is None else dpi
        if not 1 < dpi < 65536:
            raise SfumatoError(f"--dpi must be above 1 and below 65536, got {dpi:g}")
        return round(float(length[1]) / UNITS_PER_INCH[length[2]] * dpi), dpi
    raise SfumatoError(f"--size takes whole pixels or a length, as in 1200, 30cm, 297mm or 12in; got {text!r}")
