"""Sampling of each kind of text-to-image stage, through one wrapper of the sampling loop."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.device import Runtime
from sfumato.diffusion.guidance import GuidanceTerm, apply_dynamic_threshold, damp_low_frequencies, predict_guided
from sfumato.diffusion.processes import AUGMENTATION_PROCESS, NoiseLevel
from sfumato.diffusion.samplers import sample
from sfumato.storage.paint_model import BaseStage, LatentStage, StageInputs, UpscalerStage

NOISE_KEY, AUGMENTATION_KEY, UPSCALER_KEY, IMAGE_NOISE_KEY = 0, 2, 3, 4  # independent random streams of one seed


class InitialImage(NamedTuple):
    """The starting point of image-to-image sampling (SDEdit, Meng et al. 2022)."""

    pixels: Tensor  # [1, 3, resolution, resolution]
    strength: float  # the flow time to which it is noised, above 0
    mask: Tensor | None = None  # [1, 1, height, width]; latents are kept where it is 0


def sample_latents(stage: LatentStage, inputs: StageInputs, initial: InitialImage | None = None) -> Tensor:
    """Return latents [images, channels, size, size]."""
    runtime, size = inputs.runtime, stage.resolution // stage.autoencoder.factor
    shape = stage.autoencoder.channels, size, size
    draw_noise = _make_noise_source(inputs, IMAGE_NOISE_KEY if initial else NOISE_KEY, *shape)
    levels = stage.config.process.get_levels(stage.config.defaults.steps, initial.strength if initial else 1.0)
    x, is_masked = draw_noise(), None
    if initial:
        with runtime.autocast():
            known = stage.autoencoder.encode(runtime.move_tensor(initial.pixels)).float()
        x = levels[0].alpha * known + levels[0].sigma * x
        is_masked = None if initial.mask is None else F.adaptive_max_pool2d(initial.mask, size).to(x.device) > 0

    def restore_known(x0: Tensor) -> Tensor:
        return x0 if is_masked is None else torch.where(is_masked, x0, known)

    terms = stage.build_guidance_terms(inputs)
    return runtime.move_tensor(_sample_stage(stage, inputs, terms, x, levels, draw_noise, restore_known))


def decode_latents(stage: LatentStage, runtime: Runtime, latents: Tensor) -> Tensor:
    with runtime.autocast():
        return torch.cat([stage.autoencoder.decode(each) for each in latents.split(1)])


def sample_base(stage: BaseStage, inputs: StageInputs) -> Tensor:
    """Return images [images, 3, side, side]."""
    settings, draw_noise = stage.config.defaults, _make_noise_source(inputs, NOISE_KEY, 3, *(stage.config.side,) * 2)
    terms, levels = _build_text_terms(stage, inputs), stage.config.process.get_levels(settings.steps)
    threshold = functools.partial(apply_dynamic_threshold, quantile=settings.threshold)
    return _sample_stage(stage, inputs, terms, draw_noise(), levels, draw_noise, threshold)


def sample_upscaler(stage: UpscalerStage, inputs: StageInputs, low_resolution: Tensor) -> Tensor:
    """Return `low_resolution` [images, 3, height, width] enlarged, with noise-conditioning augmentation."""
    config, settings, (height, width) = stage.config, stage.config.defaults, low_resolution.shape[2:]
    padding = (0, -width % config.denoiser.multiple, 0, -height % config.denoiser.multiple)
    padded = inputs.runtime.move_tensor(F.pad(low_resolution, padding, mode="replicate"))
    level = AUGMENTATION_PROCESS.get_level(settings.augmentation)
    origin, gain = config.compute_origin_and_gain(padded)
    condition = F.interpolate(padded, scale_factor=config.factor, mode="nearest")
    shape = condition.shape[1:]
    condition = level.alpha * condition + level.sigma * _make_noise_source(inputs, AUGMENTATION_KEY, *shape)()
    terms = _build_text_terms(stage, inputs, condition, torch.full((len(padded),), level.time, device=padded.device))

    def threshold_residual(x0: Tensor) -> Tensor:
        return (apply_dynamic_threshold(origin + x0 / gain, settings.threshold) - origin) * gain

    draw_noise, levels = _make_noise_source(inputs, UPSCALER_KEY, *shape), config.process.get_levels(settings.steps)
    images = origin + _sample_stage(stage, inputs, terms, draw_noise(), levels, draw_noise, threshold_residual) / gain
    return images[:, :, : height * config.factor, : width * config.factor]


def _build_text_terms(stage: BaseStage | UpscalerStage, inputs: StageInputs, *conditions: Tensor) -> list[GuidanceTerm]:
    """Classifier-free guidance that drops only the text."""
    guidance, is_squashed = stage.config.defaults.guidance, inputs.fill_batch(False)
    pairs = zip((guidance, 1 - guidance), inputs.get_text_pair(), strict=True)
    return [GuidanceTerm(weight, (text, is_squashed, *conditions)) for weight, text in pairs]


def _make_noise_source(inputs: StageInputs, key: int, *shape: int) -> Callable[[], Tensor]:
    rng = inputs.derive_rng(key)
    return lambda: rng.normal(*shape).to(inputs.runtime.device)


def _sample_stage(
    stage: LatentStage | BaseStage | UpscalerStage,
    inputs: StageInputs,
    terms: Sequence[GuidanceTerm],
    x: Tensor,
    levels: Sequence[NoiseLevel],
    draw_noise: Callable[[], Tensor],
    constrain_x0: Callable[[Tensor], Tensor],
) -> Tensor:
    settings, terms = stage.config.defaults, [term for term in terms if term.weight]
    network: Callable[..., Tensor] = stage.network
    guided_levels = levels[: math.ceil(settings.guided_fraction * settings.steps)]
    unguided_terms, damp = [terms[0]._replace(weight=1.0)], None
    if isinstance(stage, LatentStage):
        network = stage.predict_velocity
        damp = functools.partial(damp_low_frequencies, weight=stage.config.defaults.low_frequency_weight)

    def denoise(x: Tensor, level: NoiseLevel) -> Tensor:
        active_terms = terms if level in guided_levels else unguided_terms
        with inputs.runtime.autocast():
            prediction = predict_guided(network, x, level.time, active_terms, damp)
        inputs.on_step()
        return constrain_x0(stage.config.process.predict_x0(x, prediction, level))

    return sample(denoise, x, levels, draw_noise, settings.sampler, settings.eta)
