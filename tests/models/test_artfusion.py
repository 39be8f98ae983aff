import pytest
import torch

from sfumato import SfumatoError
from sfumato.device import Runtime
from sfumato.diffusion.processes import Ddpm
from sfumato.encoders.kl import F16Config, KlAutoencoder
from sfumato.models.artfusion_unet import ArtFusionConfig, ArtFusionNet, compute_attention
from sfumato.ops.content_condition import normalize_latents
from sfumato.pipelines.style_sampling import sample_style_latents
from sfumato.storage.artfusion_weights import get_release_key, load_release_weights
from sfumato.storage.style_model import SamplingConfig, StyleConfig, StyleModel, build_denoiser
from sfumato.training.recipes import load_recipe

TINY = ArtFusionConfig(widths=(32, 64), head_width=16, sinusoids=24, embedding=48)


@pytest.fixture(scope="module")
def network(parity):
    network = ArtFusionNet(TINY, 2944).requires_grad_(False)
    load_release_weights(network, parity("unet_tiny_weights"))
    return network


@pytest.fixture(scope="module")
def paper_network():
    with torch.device("meta"):
        return build_denoiser(load_recipe("artfusion-paper").model)


def test_the_paper_recipe_has_the_papers_size(paper_network):
    assert (
        sum(parameter.numel() for parameter in paper_network.parameters()) == 181_016_104 + 2944
    )  # with the null style


def test_the_paper_recipe_has_the_released_checkpoints_tensors(paper_network, parity):
    rows = (parity.directory.parent / "artfusion-checkpoint-keys.tsv").read_text().splitlines()[1:]
    shapes = dict(row.split("\t")[:2] for row in rows)
    for name, tensor in paper_network.state_dict().items():
        expected_shape = [int(side) for side in shapes[get_release_key(name)].strip("[]").split(",")]
        assert [side for side in expected_shape if side != 1] == list(tensor.squeeze().shape)


@pytest.mark.parametrize(
    ("name", "content", "has_style"),
    [("eps_full", 1, True), ("eps_null_content", 0, True), ("eps_null_style", 1, False)],
)
def test_predictions_match_the_authors(network, parity, name, content, has_style):
    tensors = parity("unet_tiny_io")
    actual = network(
        tensors["z_t"],
        tensors["t"],
        content * normalize_latents(tensors["content_latent"]),
        tensors["style"],
        torch.tensor([has_style] * 2),
    )
    torch.testing.assert_close(actual, tensors[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("eta", [0, 1])
def test_guided_sampling_matches_the_authors(network, parity, eta):
    tensors = parity("unet_tiny_io")
    noises = iter([tensors["ddim_start_noise"], *tensors["ddim_step_noise"]])
    model = StyleModel(StyleConfig(TINY, Ddpm()), KlAutoencoder(F16Config(32)), network)
    runtime, settings = Runtime(torch.device("cpu")), SamplingConfig(steps=5, eta=eta)
    content = normalize_latents(tensors["content_latent"])
    actual = sample_style_latents(model, runtime, content, [(tensors["style"], 1.0)], settings, lambda: next(noises))
    torch.testing.assert_close(actual, tensors[f"ddim_final_eta{eta}"], atol=5e-3, rtol=0)


def test_a_missing_key_is_an_error(parity):
    weights = parity("unet_tiny_weights")
    del weights["null_style_vector_ema.weight"]
    with pytest.raises(SfumatoError, match="null_style_vector_ema"):
        load_release_weights(ArtFusionNet(TINY, 2944), weights)


def test_a_new_denoiser_predicts_zero():
    network = build_denoiser(load_recipe("artfusion-small").model)
    content = torch.randn(1, 4, 4, 6)
    prediction = network(
        torch.randn(1, 4, 4, 6), torch.ones(1), content, network.style.null[None], torch.tensor([True])
    )
    assert torch.equal(prediction, torch.zeros(1, 4, 4, 6))


@pytest.mark.parametrize("positions", [30, 700, 1500])
def test_attention_in_bfloat16_matches_pytorchs_in_float32(positions):
    torch.manual_seed(0)
    parts = torch.randn(2, positions, 3, 48).bfloat16().transpose(1, 2).chunk(3, -1)
    expected = torch.nn.functional.scaled_dot_product_attention(*(part.float() for part in parts))
    assert (compute_attention(*parts) - expected).norm() < 0.01 * expected.norm()
