"""Distances and linear classifiers on sets of feature vectors, each [count, length]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Classifier = Callable[[Tensor], Tensor]  # features to class indices


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to the sets (Heusel et al. 2017, eq. 6)."""
    first, second = first.double(), second.double()
    # With covariances AᵀA and BᵀB, the trace of their product's root is the sum of the singular values of ABᵀ.
    a, b = (torch.linalg.qr(x - x.mean(0), "r").R / (len(x) - 1) ** 0.5 for x in (first, second))
    covariance_term = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + covariance_term)


def compute_kernel_distance(first: Tensor, second: Tensor) -> float:
    """Return KID: the unbiased squared MMD under a cubic kernel (Binkowski et al. 2018), on the whole sets."""

    def compute_kernel(x: Tensor, y: Tensor) -> Tensor:
        return (x.double() @ y.double().T / x.shape[1] + 1) ** 3

    within_sets = sum(compute_kernel(x, x).fill_diagonal_(0).sum() / (len(x) * (len(x) - 1)) for x in (first, second))
    return float(within_sets - 2 * compute_kernel(first, second).mean())


def compute_moments(feature_maps: Sequence[Tensor]) -> list[Tensor]:
    """Return each channel's standard deviation and mean, for each of `feature_maps` [1, channels, height, width]."""
    return [moment for feature_map in feature_maps for moment in torch.std_mean(feature_map, (2, 3))]


def compute_moment_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """Return AdaIN's style loss (Huang and Belongie 2017; ArtFusion, table 1): the sum of the moments' MSEs."""
    return sum(float((x - y).square().mean()) for x, y in zip(first, second, strict=True))


def fit_painting_probe(paintings: Tensor, photos: Tensor) -> Classifier:
    """Fit ridge regression (penalty 100) to the square roots of the features. Paintings are class 1, photos class 0."""
    from sklearn.linear_model import RidgeClassifier

    features, labels = torch.cat([paintings, photos]).double().sqrt(), [1] * len(paintings) + [0] * len(photos)
    probe = RidgeClassifier(alpha=100).fit(features.numpy(), labels)
    return lambda x: torch.from_numpy(probe.predict(x.double().sqrt().numpy()))


def fit_logistic_regression(features: Tensor, labels: Tensor) -> Classifier:
    """Minimise the class-balanced mean cross-entropy plus 0.01 times the squared softmax weights."""
    from sklearn.linear_model import LogisticRegression

    scale = (features - features.mean(0)).std() + 1e-6
    penalty = 0.01 / 2 if len(labels.unique()) == 2 else 0.01  # a binary model stores the two weights' difference
    model = LogisticRegression(C=1 / (2 * penalty * len(labels)), class_weight="balanced", max_iter=1000)
    model.fit((features / scale).double().numpy(), labels.numpy())
    return lambda x: torch.from_numpy(model.predict((x / scale).double().numpy()))
