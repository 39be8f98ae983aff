"""The sampling loop and its update rules, for any noising process."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from sfumato.diffusion.processes import NoiseLevel
from sfumato.errors import SfumatoError
from sfumato.rng import PerSampleGenerator

Sampler = Literal["ddim", "ancestral", "dpm++"]
Denoise = Callable[[Tensor, NoiseLevel], Tensor]  # predicts x0


def sample(
    denoise: Denoise,
    x: Tensor,
    levels: Sequence[NoiseLevel],
    draw_noise: Callable[[], Tensor],
    sampler: Sampler = "ddim",
    eta: float = 0.0,
) -> Tensor:
    """Integrate `x` from the first of `levels` to the last, with one call of `denoise` for each step.

    `ddim` with eta 0 is Euler's method on a flow. `ancestral` draws from the DDPM posterior, which
    is DDIM with eta 1. `dpm++` is DPM-Solver++(2M), which is second order at no further cost.
    """
    eta = {"ddim": eta, "ancestral": 1.0, "dpm++": 0.0}[sampler]
    previous: tuple[Tensor, NoiseLevel] | None = None
    for level, next_level in itertools.pairwise(levels):
        x0 = estimate = denoise(x, level)
        if sampler == "dpm++" and previous and previous[1].alpha > 0 and next_level is not levels[-1]:
            # Lu et al. 2022, algorithm 2. The first and last steps span too much log SNR to extrapolate.
            lambdas = [math.log(point.alpha / point.sigma) for point in (previous[1], level, next_level)]
            ratio = (lambdas[2] - lambdas[1]) / (lambdas[1] - lambdas[0])
            x0 = estimate + ratio / 2 * (estimate - previous[0])
        previous = estimate, level
        x = _take_ddim_step(x, x0, level, next_level, eta, draw_noise)
    return x


def check_eta(eta: float | None, sampler: str) -> None:
    """Refuse an eta that `sample` would ignore."""
    if eta and sampler != "ddim":
        raise SfumatoError(f"eta={eta} requires sampler='ddim', got sampler={sampler!r}")


def make_noise_source(shape: Sequence[int], seeds: Sequence[int], device: torch.device) -> Callable[[], Tensor]:
    """Return a function that draws normal noise [len(seeds), *shape], independent of the batch and the device."""
    rng = PerSampleGenerator(seeds)
    return lambda: rng.normal(*shape).to(device)


def _take_ddim_step(
    x: Tensor, x0: Tensor, level: NoiseLevel, next_level: NoiseLevel, eta: float, draw_noise: Callable[[], Tensor]
) -> Tensor:
    """Song et al. 2021, eq. 12 and 16, written for any alpha and sigma."""
    correlation = level.alpha * next_level.sigma / (next_level.alpha * level.sigma)
    noise_std = eta * next_level.sigma * math.sqrt(1 - correlation**2)
    direction_std = math.sqrt(max(next_level.sigma**2 - noise_std**2, 0.0))
    x = next_level.alpha * x0 + direction_std / level.sigma * (x - level.alpha * x0)
    return x + noise_std * draw_noise() if noise_std else x
