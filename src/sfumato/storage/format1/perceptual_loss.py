"""Perceptual content and style losses. They use none of the networks of the evaluation metrics."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.device import Runtime
from sfumato.encoders.vgg import load_vgg
from sfumato.storage.format1.resnet import ResNet

WIDTHS = (3, 64, 128, 256, 64, 64, 128)  # the channels of the style layers: RGB, 3 of VGG, 3 of ResNet
TYPICAL_VARIANCES = (1.0, 180.0, 1200.0, 4500.0, 80.0, 300.0, 330.0)  # of each layer, summed over two images
LAYER_WEIGHTS = (1.0, 1.0, 1.3, 1.2, 1.0, 4.0, 1.6)
NORMALIZATION_EXPONENT = 0.8  # of the painting's variance in the divisor, which upweights low-contrast styles


class Features(NamedTuple):
    content: list[Tensor]  # L2-normalised at each position, from fine to coarse
    style: list[Tensor]


class PerceptualLoss:
    """VGG-16 runs at half resolution. ResNet-18, which is cheaper, runs at full resolution for fine texture.

    Each loss is [batch], and is weighted by `controls` from `encode_controls`.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.vgg, self.resnet = runtime, runtime.move_module(load_vgg(4)), runtime.move_module(ResNet(3))

    def extract_features(self, images: Tensor, content: bool = True, style: bool = True) -> Features:
        with self.runtime.autocast():
            taps = self.vgg(downscaled := halve_resolution(images), 4 if content else 3)
            layers = [downscaled, *taps[:3], *self.resnet(2 * images)] if style else []
        return Features([tap * (tap.square().sum(1, keepdim=True) + 1e-4).rsqrt() for tap in taps if content], layers)

    def compute_moments(self, paintings: Tensor) -> Tensor:
        """Return each layer's mean and covariance square root, concatenated into one row per painting."""
        rows = []
        for layer in self.extract_features(paintings, content=False).style:
            mean, covariance = _fit_gaussian(layer, len(layer))
            eigenvalues, eigenvectors = torch.linalg.eigh(covariance.cpu().double())
            root = eigenvectors * eigenvalues.clamp(min=0).sqrt()[:, None] @ eigenvectors.mT
            rows += [mean, root.flatten(1).to(mean)]
        return torch.cat(rows, 1)

    def compute_content_loss(self, actual: Features, expected: Features, controls: Tensor) -> Tensor:
        style_scale, content_scale, detail = controls.exp2().unbind(1)
        layers = zip((detail, detail, content_scale, content_scale), actual.content, expected.content, strict=True)
        distances = [weight * (x - y).square().sum(1).float().mean((1, 2)) for weight, x, y in layers]
        return torch.stack(distances).mean(0) * (content_scale / style_scale).pow(0.3)

    def compute_style_loss(
        self, actual: Features, moments: Tensor, controls: Tensor, weight_map: Tensor | None = None
    ) -> Tensor:
        """`weight_map` weights the positions. Consecutive images may share one row of `moments`."""
        target = moments.split([length for width in WIDTHS for length in (width, width**2)], 1)
        layers = zip(actual.style, target[::2], target[1::2], strict=True)
        gaussians = ((*_fit_gaussian(x, len(mean), weight_map), mean, root) for x, mean, root in layers)
        distances = torch.stack([_compute_frechet_distance(*pair) for pair in gaussians], 1)
        typical = distances.new_tensor(TYPICAL_VARIANCES)
        variances = torch.stack([root.square().sum(1) for root in target[1::2]], 1)
        scales = typical * (0.4 + 1.2 * variances / typical).pow(NORMALIZATION_EXPONENT)
        total = (distances * distances.new_tensor(LAYER_WEIGHTS) / scales).sum(1)
        return total / sum(LAYER_WEIGHTS) * controls[:, 0].exp2()


def halve_resolution(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 2)


def _fit_gaussian(features: Tensor, group_count: int, weight_map: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return each group's mean and covariance. Border positions are excluded, and large maps are subsampled."""
    stride = 2 if min(features.shape[2:]) > 64 else 1

    def flatten_positions(x: Tensor) -> Tensor:
        return x[:, :, 1:-1:stride, 1:-1:stride].permute(0, 2, 3, 1).flatten(1, 2).float()

    rows = flatten_positions(features).reshape(group_count, -1, features.shape[1])
    weights = torch.ones_like(rows[:1, :, :1])
    if weight_map is not None:
        weights = flatten_positions(F.interpolate(weight_map, features.shape[2:]))
    weights = (weights + 1e-8) / (weights + 1e-8).sum(1, keepdim=True)
    with torch.autocast(rows.device.type, enabled=False):
        mean = (rows * weights).sum(1)
        centered = (rows - mean.detach()[:, None]) * weights.sqrt()  # the gradient through this mean would be zero
        return mean, centered.mT @ centered


def _compute_frechet_distance(mean: Tensor, covariance: Tensor, target_mean: Tensor, root: Tensor) -> Tensor:
    """Return the squared Fréchet distance between Gaussians. `root` is the target covariance's square root."""
    root = root.view_as(covariance)
    variances = covariance.diagonal(dim1=1, dim2=2).sum(1) + root.square().sum((1, 2))
    scale = variances.detach() + 1e-3
    product = (root @ covariance @ root / scale.view(-1, 1, 1) ** 2).cpu()
    eigenvalues = torch.linalg.eigvalsh(product.double()).to(root)  # float32 fails to converge on flat images
    trace_sqrt = eigenvalues.clamp(min=1e-9).sqrt().sum(1)
    distance: Tensor = (mean - target_mean).square().sum(1) + variances - 2 * scale * trace_sqrt
    return distance
