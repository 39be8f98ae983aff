"""The style transfer pipeline: resize, encode the styles, build the conditions, sample, decode and composite."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
import torch
import torch.nn.functional as F
from PIL import Image, ImageStat
from torch import Tensor

from sfumato import __version__
from sfumato.device import Runtime
from sfumato.diffusion.samplers import make_noise_source
from sfumato.encoders.autoencoders import Autoencoder
from sfumato.media.files import compute_digest
from sfumato.media.sizes import Size
from sfumato.media.tensors import to_images, to_tensor
from sfumato.media.writing import METADATA_KEY
from sfumato.models.one_step_stylizer import CONTENT_SCALE_RANGE, STYLE_SCALE_RANGE, OneStepStylizer
from sfumato.models.style_denoiser import StyleCondition, StyleDenoiser
from sfumato.ops.color_transfer import compute_palette, replace_chroma, transfer_palettes
from sfumato.ops.content_condition import ContentCondition, extract_content, normalize_latents
from sfumato.ops.tiling import apply_tiled
from sfumato.pipelines.masks import compute_coverage, compute_weight_maps
from sfumato.pipelines.options import Request
from sfumato.pipelines.style_encoding import encode_style_tokens, encode_vgg_vector
from sfumato.pipelines.style_sampling import LATENT_TILE_SIZE, sample_style_latents
from sfumato.pipelines.upscaling import upscale_canvas
from sfumato.progress import ProgressCallback, ignore_progress, scale_progress
from sfumato.storage.style_file import CropBox, Style
from sfumato.storage.style_model import StyleModel

if TYPE_CHECKING:
    from sfumato.storage.format1.style_model import Format1StyleModel

DECODER_TILE_SIZE = 128  # latent positions
MAX_DETAIL = 0.95  # the highest value in training


@dataclass(frozen=True)
class OpenLayer:
    """A `Layer` whose files have been read."""

    style: Style | None  # None is the photo itself
    weight: float
    mask: Image.Image | None
    mask_name: str | None
    crop: CropBox | None


@dataclass(frozen=True)
class StyleTransfer:
    """A model with styles, masks and settings, to apply to any number of images. `Stylizer.prepare` returns one."""

    model: "StyleModel | Format1StyleModel"
    model_name: str
    decoder: Autoencoder
    runtime: Runtime
    request: Request
    layers: Sequence[OpenLayer]
    detail_mask: Image.Image | None = None
    detail_mask_name: str | None = None

    def __call__(
        self, photo: Image.Image, size: Size | None = None, progress: ProgressCallback = ignore_progress
    ) -> Image.Image:
        """Paint `photo`, an image from `read_image`. `size` resizes the result without changing the canvas."""
        output_size, canvas_size = self.get_sizes(photo.size)
        canvas = self.paint(resize_and_flatten_alpha(photo, canvas_size), scale_progress(progress, 0.5))
        size, seed, progress = size or output_size, self.request.seed, scale_progress(progress, 0.5)
        if isinstance(self.model, StyleModel):
            painting = upscale_canvas(canvas, size, self.model.get_super_resolution, self.runtime, seed, progress)
        else:
            painting = self.model.enlarge(canvas, size, seed, progress)
        return self.composite(painting, photo)

    def paint(
        self, canvas: Image.Image, progress: ProgressCallback = ignore_progress, noise_offset: Sequence[float] = (0, 0)
    ) -> Image.Image:
        """Paint all of an RGB image at the canvas size. `noise_offset` moves the noise (down, across) in pixels."""
        request = self.request
        styles = [layer.style or Style.from_image(canvas, "self") for layer in self.layers]
        styles = [style.crop(x.crop) if x.crop else style for style, x in zip(styles, self.layers, strict=True)]
        if request.strength < 1:  # a closer painting, so that it fades into the photo without double contours
            detail = None if request.detail is None else 1 + request.strength * (request.detail - 1)
            style_scale = min(request.style_scale, 1 + request.strength * (request.style_scale - 1))
            request = msgspec.structs.replace(request, detail=detail, style_scale=style_scale)
        if self.detail_mask is None:
            return self._paint_canvas(canvas, styles, request, progress, noise_offset)
        detailed, default = (
            self._paint_canvas(canvas, styles, variant, scale_progress(progress, 0.5), noise_offset)
            for variant in (msgspec.structs.replace(request, detail=1.0), request)
        )
        return Image.composite(detailed, default, self.detail_mask.resize(canvas.size, Image.Resampling.BILINEAR))

    @torch.inference_mode()
    def _paint_canvas(
        self,
        canvas: Image.Image,
        styles: Sequence[Style],
        request: Request,
        progress: ProgressCallback,
        noise_offset: Sequence[float],
    ) -> Image.Image:
        model, runtime, (width, height) = self.model, self.runtime, canvas.size
        padding = (0, -width % model.size_multiple, 0, -height % model.size_multiple)
        photo = runtime.move_tensor(F.pad(to_tensor(canvas), padding, "reflect"))
        weight_maps = self.compute_weight_maps(canvas.size).to(runtime.device)
        if any(padding):
            weight_maps = F.pad(weight_maps[:, 0], padding, "replicate")[:, None]

        if not isinstance(model, StyleModel):
            for style in styles:
                encode_vgg_vector(style, model.config.style_resolution, model.config.vgg_stages, runtime)
            settings = msgspec.structs.asdict(request)
            painting = model.paint(photo, styles, weight_maps, settings, self.decoder, runtime, progress, noise_offset)
            return to_images(painting[:, :, :height, :width])[0]

        # The one-step model was distilled from style scale 1 upwards. Below that it fades to a colour transfer.
        one_step = model.one_step if request.steps == 1 else None
        opacity = min(1.0, request.style_scale) if one_step else float(request.steps > 0)
        painting = photo
        if opacity:
            factor = model.autoencoder.factor
            weights = [F.avg_pool2d(weight_map, factor) for weight_map in weight_maps]
            noise_source = make_noise_source(
                (model.autoencoder.channels, *weights[0].shape[2:]), [request.seed], runtime.device
            )
            shift = [round(pixels / model.size_multiple) * model.size_multiple // factor for pixels in noise_offset]

            def draw_noise() -> Tensor:
                return noise_source().roll(shift, (2, 3))

            if one_step:
                conditions = [encode_style_tokens(style, one_step.denoiser, model, runtime) for style in styles]
                painting = self._run_one_step(one_step, photo, conditions, weights, draw_noise(), request, progress)
            else:
                painting = self._run_sampler(model, photo, styles, weights, draw_noise, request, progress)
        else:
            progress(1)
        if opacity < 1:
            painting = transfer_palettes(photo, [style.palette for style in styles], weight_maps).lerp(
                painting, opacity
            )
        if request.keep_color:
            palettes = [compute_palette(photo, weight_map) for weight_map in weight_maps]
            painting = replace_chroma(transfer_palettes(painting.clamp(-1, 1), palettes, weight_maps), photo)
        return to_images(painting[:, :, :height, :width])[0]

    def _run_one_step(
        self,
        network: OneStepStylizer,
        photo: Tensor,
        styles: Sequence[StyleCondition],
        weights: Sequence[Tensor],
        noise: Tensor,
        request: Request,
        progress: ProgressCallback,
    ) -> Tensor:
        """Return the painting from one pass per style. Blends and masks are a weighted sum of the predictions."""
        options = photo.new_tensor([request.detail, request.content_scale, request.style_scale]).split(1)
        detail, content_scale, style_scale = to_one_step_controls(*options)
        condition = extract_content(photo, detail)

        def predict_tile(noise: Tensor, content: Tensor, bands: Tensor, *weights: Tensor) -> list[Tensor]:
            inputs = noise, ContentCondition(content, bands), detail, content_scale, style_scale
            terms = [
                network.predict(*inputs, style).mul_(weight) for style, weight in zip(styles, weights, strict=True)
            ]
            return [functools.reduce(Tensor.add_, terms)]

        with self.runtime.autocast():
            tiling = network.denoiser.multiple, network.denoiser.receptive_field_radius, LATENT_TILE_SIZE
            (prediction,) = apply_tiled(
                predict_tile, [noise, *condition, *weights], *tiling, scale_progress(progress, 0.6)
            )
            tiling = 1, math.ceil(network.config.decoder.receptive_field_radius / 8), DECODER_TILE_SIZE
            return apply_tiled(
                lambda *x: [network.decode(*x)], [prediction, condition.bands], *tiling, scale_progress(progress, 0.4)
            )[0]

    def _run_sampler(
        self,
        model: StyleModel,
        photo: Tensor,
        styles: Sequence[Style],
        weights: Sequence[Tensor],
        draw_noise: Callable[[], Tensor],
        request: Request,
        progress: ProgressCallback,
    ) -> Tensor:
        """Return the painting from guided multi-step sampling."""
        runtime, config, denoiser = self.runtime, model.config, model.denoiser
        conditions: list[StyleCondition | Tensor]
        if isinstance(denoiser, StyleDenoiser):
            conditions = [encode_style_tokens(style, denoiser, model, runtime) for style in styles]
            content = extract_content(photo, photo.new_tensor([request.detail]).clamp(max=MAX_DETAIL)).content
        else:
            conditions = [encode_vgg_vector(x, config.style_resolution, config.vgg_stages, runtime) for x in styles]
            with runtime.autocast():
                content = normalize_latents(model.autoencoder.encode(photo))
        blend = list(zip(conditions, weights, strict=True))
        latents = sample_style_latents(
            model, runtime, content, blend, request, draw_noise, scale_progress(progress, 0.9)
        )
        radius = self.decoder.receptive_field_radius
        with runtime.autocast():
            tiling = 1, radius and math.ceil(radius / self.decoder.factor), DECODER_TILE_SIZE
            return apply_tiled(
                lambda x: [self.decoder.decode(runtime.move_tensor(x))],
                [latents],
                *tiling,
                scale_progress(progress, 0.1),
            )[0]

    def composite(self, painting: Image.Image, photo: Image.Image) -> Image.Image:
        """Return `painting` over `photo` by the masks and `strength`, with the photo's alpha and DPI."""
        size, strength = painting.size, self.request.strength
        coverage = compute_coverage([layer.mask for layer in self.layers], size)
        if coverage is not None or strength < 1:
            background = photo.resize(size, Image.Resampling.LANCZOS).convert("RGB")
            painting = Image.blend(background, painting, 1 - (1 - strength) ** 2)
            painting = painting if coverage is None else Image.composite(painting, background, coverage)
        if photo.mode == "RGBA":
            painting.putalpha(photo.getchannel("A").resize(size, Image.Resampling.LANCZOS))
        painting.info = {**photo.info, METADATA_KEY: json.dumps(self.metadata)}
        if self.request.dpi:
            painting.info["dpi"] = (self.request.dpi, self.request.dpi)
        return painting

    def get_sizes(self, photo_size: Size) -> tuple[Size, Size]:
        """Return the output size and the canvas size."""
        output_size = self.request.get_output_size(photo_size)
        return output_size, self.request.get_canvas_size(output_size, self.model)

    def compute_weight_maps(self, size: Size) -> Tensor:
        return compute_weight_maps([layer.weight for layer in self.layers], [layer.mask for layer in self.layers], size)

    @functools.cached_property
    def metadata(self) -> dict[str, object]:
        """The settings that repeat an image."""
        styles = [
            {"style": layer.style.name if layer.style else "self", "weight": layer.weight, "mask": layer.mask_name}
            | ({"crop": layer.crop} if layer.crop else {})
            | (layer.style.prompt if layer.style else {})
            for layer in self.layers
        ]
        settings = msgspec.to_builtins(self.request) | {"detail_mask": self.detail_mask_name}
        return {"version": __version__, "model": self.model_name, "styles": styles, **settings}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all but the photo that decides the result: of the files' contents, not their names."""
        networks = self.model.get_networks(self.request.steps)
        # Training changes every tensor, so the first row of each identifies the weights.
        tensors = [torch.atleast_2d(x)[0] for network in networks for x in network.state_dict().values()]
        images = [self.detail_mask]
        for layer in self.layers:
            images += [layer.mask, layer.style.source if layer.style else None]
            tensors += layer.style.tensors.values() if layer.style and not layer.style.source else []
        settings = [
            __version__,
            self.model.config,
            self.request,
            [(x.weight, x.crop, not x.style) for x in self.layers],
        ]
        image_hashes = [image and (image.size, compute_digest([image.tobytes()])) for image in images]
        return compute_digest(
            [msgspec.json.encode([settings, image_hashes]), *(x.cpu().numpy().tobytes() for x in tensors)]
        )


def to_one_step_controls(detail: Tensor, content_scale: Tensor, style_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Map the options to the inputs of a `OneStepStylizer`, within the ranges that it was trained on."""
    content_scale = content_scale.sqrt().clamp(*CONTENT_SCALE_RANGE)  # from 0.25 to 4
    return detail.clamp(max=MAX_DETAIL), content_scale, style_scale.clamp(*STYLE_SCALE_RANGE)


def resize_and_flatten_alpha(image: Image.Image, size: Size) -> Image.Image:
    """Return `image` as RGB at `size`. Transparent pixels take the mean colour, so they do not affect the result."""
    if image.size != size:
        image = image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    if image.mode == "RGB":
        return image
    colors, alpha = image.convert("RGB"), image.getchannel("A")
    mean = ImageStat.Stat(colors, alpha).mean if alpha.getbbox() else [128] * 3
    return Image.composite(colors, Image.new("RGB", size, tuple(map(round, mean))), alpha)
