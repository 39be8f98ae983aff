import pytest
import torch

from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import compute_luma
from sfumato.ops.tiling import apply_tiled
from sfumato.storage.format1 import contrast
from sfumato.storage.format1.content import downsample

FULL_WEIGHT = torch.ones(1, 1, 1, 1)


def make_noise(seed, height=256, width=256, channels=3):
    noise = torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(seed))
    return noise.expand(1, 3, -1, -1)


def match_contrast(images, *layers, strength=1.0):
    target = [(contrast.measure_contrast(painting), weight_map) for painting, weight_map in layers]
    gains = contrast.compute_gains(contrast.compute_log_contrasts(images), target, torch.tensor(strength))
    return contrast.apply_gains(images, *gains)


@pytest.mark.parametrize("factor", [0.5, 1, 2])
def test_matching_a_scaled_copy_scales_the_image(factor):
    image = 0.3 * make_noise(0, channels=1)
    torch.testing.assert_close(
        match_contrast(image, (factor * image, FULL_WEIGHT)), factor * image, atol=0.04, rtol=0.02
    )


def test_strength_interpolates_the_log_contrast():
    image = 0.2 * make_noise(0, channels=1)
    assert match_contrast(image, (2.25 * image, FULL_WEIGHT), strength=0.5).std().item() == pytest.approx(0.3, rel=0.02)


def test_uniform_target_equalizes_contrast_and_preserves_mean_color():
    color, uniform = torch.tensor([0.3, -0.2, 0.1]).view(1, 3, 1, 1), 0.1 * make_noise(1)
    result = match_contrast(
        color + make_noise(0) * torch.tensor([0.05, 0.2]).repeat_interleave(128), (uniform, FULL_WEIGHT)
    )
    left_std, right_std = (compute_luma(half).std().item() for half in result.chunk(2, 3))
    assert right_std / left_std < 1.5
    torch.testing.assert_close(result.mean((2, 3), True), color, atol=0.005, rtol=0)


def test_layer_applies_only_within_its_weight_map():
    left_mask = torch.tensor([1.0, 0]).repeat_interleave(16).expand(1, 1, 32, 32)
    result = match_contrast(0.2 * make_noise(0, channels=1), (0.1 * make_noise(1, channels=1), left_mask))
    assert [half.std().item() for half in (result[..., :112], result[..., 144:])] == pytest.approx([0.1, 0.2], rel=0.05)


@pytest.mark.parametrize(("factor", "height"), [(2, 2), (2, 10), (4, 12)])
def test_downsample_equals_average_pooling_without_padding(factor, height):
    image = make_noise(0, height, 16)
    expected = torch.nn.functional.avg_pool2d(image, factor + 2, factor, 1, count_include_pad=False)
    torch.testing.assert_close(downsample(image, factor), expected)


def test_constant_image_is_unchanged():
    flat = torch.full((1, 3, 32, 48), 0.4)
    torch.testing.assert_close(match_contrast(flat, (make_noise(0), FULL_WEIGHT)), flat)


def test_tiled_equals_untiled():
    image, tiling = (
        gaussian_blur(make_noise(0, 64, 1024), 2),
        (contrast.SIZE_MULTIPLE, contrast.RECEPTIVE_FIELD_RADIUS, 200),
    )
    log_contrasts = contrast.compute_log_contrasts(image)
    torch.testing.assert_close(apply_tiled(contrast.compute_log_contrasts, [image], *tiling), log_contrasts)
    (actual,) = apply_tiled(lambda *parts: [contrast.apply_gains(*parts)], [image, *log_contrasts], *tiling)
    torch.testing.assert_close(actual, contrast.apply_gains(image, *log_contrasts))
