"""The local style denoiser, by self-reconstruction: one crop is the target, the content and the style."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sfumato.data.columns import build_latent_column, build_style_column
from sfumato.data.crops import CropConfig
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.device import Runtime
from sfumato.encoders.vgg import get_style_length
from sfumato.errors import SfumatoError
from sfumato.rng import PerSampleGenerator
from sfumato.storage.autoencoders import check_same_space, get_stored_networks, open_autoencoder
from sfumato.storage.format1.config import StoredConfig, StyleConfig
from sfumato.storage.format1.content import compute_content_condition
from sfumato.storage.format1.denoising import denoise_latents
from sfumato.storage.format1.local_denoiser import LocalConfig, LocalDenoiser
from sfumato.storage.model_directory import read_weights, write_model
from sfumato.training.config import Recipe
from sfumato.training.format1.common import SAMPLE_COUNT, build_contact_sheet
from sfumato.training.task import Batch, Losses
from sfumato.training.tasks.artfusion import DropoutConfig

MAX_DETAIL = 0.75
MAX_FIT_ROW_COUNT = 2048  # for the mean and deviation of the style vectors


class StyleRecipe(Recipe, tag="style-format1", frozen=True):
    autoencoder: str
    model: StyleConfig
    photos: CropConfig
    dropout: DropoutConfig

    def __post_init__(self) -> None:
        if not isinstance(self.model.denoiser, LocalConfig):
            raise ValueError('the task style-format1 requires model.denoiser.kind = "local"')
        if self.paintings.crop_size != self.photos.crop_size:
            raise ValueError("paintings.crop_size and photos.crop_size must be equal")


class StyleTask:
    def __init__(self, recipe: StyleRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.autoencoder = recipe, runtime, open_autoencoder(recipe.autoencoder)
        if recipe.model.denoiser.channels != self.autoencoder.channels:
            raise SfumatoError(f"model.denoiser.channels must be {self.autoencoder.channels} for this autoencoder")
        if recipe.paintings.crop_size % (multiple := self.autoencoder.factor * LocalDenoiser.multiple):
            raise SfumatoError(f"paintings.crop_size must be a multiple of {multiple} for this model")
        latent = build_latent_column(self.autoencoder, runtime)
        self.dataset_specs = {
            "paintings": DatasetSpec(recipe.paintings, [latent, build_style_column(recipe.model.vgg_stages, runtime)]),
            "photos": DatasetSpec(recipe.photos, [latent], required=False),
        }

    def build_network(self, datasets: Datasets, initial_model: str | None) -> LocalDenoiser:
        config, paintings = self.recipe.model, datasets["paintings"]
        assert isinstance(config.denoiser, LocalConfig)
        network = LocalDenoiser(config.denoiser, get_style_length(config.vgg_stages))
        if initial_model:
            check_same_space(initial_model, self.autoencoder)
            read_weights(initial_model, "denoiser", network)
        else:
            network.style.fit(paintings.read_samples(range(min(paintings.row_count, MAX_FIT_ROW_COUNT)))["style"])
        return network

    def compute_losses(self, network: LocalDenoiser, batch: Batch) -> Losses:
        dropout, rng, paintings, device = self.recipe.dropout, batch.rng, batch.read_columns(), self.runtime.device
        latents, style, case = (
            paintings["latent"].clone(),
            network.style.standardize_vectors(paintings["style"]),
            rng.uniform(),
        )
        has_style, has_content = case >= dropout.content_only, case < 1 - dropout.style_only
        if "photos" in batch.datasets and not has_style.all():
            latents[~has_style] = batch.read_columns("photos", ~has_style)["latent"]
        content = augment_sketches(
            compute_content_condition(latents, MAX_DETAIL * rng.uniform()), rng
        ) * has_content.view(-1, 1, 1, 1)
        style = style + dropout.style_noise * rng.uniform(1) * rng.normal(style.shape[1])
        x, timestep, target = (part.to(device) for part in self.recipe.model.process.add_noise(latents, rng))
        with self.runtime.autocast():
            prediction = network(x, timestep, content.to(device), style.to(device), has_style.to(device))
        return {"denoising": F.mse_loss(prediction.float(), target)}

    def render_samples(self, network: LocalDenoiser, datasets: Datasets) -> Image.Image:
        runtime, paintings = self.runtime, datasets["paintings"].read_samples(range(SAMPLE_COUNT))
        contents = datasets.get("photos", datasets["paintings"]).read_samples(range(SAMPLE_COUNT, 2 * SAMPLE_COUNT))
        latents, styles = runtime.move_tensor(contents["latent"]), [(paintings["style"].to(runtime.device), 1.0)]
        model: Any = SimpleNamespace(config=self.recipe.model, denoiser=network)  # for `denoise_latents`
        settings = msgspec.structs.replace(self.recipe.model.defaults, start=1.0)
        results = denoise_latents(model, runtime, latents, styles, settings, range(SAMPLE_COUNT))
        rows = {"style": runtime.move_tensor(paintings["latent"]), "content": latents, "result": results}
        with runtime.autocast():
            return build_contact_sheet({name: self.autoencoder.decode(x) for name, x in rows.items()})

    def export_model(self, network: LocalDenoiser, directory: Path, card: str) -> None:
        config = StoredConfig(self.recipe.model, self.autoencoder.config)
        write_model(directory, "style", config, get_stored_networks(network, self.autoencoder), card)


def augment_sketches(sketches: Tensor, rng: PerSampleGenerator) -> Tensor:
    """Add noise, and drop hue and regions of edges, so that their absence does not imply a flat or grey target."""
    smooth_noise = F.interpolate(rng.normal(1, 4, 4), sketches.shape[2:], mode="bilinear")
    edge_mask = (4 * (smooth_noise + 2.5 * rng.uniform(1, 1, 1) - 0.3)).clamp(0, 1)
    tone, hue, gate, edges = sketches.split([1, 2, 1, 4], 1)
    noise = (0.3 * rng.uniform(1, 1, 1) * rng.normal(*sketches.shape[1:])).split([1, 2, 1, 4], 1)
    hue = (hue + noise[1]) * (rng.uniform(1, 1, 1) < 0.5)
    return torch.cat([tone + noise[0], hue, gate * edge_mask, (edges + gate * noise[3]) * edge_mask], 1)
