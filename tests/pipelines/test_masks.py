import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sfumato import Layer, SfumatoError
from sfumato.pipelines.masks import as_layers, compute_weight_maps


def get_weights(weights, mask_levels):
    masks = [None if level is None else Image.new("L", (1, 1), level) for level in mask_levels]
    return compute_weight_maps(weights, masks, (3, 2))[:, 0, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("weights", "mask_levels", "expected"),
    [
        ([3, 1], [None, None], [0.75, 0.25]),
        ([9, 1], [None, 255], [0, 1]),
        ([1, 9], [None, 0], [1, 0]),
        ([3, 1, 1], [None, None, 51], [0.6, 0.2, 0.2]),
        ([1, 3, 1], [None, 255, 255], [0, 0.75, 0.25]),
    ],
)
def test_masked_layers_lie_over_unmasked_ones(weights, mask_levels, expected):
    assert get_weights(weights, mask_levels) == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.tuples(st.floats(1e-30, 1e30), st.none() | st.integers(0, 255)), min_size=1, max_size=5))
def test_weights_sum_to_one(layers):
    assert sum(get_weights(*zip(*layers, strict=True))) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("crop", [(0, 0, 2, 1), (0.5, 0, 0.5, 1), (0, 0, 1), "left", (0, 0, float("nan"), 1)])
def test_a_bad_crop_is_refused(crop):
    with pytest.raises(SfumatoError, match="crop must be"):
        Layer("monet", crop=crop)


def test_an_absurd_number_of_styles_is_refused():
    with pytest.raises(SfumatoError, match="at most 32 styles, got 500"):
        as_layers(["monet"] * 500)
