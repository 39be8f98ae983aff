import torch

from sfumato.storage.format1.gamut import Gamut

PAPER, INK = torch.tensor([0.8, 0.6, 0.3]), torch.tensor([-0.9, -0.7, -0.4])


def map_colors(painting, *colors):
    images = torch.stack(colors).T[None, :, None]
    return (images + Gamut(painting).compute_offsets(images))[0, :, 0].T


def test_two_color_gamut_maps_to_the_nearest_color():
    painting = torch.stack([PAPER, INK]).T[None, :, None].repeat_interleave(20, 3)
    actual = map_colors(painting, torch.ones(3), PAPER - 0.2, torch.tensor([-1.0, -1, 0.2]), torch.full((3,), -3.0))
    torch.testing.assert_close(actual, torch.stack([PAPER, PAPER, INK, INK]), atol=0.01, rtol=0)


def test_grayscale_gamut_preserves_luma_and_removes_chroma():
    painting = torch.linspace(-1, 1, 96).expand(1, 3, 8, -1)
    grays = torch.linspace(-0.7, 0.7, 11)[:, None].expand(-1, 3)
    torch.testing.assert_close(map_colors(painting, *(grays + torch.tensor([0.3, 0, -0.3]))), grays, atol=0.02, rtol=0)


def test_monochrome_score_is_high_for_two_colors_and_low_for_three():
    two_colors, three_colors = (
        Gamut(torch.stack(colors).T[None, :, None]) for colors in ([PAPER, INK], [PAPER, INK, PAPER.flip(0)])
    )
    assert two_colors.monochrome_score > 0.99 and three_colors.monochrome_score < 0.01
