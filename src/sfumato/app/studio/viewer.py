"""Custom components: the image viewer with its mask and crop editors, and the picker of built-in styles."""

import base64
import functools
import io
import json
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr
import torch
from PIL import Image, ImageOps

from sfumato.app.studio.guard import FILE_ROUTE
from sfumato.app.studio.session import DisplayImage
from sfumato.encoders.autoencoders import Autoencoder
from sfumato.errors import SfumatoError
from sfumato.media.tensors import to_images
from sfumato.storage.catalog import DEFAULT_MODEL, read_credits
from sfumato.storage.style_file import Style, decode_image
from sfumato.storage.style_model import load_style_model

THUMBNAIL_SIZE = (240, 150)


def build_viewer(element_id: str, placeholder: str) -> Any:
    """Return a viewer. A file dropped on it goes to the upload button in the same `.viewer-column`.

    Its value holds the keys of `get_viewer_state`, or `preview`, or both. Each edit fires the event `edit`.
    """
    markup, script = (Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".html", ".js"))
    script = f"const markup = {json.dumps(markup.replace('PLACEHOLDER', placeholder))};\n{script}"
    template = '<div class="host"></div>'
    return gr.HTML({}, html_template=template, js_on_load=script, elem_id=element_id, elem_classes="viewer")


def get_viewer_state(photo: DisplayImage | None, editor: dict[str, Any] | None) -> dict[str, Any]:
    """Return a viewer's value. `editor` has `target` and `hint`, and either `mask`, or `painting` and `crop`."""
    return {
        "photo": photo and {"url": _get_file_url(photo.display_path), "size": photo.display_size},
        "editor": editor,
    }


def describe_mask_editor(target: Sequence[object], mask: Path | None, hint: str) -> dict[str, Any]:
    return {"target": target, "hint": hint, "mask": mask and _get_file_url(mask)}


@torch.inference_mode()
def render_style_image(style: Style) -> Image.Image:
    """Return the painting of `style`. A built-in style stores latents, which are decoded on the CPU."""
    if style.source:
        return style.source
    if "latents" not in style.tensors:
        return decode_image(style.tensors["swatch"]) if "swatch" in style.tensors else Image.new("RGB", THUMBNAIL_SIZE)
    return to_images(_load_autoencoder().decode(style.tensors["latents"][None].float()))[0]


@functools.cache
def _load_autoencoder() -> Autoencoder:
    return load_style_model(DEFAULT_MODEL).autoencoder


def build_style_picker() -> Any:
    """Return a button for each built-in style. Its value lists the selected names, and a click fires `select`."""
    buttons = []
    for index, name in enumerate(read_credits()):
        thumbnail = encode_data_url(ImageOps.fit(render_style_image(Style.built_in(name)), THUMBNAIL_SIZE))
        attributes = f"""data-index="{index}" aria-pressed="${{value.includes('{name}')}}\""""
        buttons.append(f'<button {attributes}><img alt="" src="{thumbnail}"><span>{name}</span></button>')
    script = """element.onclick = ({ target }) => {
      const button = target.closest("button");
      if (button) trigger("select", { index: Number(button.dataset.index) });
    };"""
    template = f'<div class="style-picker">{"".join(buttons)}</div>'
    return gr.HTML([], html_template=template, js_on_load=script, apply_default_css=False, elem_id="styles")


def encode_data_url(image: Image.Image) -> str:
    image_format = "JPEG" if image.mode == "RGB" else "PNG"
    image.save(data := io.BytesIO(), image_format, quality=92, subsampling=0, compress_level=1)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"


def decode_mask(data_url: str) -> Image.Image:
    """Return the alpha channel of the editor's canvas."""
    try:
        return Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])), formats=["PNG"]).getchannel("A")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SfumatoError("the mask upload is incomplete: brush it again") from error


def _get_file_url(path: Path) -> str:
    return FILE_ROUTE + urllib.parse.quote(str(path))
