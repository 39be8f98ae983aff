"""Noising processes. Each has x = alpha * x0 + sigma * noise, and defines the network's prediction target."""

import functools
import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sfumato.config import Config, NonNegativeFloat, PositiveInt, UnitFloat
from sfumato.errors import SfumatoError
from sfumato.rng import PerSampleGenerator

MIN_LOG_SNR = -12.0  # the cosine schedule reaches alpha = 0


class NoiseLevel(NamedTuple):
    """One point on a process."""

    time: float  # the network's time input
    alpha: float
    sigma: float


class NoisedBatch(NamedTuple):
    """A batch of training examples."""

    x: Tensor
    time: Tensor
    target: Tensor


class Ddpm(Config, tag="ddpm", tag_field="kind", frozen=True):
    """A discrete variance-preserving process with noise prediction. The defaults are ArtFusion's."""

    schedule: Literal["linear", "scaled_linear", "cosine"] = "scaled_linear"
    betas: tuple[UnitFloat, UnitFloat] = (0.0015, 0.0195)
    length: PositiveInt = 1000

    def get_level(self, index: int) -> NoiseLevel:
        alpha_bar = float(compute_alpha_bars(self)[index]) if index >= 0 else 1.0
        return NoiseLevel(index, math.sqrt(alpha_bar), math.sqrt(1 - alpha_bar))

    def get_levels(self, steps: int, start: float = 1.0) -> list[NoiseLevel]:
        """Return `steps` + 1 levels, descending from the fraction `start`: ArtFusion's if `steps` divides `length`."""
        span = round(self.length * start)
        if steps > span:
            raise SfumatoError(f"steps must be at most {span} for this model, got {steps}")
        offset = int(steps < span)
        indices = [offset + i * span // steps for i in reversed(range(steps))]
        return [self.get_level(index) for index in [*indices, offset - 1]]

    def add_noise(self, x0: Tensor, rng: PerSampleGenerator) -> NoisedBatch:
        index = rng.randint(self.length)
        noise = rng.normal(*x0.shape[1:])
        alpha_bar = compute_alpha_bars(self)[index].float().view(-1, 1, 1, 1)
        return NoisedBatch(alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise, index.float(), noise)

    def predict_x0(self, x: Tensor, prediction: Tensor, level: NoiseLevel) -> Tensor:
        return (x - level.sigma * prediction) / level.alpha


class Flow(Config, tag="flow", tag_field="kind", frozen=True):
    """Rectified flow: a straight line from x0 (t = 0) to noise (t = 1), whose velocity is predicted."""

    logit_mean: float = 0.3  # training times are logit-normal
    logit_deviation: NonNegativeFloat = 1.2

    def get_levels(self, steps: int, start: float = 1.0) -> list[NoiseLevel]:
        times = [start * (steps - i) / steps for i in range(steps + 1)]
        return [NoiseLevel(1000 * t, 1 - t, t) for t in times]

    def add_noise(self, x0: Tensor, rng: PerSampleGenerator) -> NoisedBatch:
        logit = rng.normal() * self.logit_deviation + self.logit_mean
        noise, t = rng.normal(*x0.shape[1:]), logit.sigmoid()
        return NoisedBatch(x0.lerp(noise, t.view(-1, 1, 1, 1)), 1000 * t, noise - x0)

    def predict_x0(self, x: Tensor, prediction: Tensor, level: NoiseLevel) -> Tensor:
        return x - level.sigma * prediction


class Continuous(Config, frozen=True):
    """Imagen's variance-preserving process in continuous time. The time input is the log signal-to-noise ratio."""

    schedule: Literal["cosine", "linear"] = "cosine"
    predicts: Literal["noise", "velocity"] = "noise"
    shift: float = 0.0  # added to the log SNR: above 0, more of the time is spent on fine detail

    def compute_log_snr(self, t: Tensor) -> Tensor:
        if self.schedule == "cosine":
            ratio = -2 * ((t.double() + 0.008) / 1.008 * math.pi / 2).tan().abs().log()
        else:
            ratio = -(1e-4 + 10 * t.double() ** 2).expm1().log()
        return (ratio + self.shift).clamp(min=MIN_LOG_SNR).float()

    def get_level(self, t: float) -> NoiseLevel:
        log_snr = self.compute_log_snr(torch.tensor(t))
        return NoiseLevel(float(log_snr), float(log_snr.sigmoid().sqrt()), float((-log_snr).sigmoid().sqrt()))

    def get_levels(self, steps: int) -> list[NoiseLevel]:
        return [*(self.get_level((steps - i) / steps) for i in range(steps)), NoiseLevel(math.inf, 1.0, 0.0)]

    def add_noise(self, x0: Tensor, rng: PerSampleGenerator) -> NoisedBatch:
        return self.add_noise_at(x0, rng.uniform(), rng)

    def add_noise_at(self, x0: Tensor, t: Tensor, rng: PerSampleGenerator) -> NoisedBatch:
        log_snr, noise = self.compute_log_snr(t), rng.normal(*x0.shape[1:])
        alpha, sigma = (logit.sigmoid().sqrt().view(-1, 1, 1, 1) for logit in (log_snr, -log_snr))
        target = noise if self.predicts == "noise" else alpha * noise - sigma * x0
        return NoisedBatch(alpha * x0 + sigma * noise, log_snr, target)

    def predict_x0(self, x: Tensor, prediction: Tensor, level: NoiseLevel) -> Tensor:
        if self.predicts == "noise":
            return (x - level.sigma * prediction) / level.alpha
        return level.alpha * x - level.sigma * prediction


Process = Ddpm | Flow
AUGMENTATION_PROCESS = Continuous("linear")  # noise augmentation of an upscaler's low-resolution input


@functools.cache
def compute_alpha_bars(process: Ddpm) -> Tensor:
    """Return the cumulative product of 1 - beta at each index, in float64."""
    (first, last), length = process.betas, process.length
    if process.schedule == "cosine":  # Nichol and Dhariwal 2021, eq. 17
        t = torch.linspace(0, 1, length + 1, dtype=torch.float64)
        curve = torch.cos((t + 0.008) / 1.008 * math.pi / 2) ** 2
        betas = (1 - curve[1:] / curve[:-1]).clamp(max=0.999)
    else:
        power = 2 if process.schedule == "scaled_linear" else 1
        betas = torch.linspace(first ** (1 / power), last ** (1 / power), length, dtype=torch.float64) ** power
    return (1 - betas).cumprod(0)
