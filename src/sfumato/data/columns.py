"""The columns that a dataset can have."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sfumato.data.cache import Column, compute_fingerprint
from sfumato.device import Runtime
from sfumato.encoders import vgg
from sfumato.encoders.autoencoders import Autoencoder, hash_encoder_weights
from sfumato.media.tensors import from_uint8

PIXEL_COLUMN = Column("pixels", compute_fingerprint("bytes"), lambda pixels: pixels)


def build_latent_column(autoencoder: Autoencoder, runtime: Runtime) -> Column:
    encode = wrap_encoder(runtime, runtime.move_module(autoencoder).encode)
    return Column("latent", compute_fingerprint(hash_encoder_weights(autoencoder)), encode)


def build_style_column(stages: int, runtime: Runtime) -> Column:
    """ArtFusion's style vector. VGG is loaded on first use, so a complete cache does not need it."""
    load_network = functools.cache(lambda: runtime.move_module(vgg.load_vgg(stages)))
    compute = wrap_encoder(runtime, lambda images: load_network().compute_style_vector(images))
    return Column("style", compute_fingerprint(vgg.REPOSITORY, stages), compute)


def wrap_encoder(runtime: Runtime, encode: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Adapt a function of images in [-1, 1] on the device to bytes [batch, height, width, 3] on the CPU."""

    def compute(pixels: Tensor) -> Tensor:
        with torch.no_grad(), runtime.autocast():
            return encode(from_uint8(pixels.to(runtime.device))).float()

    return compute
