import json

import lpips
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from scipy.linalg import sqrtm
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import poly_mmd

from sfumato import SfumatoError, extras
from sfumato.device import Runtime
from sfumato.encoders import vgg
from sfumato.evaluation import feature_extractors
from sfumato.evaluation.feature_extractors import Inception, Lpips, disable_tf32
from sfumato.evaluation.metrics import (
    compute_frechet_distance,
    compute_kernel_distance,
    compute_moment_distance,
    compute_moments,
    fit_painting_probe,
)
from sfumato.evaluation.style import build_directory_system
from sfumato.hub import download_file
from sfumato.media.tensors import to_tensor, to_uint8


@pytest.fixture
def feature_sets():
    first, second = torch.randn(2, 200, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return first, second @ torch.ones(6, 6, dtype=torch.float64).triu() + 0.5


def test_frechet_matches_scipy(feature_sets):
    first_covariance, second_covariance = (x.T.cov().numpy() for x in feature_sets)
    expected = (feature_sets[0].mean(0) - feature_sets[1].mean(0)).square().sum() + (
        first_covariance + second_covariance - 2 * sqrtm(first_covariance @ second_covariance)
    ).trace()
    assert compute_frechet_distance(*feature_sets) == pytest.approx(expected.item())


def test_frechet_with_fewer_samples_than_features_has_its_closed_form():
    features = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))
    features -= features.mean(0)
    assert compute_frechet_distance(features, 3 * features + 1) == pytest.approx(
        40 + 4 * features.var(0).sum().item(), rel=1e-5
    )


def test_kid_matches_torchmetrics(feature_sets):
    assert compute_kernel_distance(*feature_sets) == pytest.approx(poly_mmd(*feature_sets).item())


@pytest.mark.filterwarnings("ignore")
def test_lpips_matches_its_authors_package(make_image, monkeypatch):
    weights = load_file(download_file(vgg.REPOSITORY, "model.safetensors"))
    backbone = torch.nn.Module()
    backbone.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    backbone.load_state_dict({name: weights[name] for name in backbone.state_dict()})
    monkeypatch.setattr(torchvision.models, "vgg16", lambda **_: backbone)
    images, actual = [make_image(seed, (256, 256)) for seed in (0, 1)], Lpips(Runtime.from_device("cpu"))
    expected = lpips.LPIPS(net="vgg", verbose=False)(*map(to_tensor, images)).item()
    assert actual.compute_distance(*map(actual.extract_features, images)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("low_resolution_features")
def test_a_model_and_a_directory_are_scored(cli, make_image_directory, make_image, tmp_path):
    inputs = [
        "--contents",
        make_image_directory("photo", 2),
        "--styles",
        make_image_directory("art", 1, 10),
        "--reference",
        make_image_directory("real", 2, 10),
        "--probe-photos",
        tmp_path / "photo",
    ]

    def run_evaluation(name, *options):
        assert cli("evaluate", "style", *inputs, "-o", name, *options).status == 0
        assert Image.open(tmp_path / name / "sheet.jpg").size == (3 * 196 - 4, 2 * 196 - 4)
        return {key: x["value"] for key, x in json.loads((tmp_path / name / "scores.json").read_text()).items()}

    for name, seeds in (("photos", (0, 1)), ("copies", (10, 10))):
        (tmp_path / name).mkdir()
        for index, seed in enumerate(seeds):
            make_image(seed).save(tmp_path / name / f"photo{index}_stylized_art0.png")
    untouched, copied, actual = (
        run_evaluation("a", "--outputs", "photos"),
        run_evaluation("b", "--outputs", "copies"),
        run_evaluation("c", "--steps", 0),
    )
    assert untouched["content"] == 0 < min(copied["content"], actual["content"])
    assert copied["style"] == pytest.approx(0, abs=1e-3)
    assert untouched["style"] > 1
    assert (untouched["painted fraction"], copied["painted fraction"]) == (0, 1)
    assert copied["mean/variance"] == 0 < untouched["mean/variance"]


def test_the_mean_variance_loss_has_its_closed_form():
    layers = [torch.tensor([[[[-1.0, 0.0, 1.0]]] * channels]) for channels in (2, 5)]
    assert compute_moment_distance(
        compute_moments(layers), compute_moments([3 * x + 1 for x in layers])
    ) == pytest.approx(2 * (4 + 1))


def test_with_the_standard_weights_fid_is_torchmetrics(tmp_path, make_image, monkeypatch):
    """The weights are random: the real ones are not on the hub."""
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, path := tmp_path / "fid.pth")
        network = FeatureExtractorInceptionV3("inception", ["2048"], path)
    with pytest.raises(SfumatoError, match="does not hold"):
        Inception(Runtime.from_device("cpu"), path)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), path)
    actual, oracle = (
        Inception(Runtime.from_device("cpu"), path),
        FrechetInceptionDistance(feature_extractor_weights_path=str(path)),
    )
    feature_sets = [[make_image(seed, (64, 64)) for seed in seeds] for seeds in ((0, 1), (2, 3))]
    for images, real in zip(feature_sets, (True, False), strict=True):
        oracle.update(to_uint8(to_tensor(*images)), real)
    features = (actual.extract_pooled_features(images, 64) for images in feature_sets)
    assert compute_frechet_distance(*features) == pytest.approx(oracle.compute().item(), rel=1e-3)


def test_a_missing_output_is_named(make_image_directory):
    with pytest.raises(SfumatoError, match="photo0_art0"):
        build_directory_system(
            make_image_directory("outputs", 1), make_image_directory("photo", 1), make_image_directory("art", 1)
        )


def test_the_painting_probe_is_ridge_regression_on_square_roots():
    paintings, photos, outputs = 30 * torch.rand(3, 200, 8, generator=torch.Generator().manual_seed(0)).double()
    paintings[:, 0] += 3
    x, y = torch.cat([paintings, photos]).sqrt(), torch.tensor([1.0, -1.0]).double().repeat_interleave(200)
    centered = x - x.mean(0)
    weights = torch.linalg.solve(centered.T @ centered + 100 * torch.eye(8), centered.T @ y)
    expected = (outputs.sqrt() - x.mean(0)) @ weights > 0
    assert 0.1 < expected.double().mean() < 0.9
    assert fit_painting_probe(paintings, photos)(outputs).tolist() == expected.tolist()


@pytest.mark.usefixtures("low_resolution_features")
def test_pooled_features_do_not_depend_on_the_batch(make_image, monkeypatch):
    monkeypatch.setattr(feature_extractors, "BATCH_SIZE", 2)
    inception, images = Inception(Runtime.from_device("cpu")), [make_image(seed) for seed in range(3)]
    expected = torch.cat([inception.extract_pooled_features([image]) for image in images])
    torch.testing.assert_close(inception.extract_pooled_features(iter(images)), expected, atol=1e-3, rtol=1e-3)


def test_tf32_is_disabled_and_restored():
    backends = torch.backends.cudnn, torch.backends.cuda.matmul
    with disable_tf32():  # restores this process's settings
        for backend in backends:
            backend.allow_tf32 = True
        with disable_tf32():
            assert not any(backend.allow_tf32 for backend in backends)
        assert all(backend.allow_tf32 for backend in backends)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(extras.EXTRA_MODULES, "evaluate", ("uninstalled_module",))
    with pytest.raises(SfumatoError, match=r"sfumato\[evaluate\]"):
        Inception(Runtime.from_device("cpu"))
