import pytest
import torch

from sfumato.storage.format1.grain import measure_grain


def test_power_spectrum_of_white_noise_equals_its_variance():
    noise = 0.1 * torch.randn(1, 1, 512, 512, generator=torch.Generator().manual_seed(0)).expand(1, 3, -1, -1)
    assert measure_grain(noise)[0, 3:6, 3:6].mean().item() == pytest.approx(0.01, rel=0.1)
