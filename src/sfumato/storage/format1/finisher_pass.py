"""Tiled inference of the finisher, followed by contrast matching and gamut mapping."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sfumato.device import Runtime
from sfumato.diffusion.samplers import make_noise_source
from sfumato.encoders.autoencoders import Autoencoder
from sfumato.ops.tiling import apply_tiled
from sfumato.progress import ProgressCallback, scale_progress
from sfumato.storage.format1 import contrast
from sfumato.storage.format1.config import Request
from sfumato.storage.format1.finisher import (
    DEFAULT_SCALES,
    LATENT_FACTOR,
    MIN_CONTROLS,
    DenoiserInputs,
    Finisher,
    StyleConditioning,
    compute_contrast_weight,
    encode_controls,
)

TILE_SIZE = 1200  # in pixels
FADE_SCALE = DEFAULT_SCALES[0] * 2 ** MIN_CONTROLS[0]  # below this style_scale, the output fades to the input
NOISE_SEED = 0x5851F42D  # decorrelates the noise from the sampler's


def encode_request(request: Request, device: torch.device) -> Tensor:
    return encode_controls(request.style_scale, request.content_scale, request.detail or 0)[None].to(device)


def run_finisher(
    net: Finisher,
    decoder: Autoencoder | None,
    runtime: Runtime,
    images: Tensor,
    latents: Tensor,
    conditionings: Sequence[StyleConditioning],
    request: Request,
    progress: ProgressCallback,
    noise_offset: Sequence[int],
) -> Tensor:
    """Return the stylised `images`. `latents` encode them, downscaled by `net.config.downscale_factor`.

    With a `decoder`, the finisher's own draft is used; without one, `images` is the draft. `noise_offset` shifts the
    noise by (rows, columns) latent positions, to follow camera motion.
    """
    batch_size, channels, *size = latents.shape
    controls = encode_request(request, runtime.device).expand(batch_size, -1)
    noise_source = make_noise_source((channels + 1, *size), [request.seed ^ NOISE_SEED], runtime.device)
    inputs = net.build_inputs(
        latents, controls, lambda: noise_source().roll(tuple(noise_offset), (2, 3)).expand(batch_size, -1, -1, -1)
    )
    strength, weight_maps = min(1.0, request.style_scale / FADE_SCALE), [style.weight_map for style in conditionings]
    factor, stage_progress = net.config.downscale_factor, scale_progress(progress, 1 / 3)

    def replace_weight_maps(weight_maps: Sequence[Tensor]) -> list[StyleConditioning]:
        return [style._replace(weight_map=tile) for style, tile in zip(conditionings, weight_maps, strict=True)]

    def predict_tile(latents: Tensor, content: Tensor, noise: Tensor, *weight_maps: Tensor) -> Sequence[Tensor]:
        return net.predict_draft(DenoiserInputs(latents, content, noise), replace_weight_maps(weight_maps), controls)

    def decode_tile(images: Tensor, latents: Tensor, draft_latents: Tensor) -> list[Tensor]:
        return [net.decode_draft(images.float(), latents, draft_latents, decoder.decode).half() if decoder else images]

    def composite_tile(
        images: Tensor, drafts: Tensor, features: Tensor, noise: Tensor, *weight_maps: Tensor
    ) -> list[Tensor]:
        styles = replace_weight_maps(weight_maps)
        return [net(images.float(), drafts.float(), features, noise, styles, controls, request.gamut_strength).half()]

    with runtime.autocast():
        tiling = net.denoiser.multiple, net.denoiser.receptive_field_radius, TILE_SIZE // 4
        features, draft_latents = apply_tiled(predict_tile, [*inputs, *weight_maps], *tiling, stage_progress)
        radius = factor * ((decoder.receptive_field_radius or 0) + 1) if decoder else 0
        tiling = factor * LATENT_FACTOR, radius, TILE_SIZE
        (drafts,) = apply_tiled(decode_tile, [images, latents, draft_latents], *tiling, stage_progress)
        tiling = net.multiple, net.receptive_field_radius, TILE_SIZE
        head_inputs = [images, drafts, features, inputs.noise, *weight_maps]
        (output,) = apply_tiled(composite_tile, head_inputs, *tiling, stage_progress)
    tiling = contrast.SIZE_MULTIPLE, contrast.RECEPTIVE_FIELD_RADIUS, TILE_SIZE
    gains = []
    if net.config.drafts:
        log_contrasts = apply_tiled(lambda x: contrast.compute_log_contrasts(x.float()), [output], *tiling)
        layers = [(index.contrast, style.weight_map) for style in conditionings if (index := style.patch_indexes[0])]
        gains = contrast.compute_gains(log_contrasts, layers, compute_contrast_weight(controls))

    def postprocess_tile(output: Tensor, images: Tensor, *maps: Tensor) -> list[Tensor]:
        output = contrast.apply_gains(output.float(), *maps[len(weight_maps) :]) if gains else output.float()
        styles = replace_weight_maps(maps[: len(weight_maps)])
        output = net.map_to_gamut(output, styles, controls, request.gamut_strength)
        return [(output if strength == 1 else images.float().lerp(output, strength)).half()]

    return apply_tiled(postprocess_tile, [output, images, *weight_maps, *gains], *tiling)[0]
