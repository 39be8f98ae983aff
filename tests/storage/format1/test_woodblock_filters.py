import torch

from sfumato import Style
from sfumato.ops.color_transfer import compute_luma
from sfumato.storage.catalog import read_credits
from sfumato.storage.format1.style_features import get_style_features
from sfumato.storage.format1.woodblock_filters import OUTLINE_VALUE, draw_outlines, posterize_images


def make_noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def make_edge():
    image = torch.full((1, 3, 96, 96), 0.55)
    image[..., 48:] = -0.35
    return image


def test_print_score_is_positive_only_for_built_in_prints():
    scores = {
        name: get_style_features(Style.built_in(name)).get_patch_index(torch.device("cpu")).print_score
        for name in read_credits()
    }
    assert scores.pop("hokusai") > 0.9 and scores.pop("hiroshige") > 0.9
    assert not any(scores.values())


def test_posterization_removes_texture_and_preserves_edges():
    posterized = posterize_images(make_edge() + 0.03 * make_noise(1, 1, 96, 96))
    assert posterized[..., :24].std() < 0.01 and posterized[..., 72:].std() < 0.01
    assert (posterized[..., 47] - posterized[..., 48]).min() > 0.6


def test_outlines_cover_only_the_dark_side_of_an_edge():
    outlined = draw_outlines(make_edge(), compute_luma(make_edge()), torch.ones(1))
    assert outlined[..., 49].max() < OUTLINE_VALUE + 0.1
    assert torch.equal(outlined[..., :48], make_edge()[..., :48]) and torch.equal(
        outlined[..., 54:], make_edge()[..., 54:]
    )
