"""A style model of the recipes `style` and `finisher` of 0.1.0 to 0.6.0, or one whose defaults enable their filters."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from sfumato.device import Runtime
from sfumato.encoders.autoencoders import Autoencoder
from sfumato.encoders.vgg import get_style_length
from sfumato.media.tensors import from_uint8, to_uint8
from sfumato.models.artfusion_unet import ArtFusionNet
from sfumato.progress import ProgressCallback
from sfumato.storage.autoencoders import load_autoencoder
from sfumato.storage.format1.bristle_filter import enlarge_with_bristles
from sfumato.storage.format1.config import Request, StoredConfig
from sfumato.storage.format1.finisher import Finisher
from sfumato.storage.format1.local_denoiser import LocalConfig, LocalDenoiser
from sfumato.storage.format1.perceptual_loss import PerceptualLoss
from sfumato.storage.format1.rendering import Renderer
from sfumato.storage.format1.style_features import get_style_features
from sfumato.storage.model_directory import ModelSource, load_network, read_config
from sfumato.storage.style_file import Style


class Format1StyleModel:
    """Has the public attributes of `StyleModel`, and implements its own sampling, decoding and upscaling."""

    enlarge = staticmethod(enlarge_with_bristles)

    def __init__(self, source: ModelSource) -> None:
        stored = read_config(source, "style", StoredConfig)
        self.config, self.autoencoder = stored.style, load_autoencoder(source, stored.autoencoder)
        denoiser, finisher, style_length = (
            stored.style.denoiser,
            stored.finisher,
            get_style_length(stored.style.vgg_stages),
        )
        self.denoiser: LocalDenoiser | ArtFusionNet
        self.finisher: Finisher | None = None
        if isinstance(denoiser, LocalConfig):
            self.denoiser = load_network(source, "denoiser", lambda: LocalDenoiser(denoiser, style_length))
            if finisher:
                self.finisher = load_network(source, "finisher", lambda: Finisher(finisher, denoiser, style_length))
        else:
            self.denoiser = load_network(source, "denoiser", lambda: ArtFusionNet(denoiser, style_length))
        self.has_one_step, self.downscale_factor = bool(finisher), finisher.downscale_factor if finisher else 1
        self.size_multiple = self.downscale_factor * self.autoencoder.factor * self.denoiser.multiple
        self.is_local = isinstance(denoiser, LocalConfig) and self.autoencoder.receptive_field_radius is not None

    def get_networks(self, steps: int) -> list[nn.Module]:
        return [self.autoencoder, self.denoiser, *([self.finisher] if self.finisher else [])]

    def paint(
        self,
        photos: Tensor,
        styles: Sequence[Style],
        weight_maps: Tensor,
        settings: dict[str, Any],
        decoder: Autoencoder,
        runtime: Runtime,
        progress: ProgressCallback,
        noise_offset: Sequence[float],
    ) -> Tensor:
        """Return the stylised `photos`. Each of `styles` must hold this model's VGG vector."""
        values = msgspec.structs.asdict(self.config.defaults) | settings
        if not values["content_scale"] and values["steps"]:  # a sample from the style alone
            values |= {"start": 1.0, "edges": 0.0}
        request = Request(**{name: values[name] for name in Request.__struct_fields__})
        with torch.inference_mode(False):  # optimize_pixels backpropagates through these networks
            perceptual_loss = (
                PerceptualLoss(runtime) if request.quality == "best" and self.finisher and request.steps else None
            )
        renderer = Renderer(self, decoder, runtime, request, perceptual_loss, progress, noise_offset)
        features = [get_style_features(style) for style in styles]
        return from_uint8(renderer(to_uint8(photos).permute(0, 2, 3, 1), features, weight_maps))
