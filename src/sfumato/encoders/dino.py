"""The frozen DINOv2 encoder, for training and evaluation."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.hub import load_transformers_model

REPOSITORY = "facebook/dinov2-small"
WIDTH = 384
PATCH_SIZE = 14


class Dino(nn.Module):
    def __init__(self) -> None:
        from transformers import Dinov2Model

        super().__init__()
        self.network: Any = load_transformers_model(Dinov2Model, REPOSITORY, "DINOv2")

    def forward(self, images: Tensor, grid_size: int) -> Tensor:
        """Return [batch, 1 + grid_size², WIDTH] for `images` in [-1, 1]: the class token, then the patch tokens."""
        resized = F.interpolate(images, grid_size * PATCH_SIZE, mode="bicubic", antialias=True)
        tokens: Tensor = self.network(_normalize_images(resized)).last_hidden_state
        return tokens.float()

    def extract_feature_maps(self, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """Return the patch tokens after each of `layers` as [batch, WIDTH, height / 14, width / 14]."""
        states = self.network(_normalize_images(images), output_hidden_states=True).hidden_states
        return [states[layer][:, 1:].mT.unflatten(2, (images.shape[2] // PATCH_SIZE, -1)) for layer in layers]


def _normalize_images(images: Tensor) -> Tensor:
    mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    normalized: Tensor = (images / 2 + 0.5 - mean) / std
    return normalized
