import math

import numpy as np
import pytest
import torch
from PIL import Image

from sfumato.data.augmentation import adjust_color, crop_randomly, reduce_resolution, sample_color_jitter
from sfumato.media.tensors import to_images, to_tensor
from sfumato.rng import PerSampleGenerator


@pytest.mark.parametrize("scale", [0.75, 1.0, 1.5])
def test_a_crop_equals_pillows_bicubic_resampling_of_some_box(make_image, mean_absolute_error, scale):
    image, extent = make_image(size=(28, 28)), round(16 * scale)
    boxes = [(x, y, x + extent, y + extent) for x in range(29 - extent) for y in range(29 - extent)]
    expected = [np.asarray(image.resize((16, 16), Image.BICUBIC, box)) for box in boxes]
    expected += [pixels[:, ::-1] for pixels in expected]
    crops = to_images(crop_randomly(to_tensor(*[image] * 12), 16, PerSampleGenerator(range(12)), (scale, scale), 0))
    errors = np.array([[mean_absolute_error(crop, pixels) for pixels in expected] for crop in crops])
    assert errors.min(1).max() < (0.4 if scale != 1 else 1e-9)
    assert len(set(errors.argmin(1))) > 6
    assert set(errors.argmin(1) >= len(boxes)) == {False, True}


def test_a_sample_is_augmented_the_same_in_any_batch(make_image):
    def augment(seeds):
        rng, images = PerSampleGenerator(seeds), to_tensor(*(make_image(seed, (48, 48)) for seed in seeds))
        return adjust_color(crop_randomly(images, 32, rng), sample_color_jitter(rng, 1.0))

    torch.testing.assert_close(augment([1, 2, 3])[1:2], augment([2]))


def test_color_parameters_have_their_closed_forms(make_image):
    images = to_tensor(make_image()) / 4
    gray = images.mean(1, keepdim=True).expand_as(images)
    expected = {
        (0, 0, 0, 0): images,
        (2 * math.pi / 3, 0, 0, 0): images.roll(1, 1),
        (0, -1, 0, 0.1): gray + 0.1,
        (0, 1, 1, 0): 2 * images - images.mean(),
    }
    for parameters, result in expected.items():
        torch.testing.assert_close(adjust_color(images, torch.tensor([parameters]).float()), result)


def test_color_jitter_applies_with_its_probability():
    parameters = sample_color_jitter(PerSampleGenerator(range(1000)), 0.25)
    assert parameters.any(1).float().mean() == pytest.approx(0.25, abs=0.04)


def test_reducing_the_resolution_blurs_only_the_chosen_images(make_image):
    images = to_tensor(*[make_image(size=(32, 32))] * 2)
    sharp, flat = reduce_resolution(images, torch.tensor([1, 320]), 32)
    torch.testing.assert_close(sharp, images[0])
    assert flat.std((1, 2)).max() < 1e-5
