"""A logistic regression that detects woodblock prints from their VGG style vector."""

import functools
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from sfumato.encoders.vgg import get_style_length

WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")
VGG_RESOLUTION, VGG_STAGES = 256, 3
MIN_LOGIT, MAX_LOGIT = -0.5, 2.0  # mapped linearly to scores of 0 and 1


def compute_print_score(vector: Tensor | None) -> float:
    """Return a score from 0 to 1. It is 0 if `vector` is None or covers fewer than `VGG_STAGES` stages."""
    length = get_style_length(VGG_STAGES)
    if vector is None or len(vector) < length:
        return 0.0
    logit = vector[:length].float().cpu().mul(_load_weights()["weight"]).sum() + _load_weights()["bias"]
    return float(((logit - MIN_LOGIT) / (MAX_LOGIT - MIN_LOGIT)).clamp(0, 1))


@functools.cache
def _load_weights() -> dict[str, Tensor]:
    return load_file(WEIGHTS_PATH)
