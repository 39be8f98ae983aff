import math

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler

from sfumato.diffusion.processes import Ddpm, Flow
from sfumato.diffusion.samplers import make_noise_source, sample

BETAS = {"beta_start": 0.0015, "beta_end": 0.0195, "beta_schedule": "scaled_linear"}
SHAPE, CPU = (2, 4, 4), torch.device("cpu")
MEAN, STD = 0.7, 0.5


def network(x, time):
    return 0.9 * x + 0.1 * torch.sin(x + float(time) / 300)


def run_sampler(process, levels, **options):
    noise = make_noise_source(SHAPE, [3], CPU)
    return sample(
        lambda x, level: process.predict_x0(x, network(x, level.time), level), noise(), levels, noise, **options
    )


def run_scheduler(scheduler, **options):
    generator = torch.Generator().manual_seed(3)
    x = torch.randn(1, *SHAPE, generator=generator)
    for time in scheduler.timesteps:
        x = scheduler.step(network(x, time), time, x, generator=generator, **options).prev_sample
    return x


def denoise_gaussian(x, level):
    """The exact denoiser for normal data."""
    gain = level.alpha * STD**2 / (level.alpha**2 * STD**2 + level.sigma**2)
    return MEAN + gain * (x - level.alpha * MEAN)


@pytest.mark.parametrize("eta", [0.0, 0.4, 1.0])
def test_ddim_matches_diffusers(eta):
    scheduler = DDIMScheduler(**BETAS, clip_sample=False, set_alpha_to_one=False, steps_offset=1)
    scheduler.set_timesteps(10)
    torch.testing.assert_close(
        run_sampler(Ddpm(), Ddpm().get_levels(10), eta=eta), run_scheduler(scheduler, eta=eta), atol=1e-3, rtol=1e-4
    )


def test_ancestral_matches_diffusers():
    scheduler = DDPMScheduler(**BETAS, clip_sample=False)
    scheduler.set_timesteps(1000)
    result = run_sampler(Ddpm(), Ddpm().get_levels(1000), sampler="ancestral")
    torch.testing.assert_close(result, run_scheduler(scheduler), atol=2e-3, rtol=1e-3)


def test_dpm_solver_matches_diffusers():
    scheduler = DPMSolverMultistepScheduler(**BETAS)
    scheduler.set_timesteps(8)
    levels = [Ddpm().get_level(index) for index in [*scheduler.timesteps.tolist(), -1]]
    torch.testing.assert_close(
        run_sampler(Ddpm(), levels, sampler="dpm++"), run_scheduler(scheduler), atol=1e-3, rtol=1e-4
    )


def test_ddim_on_a_flow_is_diffusers_euler():
    scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(sigmas=[1.0, 0.75, 0.5, 0.25])
    torch.testing.assert_close(run_sampler(Flow(), Flow().get_levels(4)), run_scheduler(scheduler))


@pytest.mark.parametrize("process", [Ddpm(), Flow()])
@pytest.mark.parametrize("sampler", ["ddim", "ancestral", "dpm++"])
def test_exact_denoiser_gives_the_data_distribution(process, sampler):
    noise = make_noise_source((20000,), [0], CPU)
    result = sample(denoise_gaussian, noise(), process.get_levels(250), noise, sampler)
    assert (result.mean().item(), result.std().item()) == pytest.approx((MEAN, STD), abs=0.02)


def test_dpm_solver_is_nearer_the_closed_form_than_euler_in_few_steps():
    start = torch.tensor([1.5])
    euler, solver = (
        sample(denoise_gaussian, start, Flow().get_levels(8), None, name).item() for name in ("ddim", "dpm++")
    )
    exact = MEAN + STD * 1.5
    assert math.fabs(solver - exact) < math.fabs(euler - exact) / 2


def test_noise_depends_on_the_seed_and_not_on_the_batch():
    alone, batched = make_noise_source(SHAPE, [5], CPU), make_noise_source(SHAPE, [4, 5], CPU)
    for _ in range(2):
        batch = batched()
        assert torch.equal(alone()[0], batch[1])
        assert not torch.equal(*batch)
