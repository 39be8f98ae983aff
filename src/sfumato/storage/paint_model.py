"""A text-to-image model: one latent stage, or the stages of a pixel cascade, each with its defaults."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt, UnitFloat
from sfumato.device import Runtime
from sfumato.diffusion.guidance import GuidanceTerm
from sfumato.diffusion.processes import Continuous, Flow
from sfumato.diffusion.samplers import Sampler
from sfumato.encoders.autoencoders import Autoencoder, AutoencoderConfig
from sfumato.encoders.t5 import TextConfig, get_text_width
from sfumato.errors import SfumatoError
from sfumato.models.imagen_unet import Unet, UnetConfig
from sfumato.models.paint_denoiser import PaintDenoiser, PaintDenoiserConfig
from sfumato.rng import PerSampleGenerator
from sfumato.storage.autoencoders import get_stored_networks, load_autoencoder
from sfumato.storage.model_directory import ModelSource, load_network, read_config, read_settings, write_model

MAX_LOG_ASPECT = 0.8  # the framing condition is trained on aspect ratios up to 2.2

Scale = Annotated[float, msgspec.Meta(ge=0, le=20)]


class Sampling(Config, frozen=True):
    steps: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1000
    sampler: Sampler = "ancestral"
    eta: UnitFloat = 0.0
    guidance: Scale = 3.0  # 1 disables classifier-free guidance
    guided_fraction: UnitFloat = 1.0  # of the steps, from the first; the others are unguided (Kynkäänniemi et al. 2024)


class LatentSampling(Sampling, frozen=True):
    autoguidance: UnitFloat = 0.0  # the fraction of guidance that points away from the network without its middle stage
    low_frequency_weight: UnitFloat = 1.0  # scales the low frequencies of the guidance offset
    zoom: Annotated[float, msgspec.Meta(ge=0.4, le=1)] = 1.0  # the fraction of the painting's side that is shown


class PixelSampling(Sampling, frozen=True):
    threshold: UnitFloat = 0.95  # the quantile of dynamic thresholding; 0 only clips


class UpscalerSampling(PixelSampling, frozen=True):
    augmentation: UnitFloat = 0.2  # the time, on the linear schedule, to which the low-resolution image is noised


class LatentConfig(Config, tag="transformer", tag_field="kind", frozen=True):
    text: TextConfig
    denoiser: PaintDenoiserConfig
    process: Flow
    defaults: LatentSampling


class BaseConfig(Config, tag="base", tag_field="kind", frozen=True):
    text: TextConfig
    denoiser: UnetConfig
    process: Continuous
    defaults: PixelSampling
    side: PositiveInt = 64


class UpscalerConfig(Config, tag="upscaler", tag_field="kind", frozen=True):
    text: TextConfig
    denoiser: UnetConfig
    process: Continuous
    defaults: UpscalerSampling
    side: PositiveInt = 256
    factor: PositiveInt = 4
    residual: Scale = 0.0  # above 0, the network denoises the difference from bicubic upsampling, times this gain

    def compute_origin_and_gain(self, low_resolution: Tensor) -> tuple[Tensor | float, float]:
        """The network denoises (image - origin) * gain."""
        if not self.residual:
            return 0.0, 1.0
        return F.interpolate(low_resolution, scale_factor=self.factor, mode="bicubic"), self.residual


class _StoredConfig(Config, frozen=True):
    first: LatentConfig | BaseConfig | None
    upscaler: UpscalerConfig | None
    autoencoder: AutoencoderConfig | None
    lexicon: msgspec.UnsetType | None = msgspec.UNSET  # null in a cascade of format 1


@dataclass(frozen=True)
class StageInputs:
    """The conditions of the images that are sampled together."""

    text: Tensor  # T5 features [images, tokens, width]
    seeds: Sequence[int]
    runtime: Runtime
    negative_text: Tensor | None = None  # in the shape of `text`
    aspect: float = 1.0  # width / height
    token_ids: Sequence[Sequence[int]] = ()
    on_step: Callable[[], object] = lambda: None

    def fill_batch(self, value: bool | Sequence[float]) -> Tensor:
        """Return `value` once for each image."""
        return torch.tensor([value] * len(self.seeds), device=self.runtime.device)

    def get_text_pair(self) -> tuple[Tensor, Tensor]:
        """Return the text that guidance points toward, and the text that it points away from."""
        negative = torch.zeros_like(self.text) if self.negative_text is None else self.negative_text
        return self.text.to(self.runtime.device), negative.to(self.runtime.device)

    def derive_rng(self, key: int) -> PerSampleGenerator:
        return PerSampleGenerator.from_indices(key, self.seeds)


@dataclass(frozen=True)
class LatentStage:
    config: LatentConfig
    network: PaintDenoiser
    autoencoder: Autoencoder
    max_aspect: ClassVar[float] = math.exp(MAX_LOG_ASPECT)

    @property
    def resolution(self) -> int:
        return self.config.denoiser.latent_size * self.autoencoder.factor

    def predict_velocity(self, x: Tensor, time: Tensor, *conditions: Tensor) -> Tensor:
        """`time` is that of `Flow`, from 0 to 1000."""
        velocity: Tensor = self.network(x, time / 1000, *conditions)[0]
        return velocity

    def build_guidance_terms(self, inputs: StageInputs) -> list[GuidanceTerm]:
        settings, (text, negative) = self.config.defaults, inputs.get_text_pair()
        framing = inputs.fill_batch([math.log(inputs.aspect), math.log(settings.zoom), 0.0])
        weak_fraction = settings.autoguidance if inputs.negative_text is None else 0.0
        return [
            GuidanceTerm(settings.guidance, (text, framing, inputs.fill_batch(True))),
            GuidanceTerm((1 - settings.guidance) * (1 - weak_fraction), (negative, framing, inputs.fill_batch(True))),
            GuidanceTerm((1 - settings.guidance) * weak_fraction, (negative, framing, inputs.fill_batch(False))),
        ]

    def get_networks(self) -> dict[str, nn.Module]:
        return get_stored_networks(self.network, self.autoencoder)

    def build_stored_config(self) -> Config:
        return _StoredConfig(self.config, None, self.autoencoder.config)


@dataclass(frozen=True)
class BaseStage:
    config: BaseConfig
    network: Unet


@dataclass(frozen=True)
class UpscalerStage:
    config: UpscalerConfig
    network: Unet


def build_paint_denoiser(config: LatentConfig) -> PaintDenoiser:
    return PaintDenoiser(config.denoiser, get_text_width(config.text), config.text.tokens)


def build_unet(config: BaseConfig | UpscalerConfig) -> Unet:
    return Unet(config.denoiser, get_text_width(config.text), config.text.tokens, isinstance(config, UpscalerConfig))


def is_hybrid_model(source: ModelSource) -> bool:
    """Whether `source` was trained with the recipe `paint` of format 1."""
    match read_settings(source):
        case {"task": "paint", "model": {"first": {"kind": "latent"}}}:
            return True
    return False


def read_default_sampling(source: ModelSource) -> Sampling:
    """Return the defaults of a model's first stage, without loading any network."""
    if is_hybrid_model(source):
        from sfumato.storage.format1.paint_model import read_hybrid_config

        return read_hybrid_config(source).first.defaults
    stored = read_config(source, "paint", _StoredConfig)
    return next(stage.defaults for stage in (stored.first, stored.upscaler) if stage)


@dataclass(frozen=True)
class PaintModel:
    """Training one stage of a cascade yields a model with only that stage."""

    first: LatentStage | BaseStage | None = None
    upscaler: UpscalerStage | None = None

    def __post_init__(self) -> None:
        if self.first and self.upscaler:
            expected = self.upscaler.config.side // self.upscaler.config.factor
            if not (isinstance(self.first, BaseStage) and self.first.config.side == expected):
                raise SfumatoError(f"this upscaler requires a cascade base of {expected} px as the first stage")

    @classmethod
    def load(cls, source: ModelSource) -> "PaintModel":
        if is_hybrid_model(source):
            from sfumato.storage.format1.paint_model import load_hybrid_stage

            return cls(load_hybrid_stage(source))
        stored = read_config(source, "paint", _StoredConfig)
        first, upscaler = stored.first, stored.upscaler
        if isinstance(first, LatentConfig):
            if stored.autoencoder is None:
                raise SfumatoError(f"the config.json of {source} has a latent stage but no autoencoder")
            denoiser = load_network(source, "denoiser", lambda: build_paint_denoiser(first))
            return cls(LatentStage(first, denoiser, load_autoencoder(source, stored.autoencoder)))
        return cls(
            BaseStage(first, load_network(source, "base", lambda: build_unet(first))) if first else None,
            UpscalerStage(upscaler, load_network(source, "upscaler", lambda: build_unet(upscaler)))
            if upscaler
            else None,
        )

    def save(self, directory: ModelSource, card: str) -> None:
        """Write a model directory at `directory`, with `card` as its README."""
        if isinstance(self.first, LatentStage):
            stored = self.first.build_stored_config()
        else:
            first, upscaler = self.first, self.upscaler
            stored = _StoredConfig(first.config if first else None, upscaler.config if upscaler else None, None)
        write_model(Path(directory), "paint", stored, self.get_networks(), card)

    @property
    def stages(self) -> list[LatentStage | BaseStage | UpscalerStage]:
        return [stage for stage in (self.first, self.upscaler) if stage]

    @property
    def is_cascade(self) -> bool:
        return isinstance(self.first, BaseStage)

    @property
    def resolution(self) -> int:
        """The side of the square that the last stage samples."""
        last = self.stages[-1]
        return last.resolution if isinstance(last, LatentStage) else last.config.side

    def with_settings(self, get_changes: Callable[[Sampling], dict[str, Any]]) -> "PaintModel":
        """Return the same networks with other defaults. `get_changes` receives each stage's defaults."""

        def update_stage(stage: Any) -> Any:
            defaults = msgspec.structs.replace(stage.config.defaults, **get_changes(stage.config.defaults))
            return replace(stage, config=msgspec.structs.replace(stage.config, defaults=defaults))

        return PaintModel(*(update_stage(stage) if stage else None for stage in (self.first, self.upscaler)))

    def get_networks(self) -> dict[str, nn.Module]:
        """Return the networks that a model directory stores, by file name."""
        if isinstance(self.first, LatentStage):
            return self.first.get_networks()
        return {name: stage.network for name, stage in (("base", self.first), ("upscaler", self.upscaler)) if stage}
