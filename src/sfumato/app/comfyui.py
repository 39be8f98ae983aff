"""ComfyUI custom nodes. An IMAGE is [batch, height, width, channels] and a MASK [batch, height, width], in [0, 1]."""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sfumato.errors import SfumatoError
from sfumato.pipelines.masks import Layer
from sfumato.pipelines.paint_options import DEFAULT_STRENGTH, MAX_SIZE, MIN_SIZE
from sfumato.pipelines.stylizer import Stylizer
from sfumato.pipelines.text_to_image import Painter
from sfumato.progress import ProgressCallback, scale_progress
from sfumato.storage.catalog import DEFAULT_MODEL, read_credits
from sfumato.storage.paint_model import read_default_sampling
from sfumato.storage.style_file import Style
from sfumato.storage.style_model import load_style_model

NO_STYLE = "none"
SEED_INPUT = ("INT", {"default": 0, "min": 0, "max": 2**32 - 1, "control_after_generate": True})
STYLE_IMAGE_INPUT = ("IMAGE", {"tooltip": "Replaces style. The images of a batch are blended equally."})


class StylizeNode:
    CATEGORY, FUNCTION, RETURN_TYPES = "sfumato", "stylize_images", ("IMAGE",)
    DESCRIPTION = "Paint images in the style of a painting."

    @classmethod
    @functools.cache
    def INPUT_TYPES(cls) -> dict[str, Any]:
        defaults = load_style_model(DEFAULT_MODEL).config.defaults
        required = {
            "image": ("IMAGE",),
            "style": (list(read_credits()),),
            "strength": _describe_float(1, 0, 1),
            "style_scale": _describe_float(defaults.style_scale, 0, 8),
            "content_scale": _describe_float(defaults.content_scale, 0.25, 4),
            "detail": _describe_float(defaults.detail or 0, 0, 1),
            "brush": _describe_float(1, 0, 8),
            "keep_color": ("BOOLEAN", {"default": False}),
            "seed": SEED_INPUT,
            "model": ("STRING", {"default": DEFAULT_MODEL}),
        }
        optional = {"style_image": STYLE_IMAGE_INPUT, "mask": ("MASK",), "detail_mask": ("MASK",)}
        return {"required": required, "optional": optional}

    def stylize_images(
        self,
        image: Tensor,
        style: str,
        model: str,
        style_image: Tensor | None = None,
        mask: Tensor | None = None,
        detail_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor]:
        """Return a batch of the shape of `image`. `options` are keywords of `Stylizer.__call__`."""
        stylizer, styles = _load_stylizer(model, _get_device()), _open_styles(style, style_image)
        if stylizer.check().detail is None:
            del options["detail"]
        photos, progress, results = _convert_to_images(image), _create_progress_callback(len(image)), []
        masks, detail_masks = _convert_masks(mask, photos), _convert_masks(detail_mask, photos)
        for photo, photo_mask, photo_detail_mask in zip(photos, masks, detail_masks, strict=True):
            layers = [Layer(each, mask=photo_mask) for each in styles]
            results.append(stylizer.prepare(layers, detail_mask=photo_detail_mask, **options)(photo, None, progress))
        return (_convert_to_tensor(results),)


class PaintNode:
    CATEGORY, FUNCTION, RETURN_TYPES = "sfumato", "paint_images", ("IMAGE",)
    DESCRIPTION = "Generate paintings from text, optionally starting from an image."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        side = ("INT", {"default": 512, "min": MIN_SIZE, "max": MAX_SIZE, "step": 8})
        required = {
            "prompt": ("STRING", {"default": "a harbour at dusk", "multiline": True}),
            "negative_prompt": ("STRING", {"default": "", "multiline": True}),
            "width": side,
            "height": side,
            "batch_size": ("INT", {"default": 1, "min": 1, "max": 64}),
            "guidance": _describe_float(read_default_sampling("paint").guidance, 1, 8),
            "strength": _describe_float(DEFAULT_STRENGTH, 0, 1),
            "style": ([NO_STYLE, *read_credits()],),
            "seed": SEED_INPUT,
            "model": ("STRING", {"default": "paint"}),
        }
        optional = {"image": ("IMAGE",), "mask": ("MASK",), "style_image": STYLE_IMAGE_INPUT}
        return {"required": required, "optional": optional}

    def paint_images(
        self,
        prompt: str,
        width: int,
        height: int,
        batch_size: int,
        strength: float,
        style: str,
        model: str,
        image: Tensor | None = None,
        mask: Tensor | None = None,
        style_image: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor]:
        """Return `batch_size` images, or that many for each of `image`. `options` are keywords of `Painter.batch`."""
        options |= {
            "size": (width, height) if mask is None else None,
            "style": _open_styles(style, style_image) or None,
        }
        variants: list[dict[str, Any]] = [{}]
        if image is not None:
            sources = _convert_to_images(image)
            pairs = zip(sources, _convert_masks(mask, sources), strict=True)
            variants = [{"image": source, "mask": source_mask, "strength": strength} for source, source_mask in pairs]
        elif mask is not None:
            raise SfumatoError("mask requires an image to start from")
        painter, progress, results = _load_painter(model, _get_device()), _create_progress_callback(len(variants)), []
        for variant in variants:
            results += painter.batch([prompt] * batch_size, callback=progress, **options, **variant)
        return (_convert_to_tensor(results),)


NODE_CLASS_MAPPINGS = {"SfumatoStylize": StylizeNode, "SfumatoPaint": PaintNode}
NODE_DISPLAY_NAME_MAPPINGS = {"SfumatoStylize": "Sfumato Stylize", "SfumatoPaint": "Sfumato Paint"}

_load_stylizer = functools.lru_cache(2)(Stylizer.from_pretrained)
_load_painter = functools.lru_cache(2)(Painter.from_pretrained)


def _describe_float(default: float, minimum: float, maximum: float) -> tuple[str, dict[str, float]]:
    return "FLOAT", {"default": default, "min": minimum, "max": maximum, "step": 0.05}


def _get_device() -> torch.device:
    from comfy.model_management import get_torch_device

    device: torch.device = get_torch_device()
    return device if device.type in ("cuda", "mps") else torch.device("cpu")


def _create_progress_callback(item_count: int) -> ProgressCallback:
    """Return a callback that drives the node's progress bar, and raises when the user interrupts the workflow."""
    from comfy.utils import ProgressBar

    return scale_progress(ProgressBar(100).update, 100 / item_count)


def _open_styles(name: str, images: Tensor | None) -> list[Style]:
    if images is not None:
        return [Style.from_image(image, "style_image") for image in _convert_to_images(images)]
    return [] if name == NO_STYLE else [Style.built_in(name)]


def _convert_to_images(batch: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels) for pixels in batch.float().clamp(0, 1).mul(255).round().byte().cpu().numpy()]


def _convert_masks(batch: Tensor | None, images: list[Image.Image]) -> list[Image.Image | None]:
    """Return a mask for each of `images`, at its size. `batch` holds one mask, or one for each image."""
    if batch is None:
        return [None] * len(images)
    masks = _convert_to_images(batch.reshape(-1, *batch.shape[-2:]))
    if len(masks) not in (1, len(images)):
        raise SfumatoError(f"the batch size of a mask must be 1 or {len(images)}, as for image, got {len(masks)}")
    return [masks[index % len(masks)].resize(image.size) for index, image in enumerate(images)]


def _convert_to_tensor(images: list[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).float().div_(255)
