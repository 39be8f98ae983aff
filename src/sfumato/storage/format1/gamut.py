"""Gamut mapping towards the colours of a painting."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_CHROMA_STD = 0.04
LUT_SIZE = 16  # nodes per RGB axis
SAMPLE_GRID_SIZE = 24  # the painting is subsampled to this height and width
MIN_BANDWIDTH, BANDWIDTH_SLOPE = 0.05, 0.25  # the Gaussian kernel's sigma is linear in the nearest colour's distance


def compute_monochrome_score(covariance: Tensor) -> Tensor:
    """Return a score from 0 to 1, which is 1 if the RGB `covariance` has rank 1, as for ink on paper."""
    second_eigenvalue: Tensor = torch.linalg.eigvalsh(covariance.cpu())[..., 1]
    return (-second_eigenvalue / MIN_CHROMA_STD**2).exp()


class Gamut:
    """A 3D lookup table of one mean-shift step over the painting's colours."""

    def __init__(self, painting: Tensor) -> None:
        colors = F.interpolate(painting, (SAMPLE_GRID_SIZE, SAMPLE_GRID_SIZE), mode="nearest-exact")[0].flatten(1).T
        self.monochrome_score = float(compute_monochrome_score(colors.T.cov()))
        axis = torch.linspace(-1, 1, LUT_SIZE, device=painting.device)
        nodes = torch.cartesian_prod(axis, axis, axis).flip(1)
        distances = torch.addmm(colors.square().sum(1), nodes, colors.T, alpha=-2).add_(nodes.square().sum(1, True))
        min_distance = distances.amin(1, True)
        divisor = 2 * (MIN_BANDWIDTH + BANDWIDTH_SLOPE * min_distance.clamp(min=0).sqrt()).square()
        weights = distances.sub_(min_distance).div_(-divisor).clamp_(min=-30).exp_()  # avoids slow subnormals
        self.lut = (weights @ colors / weights.sum(1, True)).T.reshape(1, 3, LUT_SIZE, LUT_SIZE, LUT_SIZE)

    def compute_offsets(self, images: Tensor) -> Tensor:
        """Return the RGB offsets that map `images` [1, 3, height, width] into the gamut."""
        rows = images.permute(2, 0, 3, 1)[:, None]  # grid_sample parallelises only over the batch
        lut = self.lut.clone().expand(len(rows), -1, -1, -1, -1)  # autograd rejects inference tensors
        mapped = F.grid_sample(lut, rows, padding_mode="border", align_corners=True)
        return -images + mapped[:, :, 0].permute(2, 1, 0, 3)
