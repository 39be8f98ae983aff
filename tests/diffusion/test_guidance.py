import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st

from sfumato.diffusion.guidance import (
    Branch,
    GuidanceTerm,
    apply_dynamic_threshold,
    compute_guidance_weights,
    predict_guided,
)


@given(st.floats(0, 8), st.floats(0, 8))
def test_weights_follow_the_papers_equations(content_scale, style_scale):
    both, style_only, content_only = 0.3, -1.1, 2.3
    by_content = content_scale * both - (content_scale - 1) * style_only
    by_style = style_scale * both - (style_scale - 1) * content_only
    values = {Branch.BOTH: both, Branch.STYLE_ONLY: style_only, Branch.CONTENT_ONLY: content_only}
    total = sum(
        weight * values[branch] for branch, weight in compute_guidance_weights(content_scale, style_scale).items()
    )
    assert total == pytest.approx(by_content + by_style - both, abs=1e-6)


def test_branch_without_weight_is_omitted():
    assert compute_guidance_weights(1, 1) == {Branch.BOTH: 1}
    assert compute_guidance_weights(1, 3) == {Branch.BOTH: 3, Branch.CONTENT_ONLY: -2}
    assert Branch.BOTH not in compute_guidance_weights(0.7, 0.3)


@pytest.mark.parametrize(("size", "expected_batch_sizes"), [(2, [4]), (256, [2, 2])])
def test_branches_share_a_pass_unless_large_and_a_weight_may_be_a_map(size, expected_batch_sizes):
    x, weight, batch_sizes = torch.rand(2, 1, size, size), torch.rand(size, size), []

    def network(x, time, factor):
        batch_sizes.append(len(x))
        return x * factor.view(-1, 1, 1, 1) + time.view(-1, 1, 1, 1)

    terms = [GuidanceTerm(weight, (torch.full((2,), 2.0),)), GuidanceTerm(-0.5, (torch.full((2,), 3.0),))]
    torch.testing.assert_close(predict_guided(network, x, 7, terms), weight * (2 * x + 7) - 0.5 * (3 * x + 7))
    assert batch_sizes == expected_batch_sizes


@given(st.floats(0.1, 5), st.floats(0.5, 1))
def test_dynamic_thresholding_matches_diffusers(scale, quantile):
    x0 = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * torch.tensor([scale, 0.2]).view(
        2, 1, 1, 1
    )
    oracle = DDPMScheduler(dynamic_thresholding_ratio=quantile, sample_max_value=1e9)
    torch.testing.assert_close(apply_dynamic_threshold(x0, quantile), oracle._threshold_sample(x0))


def test_transform_offset_changes_only_the_guidance_offset():
    x = torch.zeros(1, 1, 2, 2)
    terms = [GuidanceTerm(3.0, (x + 5,)), GuidanceTerm(-2.0, (x + 1,))]
    assert predict_guided(lambda x, time, level: level, x, 0, terms, lambda offset: offset / 4).unique().tolist() == [
        5 + 2 * 4 / 4
    ]
