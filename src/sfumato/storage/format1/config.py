"""The configuration of a style model of format 1."""

from typing import Annotated, Literal

import msgspec

from sfumato.config import Config, UnitFloat
from sfumato.diffusion.processes import Process
from sfumato.encoders.autoencoders import AutoencoderConfig
from sfumato.models.artfusion_unet import ArtFusionConfig
from sfumato.storage.format1.finisher import FinisherConfig
from sfumato.storage.format1.local_denoiser import LocalConfig
from sfumato.storage.style_model import Resolution, SamplingConfig


class Settings(SamplingConfig, frozen=True):
    start: Annotated[float, msgspec.Meta(ge=0.05, le=1)] = 1.0  # initial noise level; below 1 is SDEdit
    palette: UnitFloat = 0.0  # the strength of colour transfer from the style
    edges: UnitFloat = 0.0  # the weight of the photo's high-frequency edges in the output
    grain: UnitFloat = 0.0  # the weight of noise with the style's power spectrum


class Request(Settings, frozen=True):
    seed: int = 0
    quality: Literal["fast", "best"] = "fast"
    keep_color: bool = False

    @property
    def gamut_strength(self) -> float:
        return 0 if self.keep_color else self.palette


class StyleConfig(Config, frozen=True):
    denoiser: ArtFusionConfig | LocalConfig
    process: Process
    vgg_stages: Annotated[int, msgspec.Meta(ge=1, le=5)] = msgspec.field(default=5, name="style_stages")
    style_resolution: Resolution = msgspec.field(default=256, name="style_side")
    resolution_range: tuple[Resolution, Resolution] = msgspec.field(default=(256, 512), name="sides")
    defaults: Settings = Settings()


class StoredConfig(Config, frozen=True):
    style: StyleConfig
    autoencoder: AutoencoderConfig
    finisher: FinisherConfig | None = None
