import pytest
import torch

from sfumato.models.imagen_unet import Unet
from sfumato.models.layers import apply_attention
from sfumato.training.recipes import load_recipe


def count_parameters(stage, *overrides, upscales=False):
    config = load_recipe(f"t2c-paper-{stage}", overrides).model
    with torch.device("meta"):
        return sum(x.numel() for x in Unet(config.denoiser, 768, config.text.tokens, upscales).parameters())


def build_network(recipe, *overrides):
    """Return a network whose last layer is not zero."""
    torch.manual_seed(0)
    config = load_recipe(recipe, overrides).model
    network = Unet(config.denoiser, 16, 6, "upscaler" in recipe).requires_grad_(False)
    network.out.weight.normal_(std=0.1)
    return network


@pytest.mark.parametrize(("width", "millions"), [(32, 8), (64, 28), (128, 106), (256, 410), (320, 635)])
def test_the_base_has_the_sizes_of_table_1(width, millions):
    assert count_parameters("base", f"model.denoiser.width={width}") == pytest.approx(millions * 1e6, rel=0.025)


@pytest.mark.parametrize(
    ("width", "millions", "conditioned_millions"),
    [(32, 16, 17.605), (64, 61, 67.661), (128, 241, 265.131), (192, 538, 592.411)],
)
def test_the_upscaler_has_the_sizes_of_table_2_without_the_low_resolution_input(width, millions, conditioned_millions):
    override = f"model.denoiser.width={width}"
    assert count_parameters("upscaler", override) == pytest.approx(millions * 1e6, rel=0.01)
    assert count_parameters("upscaler", override, upscales=True) == pytest.approx(conditioned_millions * 1e6, rel=0.001)


def test_smaller_multipliers_compress_too():
    assert count_parameters("base", "model.denoiser.multipliers=[1, 1, 2, 2]") < 0.6 * count_parameters("base")


def test_every_condition_of_the_papers_upscaler_affects_the_output_but_padding_does_not():
    network = build_network("t2c-paper-upscaler", "model.denoiser.width=8", "model.denoiser.blocks=[1, 1, 1, 1]")
    x, low_resolution, text, log_snr, squashed = (
        *torch.randn(2, 1, 3, 32, 32),
        torch.randn(1, 3, 16),
        torch.ones(1),
        torch.tensor([False]),
    )
    inputs = [x, log_snr, text, squashed, low_resolution, log_snr]
    baseline = network(*inputs)
    for index in (1, 2, 4, 5):
        assert not torch.allclose(network(*inputs[:index], -inputs[index], *inputs[index + 1 :]), baseline, atol=1e-4)
    torch.testing.assert_close(
        network(x, log_snr, torch.cat([text, 0 * text], 1), squashed, low_resolution, log_snr), baseline
    )


def test_a_local_upscaler_has_a_bounded_receptive_field():
    network, log_snr = build_network("cascade-upscaler"), torch.ones(1)
    x, conditions = torch.randn(1, 3, 8, 512), (torch.randn(1, 3, 16), torch.tensor([False]))
    whole, half = (network(image, log_snr, *conditions, image, log_snr) for image in (x, x[..., :256]))
    torch.testing.assert_close(whole[..., :64], half[..., :64], atol=1e-4, rtol=0)


def test_attention_with_one_shared_key_has_its_closed_form():
    queries, (keys, values) = torch.randn(1, 5, 8), torch.randn(2, 1, 3, 4)
    expected = torch.cat([(head @ keys[:, :2].mT / 2).softmax(2) @ values[:, :2] for head in queries.chunk(2, 2)], 2)
    torch.testing.assert_close(apply_attention(queries, keys, values, 2, torch.tensor([[True, True, False]])), expected)
