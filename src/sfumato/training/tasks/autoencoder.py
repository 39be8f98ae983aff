"""The distilled autoencoder: the encoder learns its teacher's latents, and the decoder reconstructs images."""

from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from sfumato.config import NonNegativeFloat
from sfumato.data.augmentation import adjust_color, crop_randomly, sample_color_jitter
from sfumato.data.columns import build_latent_column
from sfumato.data.prepare import Datasets
from sfumato.device import Runtime
from sfumato.encoders.kl import HubConfig, KlAutoencoder
from sfumato.errors import SfumatoError
from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.media.tensors import to_images
from sfumato.models.autoencoder import DistilledAutoencoder, DistilledAutoencoderConfig
from sfumato.storage.model_directory import read_weights, write_model
from sfumato.training.config import Recipe
from sfumato.training.pixels import build_pixel_spec, check_crop_sizes, move_pixels, read_sample_images
from sfumato.training.reconstruction import ReconstructionLoss, ReconstructionLossConfig
from sfumato.training.task import Batch, Losses


class AutoencoderLossConfig(ReconstructionLossConfig, frozen=True):
    latent: NonNegativeFloat = 1.0  # with --from, 0 freezes the encoder, so that existing denoisers stay compatible


class AutoencoderRecipe(Recipe, tag="autoencoder", frozen=True):
    model: DistilledAutoencoderConfig
    loss: AutoencoderLossConfig

    def __post_init__(self) -> None:
        check_crop_sizes(self.paintings)


class AutoencoderTask:
    """The teacher's latents are cached for fixed crops. The decoder needs no teacher, so it sees augmented crops."""

    def __init__(self, recipe: AutoencoderRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.loss = recipe, runtime, ReconstructionLoss(recipe.loss, runtime)
        self.dataset_specs = {"paintings": build_pixel_spec(recipe.paintings)}
        if recipe.loss.latent:
            teacher = KlAutoencoder(HubConfig(recipe.model.teacher))
            self.dataset_specs["paintings"].columns.append(build_latent_column(teacher, runtime))

    def build_network(self, datasets: Datasets, initial_model: str | None) -> nn.ModuleDict:
        autoencoder = DistilledAutoencoder(self.recipe.model)
        if initial_model:
            read_weights(initial_model, "autoencoder", autoencoder)
        self._is_fine_tuning = bool(initial_model)
        autoencoder.encoder.requires_grad_(self.recipe.loss.latent > 0)
        return self.loss.add_discriminator(autoencoder)

    def compute_losses(self, network: nn.ModuleDict, batch: Batch) -> Losses:
        autoencoder, columns, runtime, losses = _get_autoencoder(network), batch.read_columns(), self.runtime, Losses()
        sources = move_pixels(columns, runtime)
        if weight := self.recipe.loss.latent:
            with runtime.autocast():
                latents = autoencoder.encode(sources)
            losses["latent"] = weight * F.mse_loss(latents, runtime.move_tensor(columns["latent"]))
        elif not (batch.step or self._is_fine_tuning):
            raise SfumatoError("loss.latent=0 freezes the encoder, so it requires --from MODEL")
        images = crop_randomly(sources, self.recipe.paintings.crop_size, batch.rng)
        images = adjust_color(images, sample_color_jitter(batch.rng, 0.25))
        with torch.no_grad(), runtime.autocast():
            latents = autoencoder.encode(images)
        with runtime.autocast():
            decoded = autoencoder.decode(latents)
        return losses | self.loss(network, decoded, images, batch.step)

    def render_samples(self, network: nn.ModuleDict, datasets: Datasets) -> Image.Image:
        autoencoder, images = _get_autoencoder(network), read_sample_images(datasets["paintings"], self.runtime)
        with self.runtime.autocast():
            decoded = autoencoder.decode(autoencoder.encode(images))
        return build_labelled_rows({"original": to_images(images), "decoded": to_images(decoded)}, images.shape[2])

    def export_model(self, network: nn.ModuleDict, directory: Path, card: str) -> None:
        write_model(directory, "autoencoder", self.recipe.model, {"autoencoder": network["model"]}, card)


def _get_autoencoder(network: nn.ModuleDict) -> DistilledAutoencoder:
    return cast(DistilledAutoencoder, network["model"])
