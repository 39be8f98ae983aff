import pytest
import timm
import torch

from sfumato import SfumatoError
from sfumato.encoders.kl import F16Config, HubConfig, KlAutoencoder, load_f16
from sfumato.encoders.vgg import get_style_length, load_vgg
from sfumato.media.reading import read_image
from sfumato.media.tensors import to_tensor
from sfumato.storage.autoencoders import open_autoencoder
from sfumato.storage.format1 import resnet


@pytest.mark.parametrize(("stages", "length"), [(5, 2944), (3, 896)])
def test_the_style_vector_matches_the_authors(parity, stages, length):
    tensors = parity("vgg_style_io")
    assert get_style_length(stages) == length
    torch.testing.assert_close(
        load_vgg(stages).compute_style_vector(tensors["image"]), tensors["style"][:, :length], atol=1e-4, rtol=0
    )


def test_kl_f16_matches_the_authors(parity, f16_checkpoint):
    tensors, autoencoder = parity("vae_tiny_io"), load_f16(f16_checkpoint)
    torch.testing.assert_close(autoencoder.encode(tensors["image"]), tensors["latent_scaled"], atol=1e-4, rtol=0)
    decoded = autoencoder.decode(tensors["latent_scaled"])
    torch.testing.assert_close(decoded, tensors["decoded_from_latent_scaled"], atol=1e-4, rtol=0)


def test_kl_f16_has_the_papers_size():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in KlAutoencoder(F16Config()).parameters()) == 69_610_963


def test_kl_f16_loads_from_a_lightning_file_but_not_with_a_key_missing(parity, tmp_path):
    weights = parity("vae_tiny_encoder_weights") | parity("vae_tiny_decoder_weights")
    weights = {name.removeprefix("first_stage_model."): tensor for name, tensor in weights.items()}
    torch.save({"state_dict": weights}, tmp_path / "model.ckpt")
    assert torch.equal(load_f16(tmp_path / "model.ckpt").vae.quant_conv.bias, weights.pop("quant_conv.bias"))
    torch.save({"state_dict": weights}, tmp_path / "model.ckpt")
    with pytest.raises(SfumatoError, match=r"quant_conv\.bias"):
        load_f16(tmp_path / "model.ckpt")


@torch.no_grad()
def test_the_bundled_autoencoder_shares_its_teachers_space(example):
    image, bundled = to_tensor(read_image(example).crop((130, 70, 258, 198))), open_autoencoder("autoencoder")
    latents = KlAutoencoder(HubConfig(bundled.config.teacher)).encode(image)
    assert (bundled.encode(image) - latents).square().mean() < 0.4 * latents.var()
    assert (bundled.decode(latents) - image).abs().mean() < 0.15


@torch.no_grad()
def test_resnet_matches_timms(make_image):
    oracle = timm.create_model(resnet.REPOSITORY.removeprefix("timm/"), pretrained=True, features_only=True).eval()
    pixels = to_tensor(make_image())
    torch.testing.assert_close(resnet.ResNet()(pixels), oracle(pixels), atol=1e-3, rtol=1e-3)
