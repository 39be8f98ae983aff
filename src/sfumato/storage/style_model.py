"""A style model: its denoisers, its latent space and its default settings."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from torch import nn

from sfumato.config import Config, UnitFloat, parse_config
from sfumato.diffusion.processes import Process
from sfumato.diffusion.samplers import Sampler
from sfumato.encoders.autoencoders import Autoencoder, AutoencoderConfig
from sfumato.encoders.vgg import get_style_length
from sfumato.errors import SfumatoError
from sfumato.models.artfusion_unet import ArtFusionConfig, ArtFusionNet
from sfumato.models.one_step_stylizer import OneStepConfig, OneStepStylizer
from sfumato.models.style_denoiser import StyleDenoiser, StyleDenoiserConfig
from sfumato.models.super_resolution import SuperResolution, SuperResolutionConfig
from sfumato.storage.autoencoders import get_stored_networks, load_autoencoder
from sfumato.storage.migrations import migrate_style_model, needs_format1_code
from sfumato.storage.model_directory import BUNDLED, ModelSource, load_network, read_config, write_model

if TYPE_CHECKING:
    from sfumato.storage.format1.style_model import Format1StyleModel

Denoiser = StyleDenoiser | ArtFusionNet
GuidanceScale = Annotated[float, msgspec.Meta(ge=0, le=20)]
Resolution = Annotated[int, msgspec.Meta(ge=32, le=2048)]  # stands for the area of a square with this side


class SamplingConfig(Config, frozen=True):
    """Sampling settings. A model states its own defaults; these are the paper's."""

    steps: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 10  # 0 skips the denoiser and transfers only colour
    sampler: Sampler = "ddim"
    eta: UnitFloat = 0.0
    content_scale: GuidanceScale = 0.6
    style_scale: GuidanceScale = 3.0
    detail: UnitFloat | None = None  # None for a model without that input


class StyleConfig(Config, frozen=True):
    denoiser: StyleDenoiserConfig | ArtFusionConfig
    process: Process
    vgg_stages: Annotated[int, msgspec.Meta(ge=1, le=5)] = 5  # for an ArtFusion denoiser
    style_resolution: Resolution = 256  # at which a painting is encoded
    resolution_range: tuple[Resolution, Resolution] = (256, 512)  # of the canvas, at brush 1
    low_frequency_weight: UnitFloat = 1.0  # scales the low frequencies of style guidance, for a StyleDenoiser
    defaults: SamplingConfig = SamplingConfig()


class _StoredConfig(Config, frozen=True, omit_defaults=True):
    style: StyleConfig
    autoencoder: AutoencoderConfig
    one_step: OneStepConfig | None = None
    super_resolution: SuperResolutionConfig | None = None


def build_denoiser(config: StyleConfig) -> Denoiser:
    if isinstance(config.denoiser, StyleDenoiserConfig):
        return StyleDenoiser(config.denoiser)
    return ArtFusionNet(config.denoiser, get_style_length(config.vgg_stages))


class StyleModel:
    """The networks of one style model.

    Args:
        denoiser: the multi-step denoiser, or a function that loads it on first use.
        one_step: distilled from `denoiser`. It paints when `steps` is 1.
        super_resolution: enlarges the canvas. Without one, the bundled network does.
    """

    def __init__(
        self,
        config: StyleConfig,
        autoencoder: Autoencoder,
        denoiser: Denoiser | Callable[[], Denoiser],
        one_step: OneStepStylizer | None = None,
        super_resolution: SuperResolution | None = None,
    ) -> None:
        self.config, self.autoencoder, self._denoiser = config, autoencoder, denoiser
        self.one_step, self.super_resolution = one_step, super_resolution
        self.has_one_step = one_step is not None
        self.uses_vgg = isinstance(config.denoiser, ArtFusionConfig)
        self.is_local = not self.uses_vgg and autoencoder.receptive_field_radius is not None  # so it can be tiled
        self.size_multiple = autoencoder.factor * 2 ** (len(config.denoiser.widths) - 1)  # of the canvas's sides
        if config.denoiser.channels != autoencoder.channels:
            raise SfumatoError(
                f"the denoiser takes {config.denoiser.channels} latent channels, "
                f"but the autoencoder has {autoencoder.channels}"
            )

    @functools.cached_property
    def denoiser(self) -> Denoiser:
        return self._denoiser if isinstance(self._denoiser, Denoiser) else self._denoiser()

    def get_super_resolution(self) -> SuperResolution:
        return self.super_resolution or load_bundled_super_resolution()

    def get_networks(self, steps: int) -> list[nn.Module]:
        """Return the networks that paint with this many `steps`."""
        return [self.autoencoder, self.one_step if self.one_step and steps <= 1 else self.denoiser]

    @classmethod
    def load(cls, source: ModelSource) -> "StyleModel":
        """Load a bundled model, a model directory or a hub id. `load_style_model` also takes retired designs."""
        values = read_config(source, "style", dict)
        if needs_format1_code(values):
            raise SfumatoError(
                f"{source} is a style model of format 1: this needs one that the recipe style trained without --from"
            )
        stored = parse_config(migrate_style_model(values), _StoredConfig, f"the config.json of {source}")
        config, one_step, super_resolution = stored.style, None, None
        if stored.one_step and isinstance(config.denoiser, StyleDenoiserConfig):
            one_step = load_network(
                source, "one_step", functools.partial(OneStepStylizer, config.denoiser, stored.one_step)
            )
        if stored.super_resolution:
            build = functools.partial(SuperResolution, stored.super_resolution)
            super_resolution = load_network(source, "super_resolution", build)

        def load_denoiser() -> Denoiser:
            return load_network(source, "denoiser", lambda: build_denoiser(config))

        autoencoder = load_autoencoder(source, stored.autoencoder)
        return cls(config, autoencoder, load_denoiser if one_step else load_denoiser(), one_step, super_resolution)

    def save(self, directory: Path, card: str) -> None:
        """Write a self-contained model directory, with `card` as its README.md."""
        optional: dict[str, nn.Module | None] = {"one_step": self.one_step, "super_resolution": self.super_resolution}
        stored = _StoredConfig(
            self.config,
            self.autoencoder.config,
            self.one_step.config if self.one_step else None,
            self.super_resolution.config if self.super_resolution else None,
        )
        networks = get_stored_networks(self.denoiser, self.autoencoder) | {name: x for name, x in optional.items() if x}
        write_model(directory, "style", stored, networks, card)


def load_style_model(source: ModelSource) -> "StyleModel | Format1StyleModel":
    """Load a style model of any release."""
    if needs_format1_code(read_config(source, "style", dict)):
        from sfumato.storage.format1.style_model import Format1StyleModel

        return Format1StyleModel(source)
    return StyleModel.load(source)


@functools.cache
def load_bundled_super_resolution() -> SuperResolution:
    directory = BUNDLED / "super-resolution"
    config = read_config(directory, "super-resolution", SuperResolutionConfig)
    return load_network(directory, "super_resolution", lambda: SuperResolution(config))
