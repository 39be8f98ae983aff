"""From a style to the condition that a denoiser reads. Each result is cached in the style."""

import functools
import math

import torch
from torch import Tensor

from sfumato.device import Runtime
from sfumato.encoders.autoencoders import Autoencoder
from sfumato.encoders.vgg import Vgg, get_style_length, load_vgg
from sfumato.errors import SfumatoError
from sfumato.models.style_denoiser import StyleCondition, StyleDenoiser
from sfumato.storage.style_file import Style, resize_to_tensor
from sfumato.storage.style_model import StyleModel


@torch.no_grad()
def encode_style_tokens(style: Style, denoiser: StyleDenoiser, model: StyleModel, runtime: Runtime) -> StyleCondition:
    """Return the tokens and vector of `style`, from the style encoder of `denoiser`."""
    key = denoiser, runtime
    if key not in style.cache:
        with runtime.autocast():
            latents = encode_style_latents(style, model.autoencoder, model.config.style_resolution, runtime)
            style.cache[key] = denoiser.style_encoder(runtime.move_tensor(latents))
    condition: StyleCondition = style.cache[key]
    return condition


@torch.no_grad()
def encode_vgg_vector(style: Style, resolution: int, stage_count: int, runtime: Runtime) -> Tensor:
    """Return ArtFusion's style vector [1, length] on the device. VGG-16 is loaded only if `style` lacks the vector."""
    key, length = f"vgg.{resolution}", get_style_length(stage_count)
    if len(style.tensors.get(key, ())) < length:
        if style.source is None:
            raise SfumatoError(f"the built-in style {style.name} has no features for this model or crop: give an image")
        with runtime.autocast():
            pixels = runtime.move_tensor(resize_to_tensor(style.source, resolution))
            style.tensors[key] = _load_vgg(stage_count, runtime).compute_style_vector(pixels)[0].cpu()
    return style.tensors[key][None, :length].to(runtime.device)


def encode_style_latents(style: Style, autoencoder: Autoencoder, resolution: int, runtime: Runtime) -> Tensor:
    """Return the latents [1, 4, height, width] of the painting, at an area of at most `resolution` squared pixels."""
    if "latents" in style.tensors:
        return style.tensors["latents"][None].float()
    if style.source is None:
        from sfumato.storage.format1.style_features import find_substitute

        return encode_style_latents(find_substitute(style), autoencoder, resolution, runtime)
    # A small painting is enlarged only part of the way, since the output would imitate the blur.
    resolution = min(resolution, max(resolution // 2, round(math.sqrt(math.prod(style.source.size)))))
    pixels = resize_to_tensor(style.source, resolution, 2 * autoencoder.factor)
    return autoencoder.encode(runtime.move_tensor(pixels))


@functools.lru_cache(2)
def _load_vgg(stage_count: int, runtime: Runtime) -> Vgg:
    return runtime.move_module(load_vgg(stage_count))
