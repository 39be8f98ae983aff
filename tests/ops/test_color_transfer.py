import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from sfumato.media.tensors import to_tensor
from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import compute_palette, transfer_palettes


def test_a_palette_is_the_mean_and_covariance(make_image):
    image = to_tensor(make_image())
    colors, actual = image[0, :, ::2, ::2].flatten(1).numpy(), compute_palette(image)
    np.testing.assert_allclose(actual.mean[0], colors.mean(1), atol=1e-5)
    np.testing.assert_allclose(actual.covariance[0], np.cov(colors, bias=True), atol=1e-5)


def test_a_transfer_reaches_the_palette(make_image):
    expected = compute_palette(to_tensor(make_image(1)))
    actual = compute_palette(transfer_palettes(to_tensor(make_image(0)), [expected], torch.ones(1, 1, 1, 64, 96)))
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=0)


def test_the_blur_matches_scipy(make_image):
    image = to_tensor(make_image())
    expected = gaussian_filter(image.numpy(), 1.5, mode="nearest", radius=4, axes=(2, 3))
    np.testing.assert_allclose(gaussian_blur(image, 1.5), expected, atol=1e-5)
