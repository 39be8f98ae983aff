"""The distillation target of a finisher's draft: a style model's guided diffusion from the same noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.diffusion.guidance import GuidanceTerm, predict_guided
from sfumato.diffusion.processes import NoiseLevel
from sfumato.diffusion.samplers import sample
from sfumato.ops.blur import gaussian_blur
from sfumato.storage.format1.finisher import DRAFT_NOISE_LEVEL, DenoiserInputs
from sfumato.storage.format1.style_model import Format1StyleModel

STEP_COUNT = 4
GUIDANCE_SCALE = 4.5
LOWER_SLOPE, UPPER_SLOPE = 0.45, 0.1  # of log(guidance) over log(style_scale), below and above the default scale
LOW_FREQUENCY_DAMPING, LOW_FREQUENCY_SIGMA = 0.85, 3.0  # the sigma is in latent positions


@torch.no_grad()
def sample_teacher(model: Format1StyleModel, inputs: DenoiserInputs, vectors: Tensor, controls: Tensor) -> Tensor:
    """Return the target latents. `vectors` are scaled style vectors, and `controls` is [batch, 3]."""
    process, has_style = model.config.process, torch.ones_like(controls[:, 0], dtype=torch.bool)
    log_scale, noise = controls[:, :1, None, None], inputs.noise[:, :-1]
    scale = GUIDANCE_SCALE * (LOWER_SLOPE * log_scale.clamp(max=0) + UPPER_SLOPE * log_scale.clamp(min=0)).exp2()
    terms = [
        GuidanceTerm(scale, (inputs.content, vectors, has_style)),
        GuidanceTerm(1 - scale, (inputs.content, vectors, ~has_style)),
    ]

    def predict_x0(x: Tensor, level: NoiseLevel) -> Tensor:
        return process.predict_x0(x, predict_guided(model.denoiser, x, level.time, terms), level)

    latents = sample(
        predict_x0,
        inputs.latents.lerp(noise, DRAFT_NOISE_LEVEL),
        process.get_levels(STEP_COUNT, DRAFT_NOISE_LEVEL),
        lambda: noise,
    )
    return latents - LOW_FREQUENCY_DAMPING * gaussian_blur(latents - inputs.latents, LOW_FREQUENCY_SIGMA)


def compute_draft_loss(latents: Tensor, target: Tensor, photos: Tensor, energy_weight: float) -> Tensor:
    """Return a loss for each sample. The term with `energy_weight` penalises the blur that squared error favours."""
    energy_error = _compute_gradient_energy(latents - photos) - _compute_gradient_energy(target - photos)
    squared_error = (latents - target).square().mean((1, 2, 3))
    return (squared_error + energy_weight * energy_error.square().mean((1, 2, 3)) + 0.01).sqrt()


def _compute_gradient_energy(x: Tensor) -> Tensor:
    """Return the local RMS of finite differences, in four directions and at two distances."""
    shifts = [(distance * dy, distance * dx) for distance in (1, 2) for dy, dx in ((0, 1), (1, 1), (1, 0), (1, -1))]
    differences = torch.cat([x - x.roll(shift, (2, 3)) for shift in shifts], 1)
    return (F.avg_pool2d(differences.square(), 5, 3, 2) + 1e-3).sqrt()
