import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st

from sfumato import SfumatoError
from sfumato.diffusion.processes import AUGMENTATION_PROCESS, Continuous, Ddpm, Flow, NoiseLevel, compute_alpha_bars
from sfumato.rng import PerSampleGenerator


@pytest.mark.parametrize(
    ("schedule", "diffusers_schedule"),
    [("linear", "linear"), ("scaled_linear", "scaled_linear"), ("cosine", "squaredcos_cap_v2")],
)
def test_schedules_match_diffusers(schedule, diffusers_schedule):
    oracle = DDPMScheduler(beta_start=0.0015, beta_end=0.0195, beta_schedule=diffusers_schedule)
    torch.testing.assert_close(compute_alpha_bars(Ddpm(schedule)).float(), oracle.alphas_cumprod, rtol=1e-4, atol=1e-9)


def test_default_schedule_and_grid_are_artfusions():
    assert compute_alpha_bars(Ddpm())[[0, 1, 501, 901, 999]].tolist() == pytest.approx(
        [0.9985, 0.9969944, 0.1140048, 0.00085784, 0.00014230], rel=1e-4
    )
    assert [level.time for level in Ddpm().get_levels(5)] == [801, 601, 401, 201, 1, 0]


def test_every_step_count_gives_that_many_descending_levels():
    for steps in (1, 3, 9, 27, 30, 37, 105, 333, 501, 999, 1000):
        times = [level.time for level in Ddpm().get_levels(steps)]
        assert len(times) == steps + 1
        assert times == sorted(set(times), reverse=True)
    with pytest.raises(SfumatoError, match="at most 1000"):
        Ddpm().get_levels(1001)


@given(st.sampled_from([Ddpm(), Flow()]), st.integers(0, 1000))
def test_training_target_recovers_x0(process, seed):
    generator = torch.Generator().manual_seed(seed)
    x0 = torch.randn(1, 2, 3, 3, generator=generator)
    x, time, target = process.add_noise(x0, PerSampleGenerator([seed + 1]))
    time = time.item()
    level = (
        process.get_level(int(time)) if isinstance(process, Ddpm) else NoiseLevel(time, 1 - time / 1000, time / 1000)
    )
    torch.testing.assert_close(process.predict_x0(x, target, level), x0, atol=1e-3, rtol=0)


def test_continuous_schedules_are_imagens():
    assert [AUGMENTATION_PROCESS.get_level(t).sigma for t in (0.1, 0.2, 0.3)] == pytest.approx(
        [0.309, 0.574, 0.770], abs=1e-3
    )
    oracle = DDPMScheduler(beta_schedule="squaredcos_cap_v2").alphas_cumprod
    for index in (9, 299, 899):
        assert Continuous().get_level((index + 1) / 1000).alpha ** 2 == pytest.approx(oracle[index].item(), abs=3e-4)


@given(st.sampled_from(["noise", "velocity"]), st.floats(-2, 4), st.floats(0, 0.95))
def test_continuous_target_recovers_x0(predicts, shift, t):
    process, generator = Continuous("cosine", predicts, shift), torch.Generator().manual_seed(0)
    x0 = torch.randn(1, 2, 3, 3, generator=generator)
    x, log_snr, target = process.add_noise_at(x0, torch.tensor([t]), PerSampleGenerator([1]))
    assert log_snr.item() == pytest.approx(Continuous().get_level(t).time + shift, abs=1e-4)
    torch.testing.assert_close(process.predict_x0(x, target, process.get_level(t)), x0, atol=1e-3, rtol=0)
