import math

import pytest
import torch

from sfumato.training import losses

STYLE_LOSSES = {
    "moments": losses.compute_moment_distance,
    "sliced": lambda *maps: losses.compute_sliced_wasserstein_distance(*maps, torch.Generator().manual_seed(0)),
    "nearest": lambda *maps: losses.compute_nearest_neighbor_distance(*maps, torch.Generator().manual_seed(0)),
}


@pytest.fixture
def features():
    return torch.randn(2, 8, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", STYLE_LOSSES)
def test_a_style_loss_ignores_positions_and_grows_with_a_shift_of_the_distribution(name, features):
    distances = torch.stack([STYLE_LOSSES[name](features.mT + shift, features) for shift in (0, 0.5, 2)])
    assert (distances[0] < 0.011).all()
    assert (distances.diff(dim=0) > 0.05).all()


def test_the_sliced_distance_of_a_shifted_scalar_is_the_shift_over_the_deviation(features):
    values = features[:1, :1]
    assert STYLE_LOSSES["sliced"](values + 3, values).item() == pytest.approx(3 / values.std().item(), rel=0.01)


def test_the_content_loss_ignores_mean_and_gain_but_not_positions(features):
    assert losses.compute_content_distance(3 * features + 5, features).max() < 1e-6
    assert losses.compute_content_distance(features.mT, features).min() > 1


def test_the_feature_distance_is_the_squared_chord_between_directions():
    first, second = (100 * torch.tensor([math.cos(angle), math.sin(angle)]).view(1, 2, 1, 1) for angle in (0, 1))
    assert losses.compute_feature_distance(first, 7 * second).item() == pytest.approx(2 - 2 * math.cos(1), rel=1e-4)
