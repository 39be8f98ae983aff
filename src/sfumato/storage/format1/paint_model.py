"""Models of the recipe `paint` of format 1: a hybrid denoiser, conditioned on a motif that is drawn from the text."""

from dataclasses import dataclass
from typing import ClassVar

import msgspec
import torch
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt, UnitFloat
from sfumato.diffusion.guidance import GuidanceTerm
from sfumato.diffusion.processes import Flow
from sfumato.encoders.autoencoders import AutoencoderConfig
from sfumato.encoders.t5 import TextConfig, get_text_width
from sfumato.storage.autoencoders import load_autoencoder
from sfumato.storage.format1.hybrid_denoiser import PATCH_SIZE, HybridConfig, HybridDenoiser
from sfumato.storage.format1.lexicon import Lexicon
from sfumato.storage.format1.motifs import sample_motifs
from sfumato.storage.model_directory import ModelSource, load_network, read_config
from sfumato.storage.paint_model import LatentStage, Sampling, Scale, StageInputs


class HybridSampling(Sampling, frozen=True):
    autoguidance: Scale = 0.0  # the weight of guidance away from the network without its late layers
    inverse_temperature: Scale = msgspec.field(default=1.0, name="focus")  # of the motif distribution
    lexicon_weight: Scale = msgspec.field(default=0.0, name="literal")
    low_frequency_damping: UnitFloat = msgspec.field(default=0.0, name="calm")

    @property
    def low_frequency_weight(self) -> float:
        return 1 - self.low_frequency_damping


class HybridStageConfig(Config, tag="latent", tag_field="kind", frozen=True):
    text: TextConfig
    denoiser: HybridConfig
    process: Flow
    defaults: HybridSampling
    grid: PositiveInt = 8  # transformer tokens along a side


class StoredHybridConfig(Config, frozen=True):
    first: HybridStageConfig
    upscaler: None
    autoencoder: AutoencoderConfig
    lexicon: PositiveInt | None = None  # the entry count


@dataclass(frozen=True)
class HybridStage(LatentStage):
    config: HybridStageConfig  # type: ignore[assignment]
    network: HybridDenoiser  # type: ignore[assignment]
    lexicon: Lexicon | None = None
    max_aspect: ClassVar[float] = 1.0

    @property
    def resolution(self) -> int:
        return self.config.grid * PATCH_SIZE * self.autoencoder.factor

    def predict_velocity(self, x: Tensor, time: Tensor, *conditions: Tensor) -> Tensor:
        velocity: Tensor = self.network(x, time, *conditions)
        return velocity

    def build_guidance_terms(self, inputs: StageInputs) -> list[GuidanceTerm]:
        settings, (text, negative), embedding = self.config.defaults, inputs.get_text_pair(), self.network.motifs
        logits = self.network.compute_motif_logits(text)
        if self.lexicon:
            logits += settings.lexicon_weight * self.lexicon(inputs.token_ids, embedding.centres[:-1]).to(logits.device)
        motifs = sample_motifs(settings.inverse_temperature * logits, inputs.derive_rng(1))
        return [
            GuidanceTerm(settings.guidance + settings.autoguidance, (text, motifs, inputs.fill_batch(True))),
            GuidanceTerm(1 - settings.guidance, (negative, torch.full_like(motifs, -1), inputs.fill_batch(True))),
            GuidanceTerm(-settings.autoguidance, (text, motifs, inputs.fill_batch(False))),
        ]

    def get_networks(self) -> dict[str, nn.Module]:
        return super().get_networks() | ({"lexicon": self.lexicon} if self.lexicon else {})

    def build_stored_config(self) -> Config:
        entry_count = len(self.lexicon.entries) if self.lexicon else None
        return StoredHybridConfig(self.config, None, self.autoencoder.config, entry_count)


def read_hybrid_config(source: ModelSource) -> StoredHybridConfig:
    return read_config(source, "paint", StoredHybridConfig)


def load_hybrid_stage(source: ModelSource) -> HybridStage:
    stored = read_hybrid_config(source)
    config, entry_count = stored.first, stored.lexicon
    text_dim = get_text_width(config.text)
    return HybridStage(
        config,
        load_network(source, "denoiser", lambda: HybridDenoiser(config.denoiser, config.grid, text_dim)),
        load_autoencoder(source, stored.autoencoder),
        load_network(source, "lexicon", lambda: Lexicon(entry_count, config.denoiser.motifs)) if entry_count else None,
    )
