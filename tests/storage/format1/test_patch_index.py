import pytest
import torch

from sfumato.ops.color_transfer import compute_luma
from sfumato.storage.format1.content import upsample
from sfumato.storage.format1.patch_index import Bands, PatchIndex, blend_bands


def make_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def synthesize_texture(painting, coarse):
    return PatchIndex(painting).synthesize_texture(coarse, make_noise(1, 1, *coarse.shape[2:]))


def test_bands_sum_to_the_luma():
    image = make_noise(2, 3, 16, 24)
    coarse, fine = Bands.from_images(image)
    torch.testing.assert_close(compute_luma(upsample(coarse, 4) + fine), compute_luma(image))


def test_texture_preserves_the_source_contrast():
    painting = 0.1 * make_noise(1, 1, 256, 256).expand(1, 3, -1, -1)
    texture = synthesize_texture(painting, torch.zeros(1, 3, 50, 70))
    assert texture.fine.shape == (1, 1, 200, 280)
    assert texture.fine.std().item() == pytest.approx(Bands.from_images(painting).fine.std().item(), rel=0.05)


def make_stripes(left_luma, right_luma):
    """Return vertical stripes on `left_luma` beside horizontal stripes on `right_luma`, plus low-pass noise."""
    stripes = 0.2 * (torch.arange(256) // 3 % 2 - 0.5).expand(3, 256, 256)
    return torch.cat([stripes + left_luma, stripes.mT + right_luma], 2)[None] + upsample(
        0.01 * make_noise(1, 1, 16, 32), 16
    )


def compute_verticality(texture):
    return texture.fine.diff(dim=3).std() / texture.fine.diff(dim=2).std()


def test_patches_are_matched_by_color(monkeypatch):
    monkeypatch.setattr("sfumato.storage.format1.patch_index.ORIENTATION_WEIGHT", 0)
    dark, light = (
        synthesize_texture(make_stripes(-0.6, 0.6), torch.full((1, 3, 24, 24), value)) for value in (-0.6, 0.6)
    )
    assert compute_verticality(dark) > 3 and compute_verticality(light) < 1 / 3


def test_patches_are_matched_by_edge_orientation():
    waves = 0.05 * torch.arange(48).sin().expand(1, 3, 48, 48)
    vertical, horizontal = (synthesize_texture(make_stripes(0, 0), x) for x in (waves, waves.mT))
    assert compute_verticality(vertical) > 3 and compute_verticality(horizontal) < 1 / 3


def test_repeated_nearest_patch_is_not_periodic():
    painting = 0.1 * make_noise(1, 3, 256, 256) - 0.8
    painting[..., 112:136, 112:136] += 1.6
    fine = synthesize_texture(painting, torch.full((1, 3, 60, 60), 0.8)).fine[0, 0]
    assert torch.corrcoef(torch.stack([fine[:, 24:].flatten(), fine[:, :-24].flatten()]))[0, 1] < 0.25


def test_single_pixel_source_gives_zero_texture():
    for band in synthesize_texture(torch.full((1, 3, 1, 1), 0.3), make_noise(1, 3, 5, 7)):
        assert band.abs().max() < 1e-5


@pytest.mark.parametrize("shift", [0, 7])
def test_blend_preserves_contrast_of_correlated_and_uncorrelated_textures(shift):
    first, weight_map = Bands.from_images(make_noise(1, 3, 96, 120)), torch.full((1, 1, 1, 1), 0.5)
    second = Bands(*(band.roll(shift, 3) for band in first))
    blended = blend_bands([(first, weight_map), (second, weight_map)], first.coarse)
    assert blended.fine.std().item() == pytest.approx(first.fine.std().item(), rel=0.03)
