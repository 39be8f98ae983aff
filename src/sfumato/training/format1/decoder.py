"""Adversarial fine-tuning of a hybrid text model's decoder on sampled latents, which differ from encoded ones."""

import copy
import dataclasses
import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from sfumato.config import Config, NonNegativeFloat, PositiveInt, UnitFloat
from sfumato.data.captions import CaptionConfig
from sfumato.data.columns import PIXEL_COLUMN
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.data.texts import Captioning
from sfumato.device import Runtime
from sfumato.encoders.t5 import TextEncoder
from sfumato.errors import SfumatoError
from sfumato.models.tiny_autoencoder import TinyAutoencoder
from sfumato.pipelines.stages import sample_latents
from sfumato.storage.format1 import resnet
from sfumato.storage.format1.paint_model import HybridStage
from sfumato.storage.paint_model import PaintModel, StageInputs
from sfumato.training.config import Recipe
from sfumato.training.format1.common import SAMPLE_COUNT, build_contact_sheet, compute_grid_loss, sample_crops
from sfumato.training.pixels import move_pixels
from sfumato.training.task import Batch, Losses

SAMPLING_BATCH_SIZE = 8
ANCHOR_POOL_SIZE = 4  # the anchor loss compares images at 1/4 of their resolution
HEAD_WIDTH, LOGIT_GAIN = 128, 4.0


class DecoderLossConfig(Config, frozen=True):
    latent_count: PositiveInt = 400  # sampled before training
    anchor: NonNegativeFloat = 7.0  # the weight of the L1 distance to the initial decoder's low frequencies
    grid: NonNegativeFloat = 10.0
    export_fraction: UnitFloat = 0.75  # of the change in the weights; all of it draws fine horizontal lines


class DecoderRecipe(Recipe, tag="decoder-format1", frozen=True):
    base_model: str
    captions: CaptionConfig
    loss: DecoderLossConfig


class Critic(nn.Module):
    """A discriminator head for each ResNet feature map. It shares the decoder's optimiser."""

    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, HEAD_WIDTH, 1), nn.LeakyReLU(0.2), nn.Conv2d(HEAD_WIDTH, 1, 1))
            for width in resnet.WIDTHS
        )

    def forward(self, features: list[Tensor], label: int) -> Tensor:
        """Return the logistic loss for `label`, which is 1 for real and -1 for generated."""
        pairs = zip(self.heads, features, strict=True)
        logits = [LOGIT_GAIN * head(F.normalize(x, eps=1e-3) * x.shape[1] ** 0.5).float() for head, x in pairs]
        return torch.stack([F.softplus(-label * x).mean() for x in logits]).mean()


class DecoderWithCritic(nn.Module):
    """Attribute names are checkpoint keys: `player` is the decoder."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.player, self.critic = decoder, Critic()


class DecoderTask:
    def __init__(self, recipe: DecoderRecipe, runtime: Runtime) -> None:
        stage = PaintModel.load(recipe.base_model).first
        if not (isinstance(stage, HybridStage) and isinstance(stage.autoencoder, TinyAutoencoder)):
            raise SfumatoError(f"base_model must be a paint model of format 1, got {recipe.base_model}")
        self.recipe, self.runtime, self.stage = recipe, runtime, stage
        self._initial = runtime.move_module(stage.autoencoder)
        if (size := recipe.paintings.crop_size) % self._initial.factor or size > stage.resolution:
            raise SfumatoError(
                f"paintings.crop_size must be a multiple of {self._initial.factor} up to {stage.resolution}, got {size}"
            )
        captioning = Captioning(recipe.captions, TextEncoder(stage.config.text, runtime))
        self.dataset_specs = {"paintings": DatasetSpec(recipe.paintings, [PIXEL_COLUMN], captioning)}

    def build_network(self, datasets: Datasets, initial_model: str | None) -> DecoderWithCritic:
        if initial_model:
            raise SfumatoError(f"this recipe takes no --from: pass --set base_model={initial_model}")
        self.runtime.move_module(self.stage.network)
        stage, indices, chunks = dataclasses.replace(self.stage, lexicon=None), range(self.recipe.loss.latent_count), []
        for start in tqdm(indices[::SAMPLING_BATCH_SIZE], "Sampling latents", disable=None):
            seeds = indices[start : start + SAMPLING_BATCH_SIZE]
            inputs = StageInputs(datasets["paintings"].read_samples(seeds)["text"], seeds, self.runtime)
            with torch.no_grad():
                chunks.append(sample_latents(stage, inputs))
        self._latents = torch.cat(chunks)
        return DecoderWithCritic(copy.deepcopy(self._initial.decoder).requires_grad_())

    def compute_losses(self, network: DecoderWithCritic, batch: Batch) -> Losses:
        config, runtime, critic = self.recipe.loss, self.runtime, network.critic
        real = runtime.move_tensor(move_pixels(batch.read_columns(), runtime))
        latents = self._latents[batch.rng.randint(len(self._latents))]
        latents = runtime.move_tensor(sample_crops(latents, real.shape[2] // self._initial.factor, batch.rng))
        frozen = {name: parameter.detach() for name, parameter in critic.named_parameters()}
        with runtime.autocast():
            generated = network.player(latents).float()  # in [-2, 2]
            features = self._resnet(generated)
            losses = {
                "critic": critic(self._resnet(2 * real), 1) + critic([x.detach() for x in features], -1),
                "adversarial": torch.func.functional_call(critic, frozen, (features, 1)),
            }
        change = generated / 2 - self._initial.decode(latents)
        anchor = F.avg_pool2d(change, ANCHOR_POOL_SIZE).abs().mean()
        return losses | {"anchor": config.anchor * anchor, "grid": config.grid * compute_grid_loss(change)}

    def render_samples(self, network: DecoderWithCritic, datasets: Datasets) -> Image.Image:
        autoencoders = {"before": self._initial, "after": self._build_autoencoder(network)}
        return build_contact_sheet({name: x.decode(self._latents[:SAMPLE_COUNT]) for name, x in autoencoders.items()})

    def export_model(self, network: DecoderWithCritic, directory: Path, card: str) -> None:
        PaintModel(dataclasses.replace(self.stage, autoencoder=self._build_autoencoder(network))).save(directory, card)

    def _build_autoencoder(self, network: DecoderWithCritic) -> TinyAutoencoder:
        autoencoder = copy.deepcopy(self._initial)
        for initial, trained in zip(autoencoder.decoder.parameters(), network.player.parameters(), strict=True):
            initial.detach().lerp_(trained.detach(), self.recipe.loss.export_fraction)
        return autoencoder

    @functools.cached_property
    def _resnet(self) -> nn.Module:
        return self.runtime.move_module(resnet.ResNet())
