"""Multi-step sampling with two-dimensional guidance (ArtFusion, eq. 3-5) and style blends (section 5.6)."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sfumato.device import Runtime
from sfumato.diffusion.guidance import (
    Branch,
    GuidanceTerm,
    compute_guidance_weights,
    damp_low_frequencies,
    predict_guided,
)
from sfumato.diffusion.processes import NoiseLevel
from sfumato.diffusion.samplers import sample
from sfumato.models.artfusion_unet import ArtFusionNet
from sfumato.models.style_denoiser import StyleCondition, StyleDenoiser
from sfumato.ops.tiling import apply_tiled
from sfumato.progress import ProgressCallback, ignore_progress
from sfumato.storage.style_model import SamplingConfig, StyleModel

LATENT_TILE_SIZE = 320

Weight = float | Tensor  # a number, or a map [1, 1, height, width] at the size of the latents
Predictor = Callable[[Tensor, NoiseLevel], Tensor]  # returns the guided output of the network


def sample_style_latents(
    model: StyleModel,
    runtime: Runtime,
    content: Tensor,
    styles: Sequence[tuple[StyleCondition | Tensor, Weight]],
    config: SamplingConfig,
    draw_noise: Callable[[], Tensor],
    progress: ProgressCallback = ignore_progress,
) -> Tensor:
    """Return latents [batch, channels, height, width], sampled with `model.denoiser` from pure noise.

    Args:
        content: from `extract_content`, or `normalize_latents` for an ArtFusion denoiser.
        styles: each style's condition (a VGG vector for ArtFusion) and its weight. The weights sum to 1.
        draw_noise: returns normal noise in the shape of the result.
    """
    process, denoiser = model.config.process, model.denoiser
    if isinstance(denoiser, StyleDenoiser):
        predict = _guide_style_denoiser(denoiser, content, styles, config, model.config.low_frequency_weight)
    else:
        predict = _guide_artfusion(denoiser, content, styles, config)

    def denoise(x: Tensor, level: NoiseLevel) -> Tensor:
        with runtime.autocast():
            prediction = predict(x, level)
        progress(1 / config.steps)
        return process.predict_x0(x, prediction, level)

    return sample(denoise, draw_noise(), process.get_levels(config.steps), draw_noise, config.sampler, config.eta)


def _guide_style_denoiser(
    denoiser: StyleDenoiser,
    content: Tensor,
    styles: Sequence[tuple[StyleCondition | Tensor, Weight]],
    config: SamplingConfig,
    low_frequency_weight: float,
) -> Predictor:
    """Style guidance has its low frequencies scaled by `low_frequency_weight`, or they flood one colour."""
    weights = compute_guidance_weights(config.content_scale, config.style_scale)

    def run_denoiser(x: Tensor, level: NoiseLevel, style: StyleCondition | Tensor, has_content: bool) -> Tensor:
        timestep, detail = x.new_full((len(x),), level.sigma), x.new_full((len(x),), has_content * (config.detail or 0))
        return apply_tiled(
            lambda x, content: denoiser(x, timestep, has_content * content, detail, style)[:1],
            [x, content],
            denoiser.multiple,
            denoiser.receptive_field_radius,
            LATENT_TILE_SIZE,
        )[0]

    def predict(x: Tensor, level: NoiseLevel) -> Tensor:
        @functools.cache
        def predict_branch(branch: Branch) -> Tensor:
            blend = [(denoiser.null_style, 1.0)] if branch is Branch.CONTENT_ONLY else styles
            terms = (weight * run_denoiser(x, level, style, branch is not Branch.STYLE_ONLY) for style, weight in blend)
            return sum(terms, torch.zeros_like(x))

        velocity = sum((weight * predict_branch(branch) for branch, weight in weights.items()), torch.zeros_like(x))
        if config.style_scale <= 1:
            return velocity
        offset = (config.style_scale - 1) * (predict_branch(Branch.BOTH) - predict_branch(Branch.CONTENT_ONLY))
        return velocity - offset + damp_low_frequencies(offset, low_frequency_weight)

    return predict


def _guide_artfusion(
    denoiser: ArtFusionNet,
    content: Tensor,
    styles: Sequence[tuple[StyleCondition | Tensor, Weight]],
    config: SamplingConfig,
) -> Predictor:
    """All branches have the same shapes, so they run as one batch."""
    has_style = torch.ones(len(content), dtype=torch.bool, device=content.device)
    vectors = [(vector.expand(len(content), -1), weight) for vector, weight in styles if isinstance(vector, Tensor)]
    terms = []
    for branch, branch_weight in compute_guidance_weights(config.content_scale, config.style_scale).items():
        if branch is Branch.CONTENT_ONLY:
            terms.append(GuidanceTerm(branch_weight, (content, vectors[0][0], ~has_style)))
        else:
            condition = content * (branch is Branch.BOTH)
            terms += [
                GuidanceTerm(branch_weight * weight, (condition, vector, has_style)) for vector, weight in vectors
            ]
    return lambda x, level: predict_guided(denoiser, x, level.time, terms)
