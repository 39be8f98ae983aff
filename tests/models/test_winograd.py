import copy

import pytest
import torch
from hypothesis import given, strategies
from torch import nn

from sfumato.models import winograd
from sfumato.models.winograd import Winograd


def build_layers(**options):
    """Return a frozen layer and a converted copy."""
    torch.manual_seed(0)
    direct = nn.Conv2d(64, 80, **{"kernel_size": 3, "padding": 1} | options).requires_grad_(False)
    Winograd.convert_layers(converted := copy.deepcopy(direct))
    return direct, converted


@pytest.mark.parametrize("shape", [(1, 16, 16), (5, 13, 22), (2, 67, 41), (1, 1, 300), (70, 2, 3)])
@pytest.mark.parametrize("bias", [True, False])
def test_results_and_gradients_match_direct_convolution(shape, bias, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_SIZE", 1)
    layers, x = build_layers(bias=bias), torch.randn(shape[0], 64, *shape[1:], requires_grad=True)
    expected, actual = (layer(x).relu_() if bias else layer(x) for layer in layers)
    assert not torch.equal(actual, expected)
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=0)
    gradients = (torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@given(strategies.integers(1, 3), strategies.integers(14, 70), strategies.integers(14, 70), strategies.booleans())
def test_any_size_and_layout_matches_direct_convolution(count, height, width, is_channels_last):
    (direct, converted), x = build_layers(), torch.randn(count, 64, height, width)
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "CHUNK_SIZE", 1)
        torch.testing.assert_close(converted(x), direct(x), atol=3e-5, rtol=0)


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"padding_mode": "reflect"}])
def test_other_convolutions_are_not_converted(options):
    (direct, converted), x = build_layers(**options), torch.randn(1, 64, 32, 32)
    assert torch.equal(converted(x), direct(x))


def test_a_layer_uses_updated_weights_and_stays_trainable():
    (direct, converted), x = build_layers(), torch.randn(1, 64, 16, 16)
    converted(x)
    direct.weight.neg_()
    converted.load_state_dict(direct.state_dict())
    torch.testing.assert_close(converted(x), direct(x), atol=3e-5, rtol=0)
    for layer in (direct, converted):
        layer.requires_grad_(True)(x).sum().backward()
    torch.testing.assert_close(converted.weight.grad, direct.weight.grad)
