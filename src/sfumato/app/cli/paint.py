from pathlib import Path
from typing import Annotated

import typer

from sfumato.app.cli import common
from sfumato.app.cli.output import Output
from sfumato.app.cli.stored_settings import SETTINGS_HELP, StyleChoice
from sfumato.app.cli.style_arguments import UNITS_PER_INCH, parse_size
from sfumato.errors import SfumatoError

SIZE_HELP = "Width and height, or the longer side in pixels or as a length such as 15cm. From 256 to 2048 px."
IMAGE_HELP = "A sketch, a photo or an earlier result to start from. A result supplies its own prompt."
STRENGTH_HELP = "How far to depart from --image, from 0 to 1."


def _load_defaults(context: typer.Context, path: Path | None) -> None:
    """Make the settings in the metadata of `path` the defaults of the command."""
    if path is None or context.resilient_parsing:
        return
    from sfumato.media.writing import read_metadata

    match metadata := read_metadata(path):
        case {"prompt": str(text), "stages": [dict(first), *rest]} if "upscaled" not in metadata:
            values = {key: first.get(key) for key in ("steps", "guidance", "sampler", "eta")}
        case _:
            raise SfumatoError(f"{path} holds no settings of `sfumato paint`")
    # An option applies to every stage, so a value that differs between stages was a default.
    values = {key: x for key, x in values.items() if all(isinstance(y, dict) and y.get(key) == x for y in rest)}
    values |= {key: metadata.get(key) for key in ("seed", "quality", "strength", "dpi")}
    values |= {"text": text, "negative": metadata.get("negative_prompt")}
    match metadata.get("size"):
        case [int(width), int(height)] if min(width, height) >= 256 and "mask" not in metadata:
            values["size"] = f"{width}x{height}"
    for key in metadata.keys() & {"model", "image", "mask", "style"}:
        values[key] = StyleChoice(str(metadata[key])).locate_files(path).style
    context.default_map = {key: str(value) for key, value in values.items() if value is not None}


def paint(
    context: typer.Context,
    text: Annotated[str | None, typer.Argument(help="What to paint, in English.", show_default=False)] = None,
    count: Annotated[int, typer.Option("-n", help="Images of each prompt, with seeds from --seed up.")] = 1,
    prompts_path: Annotated[Path | None, typer.Option("--prompts", help="A text or CSV file of prompts.")] = None,
    out: common.Out = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help=SIZE_HELP, show_default="256x256")] = None,
    aspect: Annotated[str | None, typer.Option(metavar="W:H", help="The aspect ratio, such as 16:9.")] = None,
    dpi: Annotated[float | None, typer.Option(help="The print resolution.", show_default="300 with a length")] = None,
    negative: Annotated[str | None, typer.Option(metavar="TEXT", help="What to avoid.")] = None,
    image: Annotated[Path | None, typer.Option(help=IMAGE_HELP, allow_dash=True)] = None,
    strength: Annotated[float | None, typer.Option(help=STRENGTH_HELP, show_default="0.6; 1 with a mask")] = None,
    mask: Annotated[Path | None, typer.Option(help="Repaint --image only where this is white.")] = None,
    style: Annotated[str | None, typer.Option(help="A painting, a .style file or a built-in name to imitate.")] = None,
    guidance: common.Guidance = None,
    save_base: Annotated[bool, typer.Option("--save-base", help="Also save a cascade's 64 px image.")] = False,
    upscale: Annotated[Path | None, typer.Option(metavar="IMAGE", help="Enlarge this small image instead.")] = None,
    quality: common.PaintQuality = "fast",
    steps: common.PaintSteps = None,
    sampler: common.Sampler = None,
    eta: common.Eta = None,
    seed: common.Seed = 0,
    model: Annotated[
        str | None, typer.Option(help=common.MODEL_HELP, show_default="paint; cascade where an option needs it")
    ] = None,
    upscaler: common.Upscaler = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
    settings_from: Annotated[
        Path | None, typer.Option(metavar="OUTPUT", help=SETTINGS_HELP, is_eager=True, callback=_load_defaults)
    ] = None,
) -> None:
    """Paint images from text."""
    from sfumato.batch.output_paths import check_not_input
    from sfumato.media.reading import read_image
    from sfumato.media.writing import check_output_path, read_metadata
    from sfumato.pipelines.prompts import plan_paintings, read_prompts, read_stored_prompt, slugify

    if size and size.strip().lower().endswith(tuple(UNITS_PER_INCH)):
        longer_side, dpi = parse_size(size, dpi)
        size = str(longer_side)
    output = context.with_resource(Output(out, as_json))
    image = image and output.resolve_input(str(image))
    prompts = ([] if text is None else [text]) + (read_prompts(prompts_path) if prompts_path else [])
    if upscale:
        if prompts_path or save_base:
            raise SfumatoError("--upscale takes one image and at most one prompt, and makes no base to save")
        read_image(upscale)
        prompts = [f"{upscale.stem} upscaled"]
    elif image and not prompts:
        prompts = [read_stored_prompt(image)]
    if not prompts or (text is not None and not text.strip()):
        raise SfumatoError('the prompt is empty: say what to paint, as in: sfumato paint "a harbour at dusk"')
    jobs = plan_paintings(prompts, count, seed, output.path, f"-from-{slugify(image.stem)}" if image else "", save_base)
    for job in jobs:
        check_not_input(job.target, [image, mask, upscale, style and Path(style)])
    if save_base and out == "-":
        raise SfumatoError("-o - takes one image: omit --save-base")
    if len(jobs) == 1 + save_base and not as_json:
        check_output_path(jobs[0].target, overwrite or "fingerprint" in read_metadata(jobs[0].target))

    common.import_torch()
    from sfumato.device import configure_allocator
    from sfumato.pipelines.prompt_batch import paint_files, upscale_files
    from sfumato.pipelines.text_to_image import Options, Painter

    configure_allocator()
    options = Options(seed=seed, quality=quality, guidance=guidance, steps=steps, sampler=sampler, eta=eta, style=style)
    options |= Options(size=size, aspect=aspect, dpi=dpi, negative_prompt=negative)
    options |= Options(image=image, strength=strength, mask=mask)
    default_model = "cascade" if save_base or upscale or upscaler else "paint"
    painter = Painter.from_pretrained(model or default_model, device, upscaler)
    if save_base and not painter.model.is_cascade:
        raise SfumatoError(f"{model} has no 64 px stage to save: use --model cascade")
    if upscale:
        output.report_batch(lambda _: upscale_files(painter, upscale, text, jobs, options, overwrite), len(jobs))
    else:
        output.report_batch(lambda progress: paint_files(painter, jobs, options, overwrite, progress), len(jobs))
