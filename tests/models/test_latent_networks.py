import math

import pytest
import torch
import torch.nn.functional as F

from sfumato.models.autoencoder import DecoderConfig, DistilledAutoencoder, DistilledAutoencoderConfig
from sfumato.models.blocks import rms_norm
from sfumato.models.one_step_stylizer import OneStepConfig, OneStepStylizer
from sfumato.models.style_denoiser import StyleDenoiser, StyleDenoiserConfig
from sfumato.models.super_resolution import SuperResolution, SuperResolutionConfig
from sfumato.models.tiny_autoencoder import TinyAutoencoder, TinyConfig
from sfumato.ops.content_condition import BAND_CHANNELS, CONTENT_CHANNELS, ContentCondition

HALF = torch.tensor([0.5])


def randomize_weights(network):
    torch.manual_seed(0)
    for parameter in network.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return network


def measure_radius(function, channel_count, height, width):
    """Return the largest horizontal distance between an output and an input that it depends on, in input positions.

    Each image of the batch has NaN in one column, and NaN reaches exactly the outputs that depend on it.
    """
    columns = torch.arange(8) + width // 2  # every alignment to the strides
    x = torch.randn(len(columns), channel_count, height, width)
    x[torch.arange(len(columns)), :, :, columns] = torch.nan
    is_nan = function(x).isnan().any(1).any(1)
    assert is_nan.any(1).all()
    assert not is_nan[:, [0, -1]].any()
    size = width / is_nan.shape[1]  # of an output position
    first = (torch.arange(is_nan.shape[1]) * size).floor()  # the input positions that each output covers
    last = first + max(size, 1) - 1
    return torch.maximum(first - columns[:, None], columns[:, None] - last)[is_nan].max().item()


@pytest.mark.parametrize(
    "build",
    [
        lambda: DistilledAutoencoder(DistilledAutoencoderConfig("", (4, 4, 4), decoder=DecoderConfig((4, 4, 4)))),
        lambda: DistilledAutoencoder(
            DistilledAutoencoderConfig("", (4,) * 3, (2, 3), DecoderConfig((4,) * 3, (0,) * 3))
        ),
        lambda: TinyAutoencoder(TinyConfig("", encoder_widths=(4, 4), decoder_widths=(4, 4, 4))),
    ],
)
def test_autoencoder_radius_bounds_the_encoder_and_the_decoder(build):
    network = randomize_weights(build())
    assert 0 < measure_radius(network.encode, 3, 8, 320) <= network.receptive_field_radius
    assert 0 < measure_radius(network.decode, 4, 1, 64) <= math.ceil(network.receptive_field_radius / 8)


@pytest.mark.parametrize("depths", [((1, 2), 2, (2, 2)), ((1, 1), 1, (1, 1))])
def test_style_denoiser_radius_bounds_the_latents_and_the_content(depths):
    network = randomize_weights(StyleDenoiser(StyleDenoiserConfig((8, 64, 8), *depths, 8)))

    def denoise(x):
        return network(x[:, :4], HALF, x[:, 4:], HALF, network.null_style)[0]

    radius = measure_radius(denoise, 4 + CONTENT_CHANNELS, 4, 128)
    assert 0.7 * network.receptive_field_radius <= radius <= network.receptive_field_radius


def test_one_step_radii_bound_predict_and_decode():
    config = OneStepConfig(DecoderConfig((8, 8, 8), (2, 2, 1)))
    network = randomize_weights(OneStepStylizer(StyleDenoiserConfig((8, 64, 8), embedding_dim=8), config))

    def predict(x):
        noise, *condition = x.split([4, CONTENT_CHANNELS, BAND_CHANNELS], 1)
        return network.predict(noise, ContentCondition(*condition), HALF, HALF, HALF, network.denoiser.null_style)

    def decode(x):
        return network.decode(*x.split([12, BAND_CHANNELS], 1))

    channel_count = 4 + CONTENT_CHANNELS + BAND_CHANNELS
    assert measure_radius(predict, channel_count, 4, 128) <= network.denoiser.receptive_field_radius
    assert 8 * measure_radius(decode, 12 + BAND_CHANNELS, 1, 64) <= config.decoder.receptive_field_radius


@pytest.mark.parametrize("depth", [1, 3])
def test_super_resolution_radius_bounds_the_image_and_the_noise(depth):
    network = randomize_weights(SuperResolution(SuperResolutionConfig((4, 4), depth)))
    radius = measure_radius(lambda x: network(x[:, :3], x[:, 3:]), 4, 2, 48)
    assert 0.7 * network.receptive_field_radius <= radius <= network.receptive_field_radius


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("scale", [1e-3, 300])
def test_rms_norm_matches_torch(dtype, tolerance, dim, scale):
    x = (scale * torch.randn(2, 24, 3, 16, generator=torch.Generator().manual_seed(0))).to(dtype)
    expected = F.rms_norm(x.float().transpose(dim, 3), [x.shape[dim]], eps=1e-6).transpose(dim, 3)
    torch.testing.assert_close(rms_norm(x, dim), expected.to(dtype), rtol=tolerance, atol=0)
