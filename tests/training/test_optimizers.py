import pytest
import torch
from torch import nn

from sfumato.training.adversarial import PixelDiscriminator
from sfumato.training.config import TrainConfig
from sfumato.training.optimizers import Muon, build_optimizers, compute_lr_scale, update_ema


@pytest.mark.parametrize("adjustment", ["original", "match_rms_adamw"])
@pytest.mark.parametrize("shape", [(8, 60), (60, 8)])
def test_muon_matches_pytorch_within_bfloat16_precision(shape, adjustment):
    torch.manual_seed(0)
    actual, expected = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    reference = torch.optim.Muon([expected], 0.1, weight_decay=0.1, adjust_lr_fn=adjustment)
    optimizers = Muon([actual], 0.1, 0.1, adjustment), reference
    for _ in range(3):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_each_parameter_has_exactly_one_optimizer():
    layers = {
        "hidden": nn.Linear(32, 32, bias=False),
        "time_mlp": nn.Linear(32, 32),
        "discriminator": PixelDiscriminator(),
    }
    config = TrainConfig(1, 1, 1.0, muon_lr=1.0, muon_lr_adjustment="match_rms_adamw")
    actual = [x.param_groups[0]["params"] for x in build_optimizers(nn.ModuleDict(layers), config)]
    expected = [layers[name].parameters() for name in ("time_mlp", "hidden", "discriminator")]
    assert [list(map(id, group)) for group in actual] == [list(map(id, group)) for group in expected]


def test_the_ema_warms_up_as_in_artfusion():
    ema, network = nn.PReLU(init=0.0), nn.PReLU(init=1.0)
    update_ema(ema, network, 0.9, 1)
    assert ema.weight.item() == pytest.approx(9 / 11)
    update_ema(ema, network, 0.9, 1000)
    assert ema.weight.item() == pytest.approx(0.9 * 9 / 11 + 0.1)


def test_the_learning_rate_warms_up_and_decays():
    config = TrainConfig(100, 1, 1.0, warmup_steps=9, lr_decay_fraction=0.5)
    assert [compute_lr_scale(config, step, step / 100) for step in (0, 20, 75)] == pytest.approx([0.1, 1, 0.5])
