import math

import torch

from sfumato import Style
from sfumato.storage.catalog import read_credits
from sfumato.storage.format1.hatching import ANGLES, PERIOD, compute_hatching
from sfumato.storage.format1.patch_index import PatchIndex
from sfumato.storage.format1.style_features import get_style_features


def make_hatching(value, size=2 * PERIOD):
    luma = torch.full((1, 1, size, size), value)
    return compute_hatching(luma, torch.tensor(0.9), torch.zeros_like(luma))[0, 0]


def test_hatching_has_zero_mean_and_grows_with_darkness():
    assert not make_hatching(0.9).any() and not make_hatching(1.0).any()
    assert 0.02 < make_hatching(0.7).std() < make_hatching(0.4).std()
    assert make_hatching(0.4).mean().abs() < 0.01


def test_hatching_is_correlated_along_its_angle():
    field, angle = make_hatching(0.4), math.radians(ANGLES[0])
    dy, dx = round(5 * math.sin(angle)), round(5 * math.cos(angle))
    parallel, perpendicular = (
        (field * field.roll(shift, (0, 1))).mean() / field.var() for shift in ((-dy, dx), (2, 2))
    )
    assert parallel > 0.6 and perpendicular < 0


def test_drawing_score_requires_a_light_monochrome_image():
    scores = {
        name: get_style_features(Style.built_in(name)).get_patch_index(torch.device("cpu")).drawing_score
        for name in read_credits()
    }
    assert scores.pop("ink") > 0.9 and not any(scores.values())
    gray = 0.1 * torch.randn(1, 1, 64, 64, generator=torch.Generator().manual_seed(0)).repeat(1, 3, 1, 1)
    assert PatchIndex(gray + 0.6).drawing_score > 0.99 and not PatchIndex(gray - 0.6).drawing_score
