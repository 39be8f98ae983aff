"""Quality `best`: gradient descent on the output pixels, with the finisher's training losses."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.media.tensors import to_tensor
from sfumato.progress import ProgressCallback
from sfumato.storage.format1.config import Request
from sfumato.storage.format1.finisher_pass import encode_request
from sfumato.storage.format1.perceptual_loss import PerceptualLoss
from sfumato.storage.format1.style_features import StyleFeatures

ITERATION_COUNT = 40
CONTENT_WEIGHT = 0.015  # the style loss has weight 1
LEARNING_RATES = {1: 0.012, 2: 0.012, 4: 0.015, 8: 0.012, 16: 0.01, 32: 0.01}  # by each residual's downsampling factor
JITTER_SIZE = 4  # in pixels; shifted crops prevent grid artifacts from the networks' strides


@torch.inference_mode(False)
@torch.enable_grad()
def optimize_pixels(
    loss: PerceptualLoss,
    map_gamut: Callable[[Tensor], Tensor],
    image: Tensor,
    photo: Tensor,
    styles: Sequence[StyleFeatures],
    weight_maps: Tensor,
    request: Request,
    progress: ProgressCallback,
) -> Tensor:
    """Return the optimised `image` [1, 3, height, width]. `map_gamut` is applied before the loss and to the result."""
    move_tensor, controls = loss.runtime.move_tensor, encode_request(request, image.device)
    targets = [
        (loss.compute_moments(move_tensor(to_tensor(style.texture_image))), weight_map.clone())
        for style, weight_map in zip(styles, weight_maps, strict=True)
        if style.texture_image
    ]
    if not targets:  # the content loss alone would undo the style
        progress(1)
        return image
    crops = (move_tensor(_crop_with_jitter(photo, phase).clone()) for phase in range(JITTER_SIZE))
    photo_features = [loss.extract_features(crop, style=False) for crop in crops]

    def compute_loss(image: Tensor, phase: int) -> Tensor:
        actual = loss.extract_features(move_tensor(map_gamut(image)))
        total = CONTENT_WEIGHT * loss.compute_content_loss(actual, photo_features[phase], controls)
        for moments, weight_map in targets:
            total = total + weight_map.mean() * loss.compute_style_loss(actual, moments, controls, weight_map)
        return total

    return map_gamut(_minimize_loss(image.float().clone(), compute_loss, progress))


def _minimize_loss(image: Tensor, compute_loss: Callable[[Tensor, int], Tensor], progress: ProgressCallback) -> Tensor:
    """Optimise a pyramid of residuals, the 2 finest in luma only. `compute_loss` takes a crop and its jitter phase."""
    sizes = {factor: [-(-length // factor) for length in image.shape[2:]] for factor in LEARNING_RATES}
    residuals = [image.new_zeros(1, 3 if factor > 2 else 1, *size) for factor, size in sizes.items()]
    optimizer = torch.optim.Adam([{"params": x.requires_grad_()} for x in residuals], betas=(0.8, 0.99), eps=1e-12)

    def compose_image() -> Tensor:
        total = residuals[-1]
        for residual in residuals[-2::-1]:
            total = residual + F.interpolate(total, residual.shape[2:], mode="bilinear")
        return image + total

    for index in range(ITERATION_COUNT):
        optimizer.zero_grad()
        phase = index % JITTER_SIZE
        torch.autograd.backward(compute_loss(_crop_with_jitter(compose_image(), phase).clamp(-1, 1), phase))
        for group, rate in zip(optimizer.param_groups, LEARNING_RATES.values(), strict=True):
            group["lr"] = rate * min(1, 2 * (1 - index / ITERATION_COUNT))
        optimizer.step()
        progress(1 / ITERATION_COUNT)
    return compose_image().detach()


def _crop_with_jitter(image: Tensor, phase: int) -> Tensor:
    top, left = phase, 3 * phase % JITTER_SIZE
    return image[..., top : top - JITTER_SIZE, left : left - JITTER_SIZE]
