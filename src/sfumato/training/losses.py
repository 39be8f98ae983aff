"""Perceptual and style losses. Each takes feature maps [batch, channels, height, width] and returns [batch]."""

import torch
import torch.nn.functional as F
from torch import Tensor

VGG_STAGE_COUNT = 4  # relu1_2 to relu4_3
MAX_POSITION_COUNT = 1600  # of a feature map, in the losses that sample positions


def compute_feature_distance(features: Tensor, target: Tensor) -> Tensor:
    """The mean squared distance between unit feature vectors, as in LPIPS without its weights."""
    first, second = (
        x.float() * torch.rsqrt(x.float().square().sum(1, keepdim=True) + 1e-2) for x in (features, target)
    )
    return (first - second).square().sum(1).mean((1, 2))


def compute_content_distance(features: Tensor, target: Tensor) -> Tensor:
    """The mean squared distance between instance-normalised features, which ignores their style statistics."""

    def standardize_features(x: Tensor) -> Tensor:
        x = x.float() - x.float().mean((2, 3), keepdim=True)
        variance = x.square().mean((2, 3), keepdim=True)
        return x * torch.rsqrt(variance + 0.3 * variance.mean(1, keepdim=True) + 1e-4)

    return (standardize_features(features) - standardize_features(target)).square().mean((1, 2, 3))


def compute_moment_distance(features: Tensor, target: Tensor) -> Tensor:
    """The distance between channel means and covariances, relative to the deviations of `target`."""
    means = [x.float().mean((2, 3), keepdim=True) for x in (features, target)]
    centered = [(x - mean.to(x.dtype)).flatten(2) for x, mean in zip((features, target), means, strict=True)]
    covariance, target_covariance = ((x @ x.mT).float() / x.shape[2] for x in centered)
    variance = target_covariance.diagonal(dim1=1, dim2=2)
    deviation = (variance + 0.1 * variance.mean(1, keepdim=True) + 0.03 * variance.mean() + 1e-3).sqrt()
    scale = deviation[:, :, None] * deviation[:, None]
    error = ((covariance - target_covariance) / scale).square().sum((1, 2))
    error = error / ((target_covariance / scale).square().sum((1, 2)) + 1)
    return torch.log1p((error + 1e-4).sqrt()) + ((means[0] - means[1]).flatten(1) / deviation).abs().mean(1)


def compute_sliced_wasserstein_distance(features: Tensor, target: Tensor, generator: torch.Generator) -> Tensor:
    """The mean 1-Wasserstein distance along random directions, relative to the spread of `target`."""
    channels = features.shape[1]
    directions = F.normalize(torch.randn(min(max(channels, 16), 128), channels, generator=generator)).to(features)
    first, second = ((directions @ x).float().sort(2).values for x in _sample_positions(features, target, generator))
    spread = second.std(2).mean(1)
    distance: Tensor = (first - second).abs().mean((1, 2)) / (0.7 * spread + 0.3 * spread.mean() + 1e-3)
    return distance


def compute_nearest_neighbor_distance(features: Tensor, target: Tensor, generator: torch.Generator) -> Tensor:
    """The mean cosine distance from each feature vector to its nearest in the other map, in both directions."""
    first, second = (x.float() for x in _sample_positions(features, target, generator))
    center = second.mean(2, keepdim=True)
    similarity = (F.normalize(first - center).mT @ F.normalize(second - center)).float()
    distance: Tensor = 1 - (similarity.amax(2).mean(1) + similarity.amax(1).mean(1)) / 2
    return distance


def _sample_positions(features: Tensor, target: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Return both maps, which have the same size, at the same random positions: [batch, channels, positions]."""
    positions = torch.randperm(features[0, 0].numel(), generator=generator)[:MAX_POSITION_COUNT].to(features.device)
    return [x.flatten(2)[:, :, positions] for x in (features, target)]
