"""Guided diffusion sampling, conditioned on content latents and style vectors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sfumato.device import Runtime
from sfumato.diffusion.guidance import Branch, GuidanceTerm, compute_guidance_weights, predict_guided
from sfumato.diffusion.processes import NoiseLevel
from sfumato.diffusion.samplers import make_noise_source, sample
from sfumato.ops.content_condition import normalize_latents
from sfumato.ops.tiling import apply_tiled
from sfumato.progress import ProgressCallback, ignore_progress, scale_progress
from sfumato.storage.format1.config import Settings
from sfumato.storage.format1.content import add_content_noise, compute_content_condition
from sfumato.storage.format1.local_denoiser import LocalConfig

if TYPE_CHECKING:
    from sfumato.storage.format1.style_model import Format1StyleModel

TILE_SIZE = 500  # in latent positions

WeightedStyles = Sequence[tuple[Tensor, float | Tensor]]  # style vectors, with weights or maps that sum to 1


def denoise_latents(
    model: "Format1StyleModel",
    runtime: Runtime,
    latents: Tensor,
    styles: WeightedStyles,
    settings: Settings,
    seeds: Sequence[int],
    progress: ProgressCallback = ignore_progress,
    noise_offset: Sequence[int] = (0, 0),
) -> Tensor:
    """Return stylised latents. With `settings.start` below 1, sampling starts from the noised `latents` (SDEdit).

    `noise_offset` shifts the noise by (rows, columns) latent positions, to follow camera motion.
    """
    process = model.config.process
    detail = torch.full((len(latents),), settings.detail or 0.0, device=latents.device)
    noise_source = make_noise_source(latents.shape[1:], seeds, latents.device)

    def draw_noise() -> Tensor:
        return noise_source().roll(tuple(noise_offset), (2, 3))

    is_local = isinstance(model.config.denoiser, LocalConfig)
    content = (
        add_content_noise(compute_content_condition(latents, detail), draw_noise())
        if is_local
        else normalize_latents(latents)
    )
    terms = _build_guidance_terms(model, content, styles, settings)

    def predict_tiled(x: Tensor, time: Tensor, content: Tensor, *style: Tensor) -> Tensor:
        net = model.denoiser
        call_progress = scale_progress(progress, len(x) / (len(latents) * len(terms) * settings.steps))
        tiling = net.multiple, net.receptive_field_radius, TILE_SIZE
        return apply_tiled(lambda x, content: [net(x, time, content, *style)], [x, content], *tiling, call_progress)[0]

    def predict_x0(x: Tensor, level: NoiseLevel) -> Tensor:
        with runtime.autocast():
            return process.predict_x0(x, predict_guided(predict_tiled, x, level.time, terms), level)

    levels = process.get_levels(settings.steps, settings.start)
    x = draw_noise() if settings.start == 1 else levels[0].alpha * latents + levels[0].sigma * draw_noise()
    return sample(predict_x0, x, levels, draw_noise, settings.sampler, settings.eta)


def _build_guidance_terms(
    model: "Format1StyleModel", content: Tensor, styles: WeightedStyles, settings: Settings
) -> list[GuidanceTerm]:
    """Return the terms of 2D-CFG for a blend (ArtFusion, 5.6). All styles share one content-only prediction."""
    has_style = torch.ones(len(content), dtype=torch.bool, device=content.device)
    standardized = [
        (model.denoiser.style.standardize_vectors(vector).expand(len(content), -1), weight_map)
        for vector, weight_map in styles
    ]
    terms = []
    for branch, weight in compute_guidance_weights(settings.content_scale, settings.style_scale).items():
        if branch is Branch.CONTENT_ONLY:
            terms.append(GuidanceTerm(weight, (content, standardized[0][0], ~has_style)))
        else:
            condition = content if branch is Branch.BOTH else torch.zeros_like(content)
            terms += [
                GuidanceTerm(weight * weight_map, (condition, style, has_style)) for style, weight_map in standardized
            ]
    return terms
