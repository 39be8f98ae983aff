import pytest
import torch

from sfumato.media.tensors import to_tensor
from sfumato.ops.content_condition import extract_content, normalize_latents


@pytest.mark.parametrize("detail", [0.2, 0.5, 0.8])
def test_detail_is_the_fraction_of_positions_that_keep_their_edges(detail):
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(1, 3, 256, 256, generator=generator) * torch.linspace(-2, 0, 256).exp()
    edge_mask = extract_content(image, torch.tensor([detail])).content[:, -2]
    assert (edge_mask > 0.5).float().mean().item() == pytest.approx(detail, abs=0.02)


def test_the_content_ignores_a_colour_cast(make_image):
    image, detail = to_tensor(make_image()), torch.tensor([0.5])
    cast = torch.tensor([0.3, -0.1, 0.2]).view(3, 1, 1)
    torch.testing.assert_close(extract_content(image + cast, detail), extract_content(image, detail), atol=1e-3, rtol=0)


def test_a_flat_image_has_no_content():
    assert extract_content(torch.full((1, 3, 32, 32), 0.3), torch.tensor([0.5])).content.abs().max() < 0.01
    assert not normalize_latents(torch.ones(1, 4, 8, 8)).any()
